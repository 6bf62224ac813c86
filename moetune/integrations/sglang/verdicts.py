"""What became of each layer, and when the log is told."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from moetune.integrations.layer_report import LayerReport


class Verdicts:
    """The hook sees only tensors, so a layer is known by the address of its down weights."""

    def __init__(self, service: str) -> None:
        self._report = LayerReport("sglang", service)
        self._by_address: dict[int, tuple[bool, str]] = {}
        self._reported_runners: set[int] = set()

    def note(self, w_down: Tensor, taken: bool, text: str) -> None:
        """`text` describes a layer that was taken, or says why it was left."""
        address, verdict = w_down.data_ptr(), (taken, text)
        if self._by_address.get(address) != verdict:
            # An odd call that we leave says more than the usual ones that we take.
            if taken and address in self._by_address:
                return
            self._by_address[address] = verdict
            self._reported_runners.clear()

    def after_forward(self, _result: object, runner: Any, *_: object, **__: object) -> None:
        """Log the line once a model has run: only then is it known which layers never came."""
        if id(runner) in self._reported_runners:
            return
        self._reported_runners.add(id(runner))
        for name, (taken, text) in self._layers_of(runner.model):
            record = self._report.took if taken else self._report.left
            record(f"draft.{name}" if runner.is_draft_worker else name, text)
        self._report.write()

    def _layers_of(self, model: nn.Module) -> Iterator[tuple[str, tuple[bool, str]]]:
        for name, module in model.named_modules():
            addresses = [weights.data_ptr() for weights in module.parameters(recurse=False)]
            seen = [self._by_address[one] for one in addresses if one in self._by_address]
            if seen:
                yield name, seen[0]
            elif addresses and hasattr(module, "moe_runner_config"):
                yield name, (False, _why_unseen(module))


def _why_unseen(layer: nn.Module) -> str:
    backend = getattr(getattr(layer, "runner_backend", None), "value", "triton")
    if backend == "marlin":
        return "SGLang runs it with marlin, and not with --moe-runner-backend triton"
    if backend != "triton":
        return f"SGLang runs it with {backend}"
    return "it bypasses SGLang's fused Triton function, as under LoRA or an all-to-all"
