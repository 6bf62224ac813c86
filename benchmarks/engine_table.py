"""Does an engine read an exported table, give the right output with it, and gain from it?

    moetune export --format vllm --out tables
    python benchmarks/engine_table.py tables --target vllm --model Qwen/Qwen3-30B-A3B

Nothing here hands the engine a config: its own loader reads the folder, named by the variable that
serving would set. The engine as shipped is the same call without the variable. The two are timed in
shuffled turns, on the tuner's inputs. Exits with 1 if the table was not read, an output is wrong,
or a token count is slower than before by more than the noise.
"""

import logging
import os
import random
import sys
from dataclasses import asdict
from importlib import import_module
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import geometric_mean
from typing import Annotated, Any

import typer

from moetune.cli.options import Json
from moetune.cli.output import note, print_json, print_table, say
from moetune.cli.shape import with_shape
from moetune.errors import InputError, MoetuneError
from moetune.ops import reference
from moetune.spec import DEFAULT_TOKENS, Shape, check_choice
from moetune.table.promotion import wins
from moetune.targets import get_target
from moetune.tuner.finals import decide
from moetune.tuner.request import parse_numbers
from moetune.tuner.routing import parse_routing
from moetune.tuner.workers.cuda import Card
from moetune.tuner.workers.workload import Workload, Workloads, poisoned_memory

LOADERS = {
    "vllm": "vllm.model_executor.layers.fused_moe.fused_moe",
    "sglang": "sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe_triton_config",
}
COLUMNS = ("tokens", "shipped_us", "ours_us", "noise_us", "speedup", "error", "verdict")


class Engine:
    """An installed engine, which can be pointed at a folder of tables."""

    def __init__(self, name: str, shape: Shape) -> None:
        self._variable, self._shape = get_target(name).table_files.variable, shape
        self._target = import_module(get_target(name).binding)
        self._target.check_shape(shape)
        self._loader = import_module(LOADERS[name])

    def point_at(self, folder: Path | None) -> None:
        """Act as a server that was started with this folder, or with none."""
        if folder:
            os.environ[self._variable] = str(folder)
        else:
            os.environ.pop(self._variable, None)
        self._loader.get_moe_configs.cache_clear()

    def log_of_lookup(self, folder: Path) -> list[str]:
        log = BufferingHandler(capacity=100)
        self._loader.logger.addHandler(log)
        self._loader.logger.setLevel(logging.INFO)
        self.point_at(folder)
        self._target.default_config(self._shape, 1)
        self._loader.logger.removeHandler(log)
        self._loader.logger.setLevel(logging.ERROR)
        return [record.getMessage() for record in log.buffer]

    def compare(self, card: Card, work: Workload, folder: Path, rounds: int) -> dict[str, Any]:
        tokens = len(work.expected)
        graphs, configs, errors = {}, {}, {}
        for side, tables in (("shipped", None), ("ours", folder)):
            self.point_at(tables)
            configs[side] = dict(self._target.default_config(self._shape, tokens))
            calls = [self._target.bind(self._shape, inputs, None) for inputs in work.calls]
            with poisoned_memory():
                errors[side] = reference.output_error(calls[-1](), work.expected)
            graphs[side] = card.capture(calls)
        shuffler = random.Random(tokens)
        order = [side for _ in range(rounds) for side in shuffler.sample(list(graphs), 2)]
        card.time_us([*graphs.values()] * 2)
        samples_us: dict[Any, list[float]] = {side: [] for side in graphs}
        for side, time_us in zip(order, card.time_us([graphs[s] for s in order]), strict=True):
            samples_us[side].append(time_us / len(work.calls))
        decision = decide(samples_us, next(iter(samples_us)))
        shipped_us, ours_us = (decision.latencies_us[side] for side in samples_us)
        if not errors["ours"] <= self._shape.weights.tolerance:
            verdict = "wrong"
        elif wins(shipped_us, ours_us, decision.noise_us):
            verdict = "slower"
        else:
            verdict = decision.verdict.value
        values = tokens, shipped_us, ours_us, decision.noise_us, shipped_us / ours_us
        row = dict(zip(COLUMNS, (*values, errors["ours"], verdict), strict=True))
        return row | {"shipped_error": errors["shipped"], "configs": configs}


@with_shape
def main(
    folder: Annotated[Path, typer.Argument(help="The folder that `moetune export` wrote.")],
    shape: Shape,
    target: Annotated[str, typer.Option(metavar="vllm|sglang")] = "vllm",
    tokens: Annotated[str, typer.Option()] = ",".join(map(str, DEFAULT_TOKENS)),
    routing: Annotated[str, typer.Option()] = "uniform",
    rounds: Annotated[int, typer.Option(min=2)] = 25,
    seed: Annotated[int, typer.Option(min=0, help="Not the tuner's, so inputs are new.")] = 1,
    as_json: Json = False,
) -> None:
    check_choice("target", target, LOADERS)
    kernel = get_target(target)
    title = f"{kernel.title} {kernel.package.require()}"
    counts, profile = parse_numbers("tokens", tokens), parse_routing(routing, shape)
    card, folder = Card(), folder.resolve()
    name = kernel.table_files.file_name(card.device.name, shape)
    files = [path for path in folder.rglob("*.json") if path.name == name]
    if not files:
        raise InputError(f"{folder} holds no {name}")
    engine = Engine(target, shape)
    log = engine.log_of_lookup(folder)
    read = [line for line in log if any(f"from {path}" in line for path in files)]
    if not read:
        raise MoetuneError(f"{title} did not read {files[0]}; it logged {log}")

    workloads = Workloads(shape, profile, seed, card.device, card.place)
    results = [engine.compare(card, workloads[count], folder, rounds) for count in counts]
    speedup = geometric_mean(row["speedup"] for row in results)
    for warning in card.warnings():
        note(f"warning: {warning}")
    if as_json:
        setting = {"engine": title, "device": card.device.name, "shape": asdict(shape)}
        print_json(setting | {"log": read[0], "speedup": speedup, "results": results})
    else:
        say(f"{title} on {card.device.name}: {read[0]}")
        shown = [
            row | {"speedup": f"{row['speedup']:.3f}", "error": f"{row['error']:.1e}"}
            for row in results
        ]
        print_table(COLUMNS, ([row[column] for column in COLUMNS] for row in shown))
        say(f"speedup, geomean: {speedup:.3f}")
    if failed := [row["tokens"] for row in results if row["verdict"] in ("wrong", "slower")]:
        raise MoetuneError(f"wrong or slower at these token counts: {failed}")


if __name__ == "__main__":
    try:
        app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
        app.command(help=__doc__)(main)
        app()
    except MoetuneError as error:
        note(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
