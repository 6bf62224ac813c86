"""FlashInfer's CuTe-DSL MoE, vLLM's default for 16 bits on Hopper. Importing this needs it."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import torch
from flashinfer import cute_dsl_fused_moe_bf16
from flashinfer.fused_moe.cute_dsl import sm90_tuner
from torch import Tensor

from moetune.bench import flashinfer_cache
from moetune.bench.contest import Call, UnsupportedError, capture, time_in_turns
from moetune.bench.flashinfer_tactics import Tactic, covering, fastest
from moetune.ops import LayerInputs
from moetune.spec import Shape, settings
from moetune.tuner.workers.cuda import Card

_INTERLEAVED_ROWS = 32
_SEARCH_ROUNDS = 7
_MANY_TOKENS = 2**16  # enough for FlashInfer to offer all its tactics
_MAX_COMPILERS = 16  # each has a CUDA context
_COMPILERS_EXPERTS = 4


class Layer:
    """The fixed-order form, which vLLM runs, with the tactic that is fastest on `calls`."""

    def __init__(self, card: Card, shape: Shape, calls: Sequence[LayerInputs]) -> None:
        if shape.activation != "silu" or shape.weights.scaled or shape.ffn % _INTERLEAVED_ROWS:
            raise UnsupportedError("it is set up for 16-bit SwiGLU experts, F a multiple of 32")
        if torch.cuda.get_device_capability()[0] != 9:
            raise UnsupportedError("it runs on Hopper only")
        self._card, self._shape, self._calls = card, shape, calls
        weights = {id(call.w_up): call.w_up for call in calls}
        self._repacked = {key: interleave(w_up) for key, w_up in weights.items()}
        compile_side_by_side(shape)
        self.tactic = fastest(legal_tactics(shape, len(calls[0].hidden)), self._time_us)

    def bind(self, inputs: LayerInputs, tactic: Tactic | None = None) -> Call:
        w_up = self._repacked[id(inputs.w_up)]
        return partial(_run, self._shape, inputs, w_up, tactic or self.tactic)

    def _time_us(self, tactics: list[Tactic]) -> list[float]:
        graphs = []
        for tactic in tactics:
            calls = [self.bind(inputs, tactic) for inputs in self._calls]
            calls[0]()  # loads its kernels
            graphs.append(capture(self._card, calls))
        return [median(found) for found in time_in_turns(self._card, graphs, _SEARCH_ROUNDS)]


def interleave(w_up: Tensor) -> Tensor:
    """Its layout: 32 up rows, then their 32 gate rows, and so on."""
    halves: Tensor = w_up.unflatten(1, (2, -1, _INTERLEAVED_ROWS))
    return halves.flip(1).transpose(1, 2).reshape(w_up.shape)


def legal_tactics(shape: Shape, tokens: int) -> list[Tactic]:
    """Those among which FlashInfer's own autotuner chooses."""
    empty = partial(torch.empty, dtype=getattr(torch, shape.weights.token_dtype), device="meta")
    w_up, w_down = empty(1, shape.up_width, shape.hidden), empty(1, shape.hidden, shape.ffn)
    runner = sm90_tuner.CuteDslFusedMoESm90Runner(
        None, shape.experts * shape.ep_size, shape.top_k, shape.experts, use_fused_finalize=False
    )
    found = runner.get_valid_tactics([empty(tokens, shape.hidden), None, None, w_up, w_down], None)
    return [sm90_tuner.DEFAULT_SM90_MOE_TACTIC if tactic == -1 else tactic for tactic in found]


def compile_side_by_side(shape: Shape) -> None:
    """Put the kernels of all this layer's tactics on disk. They do not depend on its sizes."""
    if not flashinfer_cache.install():
        return
    missing = [
        tactic
        for tactic in covering(legal_tactics(shape, _MANY_TOKENS))
        if not all(marker.exists() for marker in _markers(shape, tactic))
    ]
    if not missing:
        return
    workers = min(settings.usable_cores(), len(missing), _MAX_COMPILERS)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_compile, shape), missing))


def _markers(shape: Shape, tactic: Tactic) -> list[Path]:
    """For each of the tactic's two kernels, a file that says that it was compiled."""
    return [flashinfer_cache.path_for((shape.dtype, shape.top_k, g), ".done") for g in tactic[1:]]


def _compile(shape: Shape, tactic: Tactic) -> None:
    """Run one token, holding only a few of the experts, as an expert-parallel rank would."""
    flashinfer_cache.install()
    zeros = partial(torch.zeros, dtype=getattr(torch, shape.weights.token_dtype), device="cuda")
    held = min(shape.experts, _COMPILERS_EXPERTS)
    w_up, w_down = zeros(held, shape.up_width, shape.hidden), zeros(held, shape.hidden, shape.ffn)
    ids = torch.arange(shape.top_k, dtype=torch.int32, device="cuda")[None]
    _run(shape, LayerInputs(zeros(1, shape.hidden), w_up, w_down, ids.float(), ids), w_up, tactic)
    torch.cuda.synchronize()
    for marker in _markers(shape, tactic):
        marker.touch()


def _run(shape: Shape, inputs: LayerInputs, w_up: Tensor, tactic: Tactic) -> Tensor:
    """An expert-parallel workload is always the first rank, so its experts need no offset."""
    out: Tensor = cute_dsl_fused_moe_bf16(
        x=inputs.hidden,
        token_selected_experts=inputs.topk_ids,
        token_final_scales=inputs.topk_weights,
        w1_weight=w_up,
        w2_weight=inputs.w_down,
        num_experts=shape.experts * shape.ep_size,
        top_k=shape.top_k,
        num_local_experts=len(w_up),
        use_fused_finalize=False,
        tactic=tactic,
    )
    return out
