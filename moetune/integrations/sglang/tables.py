"""`MOETUNE_PLUGIN=tables`: SGLang's own Triton layer, with rows from MOETUNE_SOURCE."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.layers.moe.moe_runner import triton_utils
from torch import Tensor

from moetune.integrations.engine_rows import EngineLayer, EngineRows
from moetune.integrations.sglang import server
from moetune.integrations.sglang.call import ExpertsCall
from moetune.integrations.sglang.verdicts import Verdicts
from moetune.targets.engine.table_name import DTYPE_WORDS
from moetune.targets.sglang.rules import to_rows


class TablesHook:
    """Hands SGLang a tuned row in the way that the tuner did when it measured the row.

    SGLang's own lookup is no place for this: it is told neither the activation nor bf16 from fp16.
    """

    def __init__(self) -> None:
        self._rows = EngineRows("sglang")
        self._why_untunable = cache(self._rows.why_untunable)
        self.verdicts = Verdicts(f"rows from {self._rows.source_name}")

    def __call__(self, original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        call = ExpertsCall(*args, **kwargs)
        layer = self._layer_or_reason(call)
        if isinstance(layer, str):
            self.verdicts.note(call.w2, False, layer)
            return original(*args, **kwargs)
        self.verdicts.note(call.w2, True, layer.dtype)
        config = self._rows.row_for(layer, len(call.hidden_states))
        if config is None:
            return original(*args, **kwargs)
        with triton_utils.override_config(*to_rows(config)):
            return original(*args, **kwargs)

    def _layer_or_reason(self, call: ExpertsCall) -> EngineLayer | str:
        """The layer under which the call's rows are kept, or why it has none."""
        weights, activation = call.weight_format(), call.activation_name()
        if weights is None or weights.name not in DTYPE_WORDS:
            return f"its format is {call.describe_format()}"
        if activation is None:
            return f"its activation is {call.describe_activation()}"
        if call.fuse_swiglu_interleaved:
            return "its gate and up rows are interleaved"
        if server.is_batch_invariant():  # rows differ from one batch size to the next
            return "deterministic inference is on"
        experts, hidden, elements = call.w2.shape
        sizes = experts, call.topk_ids.shape[1], hidden, elements * weights.per_element
        layer = EngineLayer(*sizes, weights.name, activation, server.ep_size(call))
        return server.why_kernel_is_fixed() or self._why_untunable(layer) or layer
