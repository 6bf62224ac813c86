"""Which of vLLM's kernels runs which quantised layers, and each one's copy of the weights."""

from importlib import import_module, util
from typing import Any

from moetune.bench.contest import Call, UnsupportedError
from moetune.bench.gpt_oss import GptOssInputs
from moetune.ops import LayerInputs
from moetune.spec import Shape
from moetune.weights import CHANNEL_FP8, INT4, MXFP4, NVFP4, TENSOR_FP8

MODULE = "moetune.bench.vllm_layers"
# Each peer's `--moe-backend`, and its formats.
BACKENDS = {
    "vllm-cutlass": ("cutlass", (CHANNEL_FP8,)),
    "vllm-triton": ("triton", (CHANNEL_FP8, TENSOR_FP8, *INT4)),
    "humming": ("humming", (*INT4, MXFP4, NVFP4)),
    "triton-kernels": ("triton", (MXFP4,)),
}


class QuantizedPeers:
    """For one layer. Repacking is slow, so it is done once for all token counts."""

    def __init__(self, shape: Shape) -> None:
        self._shape = shape
        self._layers: dict[tuple[str, int], Any] = {}
        self.kernels: dict[str, str] = {}  # the class that runs each peer

    def bind(self, peer: str, inputs: LayerInputs) -> Call:
        backend, formats = BACKENDS[peer]
        if self._shape.weights not in formats:
            raise UnsupportedError(f"it is set up for {', '.join(one.name for one in formats)}")
        if peer == "triton-kernels" and not isinstance(inputs, GptOssInputs):
            raise UnsupportedError("it has only gpt-oss's gate; add --gpt-oss")
        if peer == "humming" and util.find_spec("humming") is None:
            raise UnsupportedError("humming-kernels is not installed")
        key = peer, inputs.w_up.data_ptr()
        if key not in self._layers:
            self._layers[key] = import_module(MODULE).EngineLayer(backend, self._shape, inputs)
        self.kernels[peer] = self._layers[key].kernel
        call: Call = self._layers[key].bind(inputs)
        call()  # so that no copy of the weights is first used inside a graph's capture
        return call
