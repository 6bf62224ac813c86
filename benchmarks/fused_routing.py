"""What routing adds to a layer in decode: `fused_moe` beside `fused_experts` on the same routes.

    python benchmarks/fused_routing.py

"two calls" is `fused_topk` and then `fused_experts`. The method is that of `moetune bench layer`.
"""

from functools import partial

import torch

import moetune
from moetune.bench.contest import compete, seeded_normal
from moetune.ops import reference
from moetune.spec import Shape
from moetune.tuner.routing import Routing
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.workload import Workloads

LAYERS = (
    Shape(128, 8, 2048, 768),
    Shape(128, 8, 2048, 768, "fp8_block"),
    Shape(8, 2, 4096, 3584),
    Shape(256, 8, 7168, 256),
    Shape(512, 10, 2048, 512),
)
TOKENS = (1, 4)


class RoutedCall:
    """One call's tensors, with logits and the routes that they give."""

    def __init__(self, inputs, logits, top_k):
        self.tensors = inputs.hidden, inputs.w_up, inputs.w_down
        self.scales = inputs.w_up_scale, inputs.w_down_scale
        self.options = dict(zip(("w_gate_up_scale", "w_down_scale"), self.scales, strict=True))
        self.logits, self.top_k = logits, top_k
        self.routes = reference.fused_topk(logits, top_k, renormalize=True)

    def given(self):
        return moetune.fused_experts(*self.tensors, *self.routes, **self.options)

    def fused(self):
        hidden, *weights = self.tensors
        routing = {"top_k": self.top_k, "renormalize": True}
        return moetune.fused_moe(hidden, self.logits, *weights, **routing, **self.options)

    def apart(self):
        routes = moetune.fused_topk(self.logits, self.top_k, renormalize=True)
        return moetune.fused_experts(*self.tensors, *routes, **self.options)

    def expected(self):
        scales = dict(zip(("w_up_scale", "w_down_scale"), self.scales, strict=True))
        return reference.fused_experts(*self.tensors, *self.routes, **scales)


CONTENDERS = {
    "fused_experts": lambda call: call.given,
    "fused_moe": lambda call: call.fused,
    "two calls": lambda call: call.apart,
}


@torch.no_grad()
def main():
    card = Card()
    normal = seeded_normal(card, "bf16")
    for shape in LAYERS:
        workloads = Workloads(shape, Routing(), 0, card.device, card.place)
        for tokens in TOKENS:
            calls = [
                RoutedCall(inputs, normal(tokens, shape.experts), shape.top_k)
                for inputs in workloads[tokens].calls
            ]
            error_of = partial(reference.output_error, expected=calls[-1].expected())
            outcome = compete(card, CONTENDERS, calls, error_of, shape.weights.tolerance)
            if outcome.skipped:
                raise SystemExit(f"{shape}: {outcome.skipped}")
            times = ", ".join(f"{name} {us:.1f} us" for name, us in outcome.latency_us.items())
            print(f"{card.device.name}, {shape}, T={tokens}: {times}")


if __name__ == "__main__":
    main()
