"""Is any row of `bench layer` slower in this checkout than in another one?

    python benchmarks/compare_releases.py OTHER_CHECKOUT [--shape E,TOP_K,H,F] [--tokens T,...]

Both checkouts' `fused_experts` run in this one process, on the same tensors, in shuffled rounds,
each with the tables that it ships. This checkout is timed twice, which shows the noise. The exit
status is 1 if a row takes more than 1% longer here.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean

import torch

from moetune.bench import cases
from moetune.bench.contest import OURS, Call, compete
from moetune.ops import LayerInputs, reference
from moetune.spec import Shape, settings
from moetune.tuner.request import parse_numbers, parse_shape
from moetune.tuner.routing import Routing
from moetune.tuner.workers import cuda
from moetune.tuner.workers.workload import Workloads

THIS, OTHER = "moetune", "moetune_other"  # the packages' names
AGAIN = f"{OURS}_again"
ALLOWED_RATIO = 1.01
ROWS = {
    **dict.fromkeys(cases.REFERENCE_LAYERS, (1, 16, 64, *cases.REFERENCE_TOKENS)),
    Shape(256, 8, 7168, 256, "fp8_block"): cases.OTHER_TOKENS,
    Shape(128, 8, 2048, 768, "fp8_block"): cases.OTHER_TOKENS,
}
# The package's name in imports, in modules' dotted names and in the names of torch's operators.
_PACKAGE_NAME = re.compile(r"\bmoetune(?=\.\w|::| import )|(?<=import )moetune\b")
_MAX_COMPILERS = 16  # each holds a layer's weights on the GPU


def copy_renamed(checkout: Path, folder: Path) -> None:
    """Make the checkout's package importable from `folder` as OTHER."""
    copy = shutil.copytree(
        checkout / THIS, folder / OTHER, ignore=shutil.ignore_patterns("__pycache__")
    )
    for file in copy.rglob("*.py"):
        file.write_text(_PACKAGE_NAME.sub(OTHER, file.read_text("utf-8")), "utf-8")


def bind(package: str, shape: Shape, x: LayerInputs) -> Call:
    tensors = x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids
    scales = {"w_gate_up_scale": x.w_up_scale, "w_down_scale": x.w_down_scale}
    layer = import_module(package).fused_experts
    return partial(layer, *tensors, activation=shape.activation, **scales)


def compile_row(package: str, shape: Shape, tokens: int) -> None:
    """Run the layer once on ones, which leaves its kernels in Triton's disk cache."""
    place = "cuda" if torch.cuda.is_available() else "cpu"
    ones = partial(torch.ones, dtype=getattr(torch, shape.weights.token_dtype), device=place)

    def matrices(rows: int, columns: int) -> list[torch.Tensor | None]:
        one_expert = shape.weights.quantize(ones(1, rows, columns))
        return [None if part is None else part.repeat(shape.experts, 1, 1) for part in one_expert]

    w_up, up_scale = matrices(shape.up_width, shape.hidden)
    w_down, down_scale = matrices(shape.hidden, shape.ffn)
    ids = torch.arange(shape.top_k, dtype=torch.int32, device=place).repeat(tokens, 1)
    hidden, weights = ones(tokens, shape.hidden), ones(tokens, shape.top_k).float()
    bind(package, shape, LayerInputs(hidden, w_up, w_down, weights, ids, up_scale, down_scale))()


def compile_side_by_side(rows: dict[Shape, tuple[int, ...]]) -> None:
    jobs = [(side, shape, n) for shape in rows for n in rows[shape] for side in (THIS, OTHER)]
    jobs.sort(key=lambda job: -job[2])  # the kernels of large batches take longest
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "triton"])
    workers = min(settings.usable_cores(), len(jobs), _MAX_COMPILERS)
    with ProcessPoolExecutor(workers, context) as pool:
        list(pool.map(_compile_and_free, jobs))


def _compile_and_free(job: tuple[str, Shape, int]) -> None:
    compile_row(*job)
    torch.cuda.empty_cache()


def ratios(
    card: cuda.Card, shape: Shape, counts: tuple[int, ...], rounds: int
) -> Iterator[tuple[float, str]]:
    """Prints each row, and gives this checkout's time over the other's, with the row's name."""
    workloads = Workloads(shape, Routing(), 0, card.device, card.place)
    sides = {THIS: THIS, OTHER: OTHER, AGAIN: THIS}
    contenders = {name: partial(bind, package, shape) for name, package in sides.items()}
    for tokens in counts:
        work = workloads[tokens]
        error_of = partial(reference.output_error, expected=work.expected)
        us = compete(card, contenders, work.calls, error_of, work.tolerance, rounds).latency_us
        row = f"{shape.experts},{shape.top_k},{shape.hidden},{shape.ffn},{shape.dtype} T={tokens}"
        ratio = us[THIS] / us[OTHER]
        print(
            f"{row:34} this {us[THIS]:7.1f} us, other {us[OTHER]:7.1f} us, ratio {ratio:.4f};"
            f" noise {us[AGAIN] / us[THIS] - 1:+.2%}; {_configs(shape, work.calls[0])}",
            flush=True,
        )
        yield ratio, row


def _configs(shape: Shape, x: LayerInputs) -> str:
    layer = x.w_down, shape.top_k, len(x.hidden)
    this, other = (
        import_module(side).explain(*layer, activation=shape.activation) for side in (THIS, OTHER)
    )
    same = dict(this.config) == dict(other.config)
    return f"{this.match} and {other.match}, {'same config' if same else 'configs differ'}"


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--shape", action="append", type=parse_shape)
    parser.add_argument("--tokens", type=partial(parse_numbers, "token counts"))
    parser.add_argument("--rounds", type=int, default=151)
    args = parser.parse_args()
    if not (args.checkout / THIS / "__init__.py").is_file():
        parser.error(f"{args.checkout} holds no {THIS} package")
    return args


@torch.no_grad()
def main() -> int:
    args = arguments()
    rows = {
        shape: tuple(args.tokens or ROWS.get(shape, cases.OTHER_TOKENS))
        for shape in args.shape or ROWS
    }
    with tempfile.TemporaryDirectory() as folder:
        os.environ.pop("MOETUNE_SOURCE", None)
        os.environ["MOETUNE_DB"] = f"{folder}/absent.db"  # so that only shipped tables answer
        copy_renamed(args.checkout, Path(folder))
        sys.path.append(folder)
        compile_side_by_side(rows)
        card = cuda.Card()
        found = [row for shape in rows for row in ratios(card, shape, rows[shape], args.rounds)]
    worst, row = max(found)
    geomean = geometric_mean(ratio for ratio, _ in found)
    print(f"{card.device.name}: this checkout's time over the other's is {geomean:.4f} (geomean)")
    print(f"and at worst {worst:.4f}, for {row}", *card.warnings(), sep="\n")
    return int(worst > ALLOWED_RATIO)


if __name__ == "__main__":
    sys.exit(main())
