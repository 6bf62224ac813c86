"""Small values for the store's tests. The times are made up."""

from moetune.spec import Config, Entry, GemmShape, Key, Origin, Run, Shape, Status, Toolchain, Trial
from moetune.spec.devices import find_device

H100 = find_device("NVIDIA H100 80GB HBM3")
SHAPE = Shape(128, 8, 2048, 1024)
FLAGS = ["--experts", 128, "--hidden", 2048, "--ffn", 1024]
TOOLS = Toolchain("3.6.0", "2.11.0", "580.65", "0123456789ab")


def tile(block_m=16, **changes):
    sizes = {"BLOCK_SIZE_M": block_m, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1}
    return Config(sizes | {"num_warps": 4, "num_stages": 3} | changes)


def entry(tokens=512, block_m=16, us=100.0, **changes):
    """A measured vLLM row; `changes` may name fields of the key or of the entry."""
    key_changes = {name: changes.pop(name) for name in Key._fields if name in changes}
    key = Key.of(H100.name, SHAPE, tokens, "vllm")._replace(**key_changes)
    values = {"config": tile(block_m), "origin": Origin.MEASURED, "latency_us": us}
    return Entry(key, **values | {"noise_us": 1.0, "toolchain": TOOLS, "created_at": 1e9} | changes)


def imported(tokens=512, block_m=16, **changes):
    lacking = {"hidden": None, "top_k": None, "noise_us": None, "toolchain": Toolchain()}
    return entry(tokens, block_m, None, **lacking | {"origin": Origin.IMPORTED} | changes)


def gemm_config(stages=2, **changes):
    """A config of grouped_mm that the default rule never gives."""
    sizes = {"block_m": 16, "block_n": 32, "block_k": 32, "stages": stages, "warps": 4}
    return Config(sizes | changes)


def gemm(rows=512, stages=2, layout="GNK", shape=None, device=H100, **changes):
    """A measured row of grouped_mm; by default with the E, H and F of SHAPE."""
    key = Key.of(device.name, shape or GemmShape.of(128, 1024, 2048, layout=layout), rows)
    return entry(**key._asdict() | {"us": 500.0, "config": gemm_config(stages)} | changes)


def run(run_id="run-1", shape=SHAPE, device=H100, started_at=1e9):
    return Run(
        run_id, device, shape, "vllm", "uniform", Origin.MEASURED, TOOLS, started_at, {"seed": 1}
    )


def trial(number=0, run_id="run-1", **changes):
    values = {"tokens": 512, "config": tile(), "status": Status.OK, "latency_us": 100.0 + number}
    return Trial(run_id, number, **values | changes)


LATER_VALUES = [
    {"activation": "later"},
    {"target": "later"},
    {"origin": Origin.named("later")},
    {"op": "later"},
    {"dtype": "later"},
    {"variant": "later"},
]


def later_rows():
    """Rows of the usual key but for one value each that only a later release knows."""
    return [entry(block_m=64, us=900.0, **value) for value in LATER_VALUES]
