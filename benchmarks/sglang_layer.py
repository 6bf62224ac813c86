"""SGLang's MoE layer with and without MOETUNE_PLUGIN=kernels.

    python benchmarks/sglang_layer.py --model Qwen/Qwen3-30B-A3B

SGLang's own loader has to find the plug-in, so both must be installed. Both sides call SGLang's
`fused_experts`, in CUDA graphs, and their outputs are checked. Exits with 1 if the plug-in did not
attach, did not take the layer, or gave a wrong output.
"""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Annotated, Any
from unittest.mock import patch

import typer

from moetune.bench.contest import OURS, Call, compete
from moetune.bench.layer import case_of
from moetune.bench.report import Report, Row
from moetune.cli.options import Json
from moetune.cli.output import note, print_json, print_table, say
from moetune.cli.shape import with_shape
from moetune.errors import InputError, MoetuneError
from moetune.ops import LayerInputs, reference
from moetune.spec import Shape
from moetune.targets import get_target
from moetune.tuner.request import parse_numbers
from moetune.tuner.routing import parse_routing
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.workload import Workloads

FUSED_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe"


def load_plugin() -> Any:
    """SGLang's `fused_moe` module, after its loader has run."""
    os.environ["MOETUNE_PLUGIN"] = "kernels"
    import_module("sglang.srt.plugins").load_plugins()
    fused_moe = import_module(FUSED_MOE)
    if not hasattr(fused_moe.fused_experts_impl, "__wrapped__"):
        raise MoetuneError("SGLang's loader did not attach the plug-in; is moetune installed?")
    return fused_moe


def refuse(*_: object, **__: object) -> None:
    raise MoetuneError("the plug-in left this layer to SGLang")


def contenders(shape: Shape) -> dict[str, Callable[[LayerInputs], Call]]:
    binding = import_module(get_target("sglang").binding)
    binding.check_shape(shape)
    fused_moe = load_plugin()

    def bind(replaced: dict[str, Any], inputs: LayerInputs) -> Call:
        call: Call = patch.multiple(fused_moe, **replaced)(binding.bind(shape, inputs, None))
        return call

    return {
        OURS: partial(bind, {"invoke_fused_moe_kernel": refuse}),
        "sglang": partial(bind, {"fused_experts_impl": fused_moe.fused_experts_impl.__wrapped__}),
    }


def measure(report: Report, shape: Shape, counts: Sequence[int], routing: str) -> None:
    card, sides = report.card, contenders(shape)
    workloads = Workloads(shape, parse_routing(routing, shape), 0, card.device, card.place)
    schedule = import_module("sglang.srt.runtime_context").get_schedule()
    # The plug-in compiles for every batch up to the server's limit.
    with schedule.override(chunked_prefill_size=max(counts), max_running_requests=1):
        for count in counts:
            work = workloads[count]
            error_of = partial(reference.output_error, expected=work.expected)
            outcome = compete(card, sides, work.calls, error_of, shape.weights.tolerance)
            errors = {f"{name} error": f"{error:.4f}" for name, error in outcome.error.items()}
            report.add(Row(case_of(shape, count), work.floor_us, outcome, errors))


@with_shape
def main(
    shape: Shape,
    tokens: Annotated[str, typer.Option()] = "1,16,128,1024,8192",
    routing: Annotated[str, typer.Option()] = "uniform",
    as_json: Json = False,
) -> None:
    counts = parse_numbers("tokens", tokens)
    version = get_target("sglang").package.require()
    report = Report("sglang_layer", Card())
    measure(report, shape, counts, routing)
    if as_json:
        print_json(report.to_dict() | {"sglang": version})
        return
    print_table(*report.table())
    for line in (f"SGLang {version}", *report.notes()):
        say(line)


if __name__ == "__main__":
    try:
        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        app.command(help=__doc__)(main)
        app()
    except MoetuneError as error:
        note(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
