"""Does this checkout generate the same device code as another one? No GPU is needed.

    python benchmarks/compare_ptx.py OTHER_CHECKOUT [--record] [--keep FOLDER]

Both compile one fixed set of launches, which covers every kernel, with the installed Triton.
It exits 1 if any kernel differs. With --record, each kernel whose code is the same keeps the
revision that it has in the other checkout, so the rows that were tuned there stay fresh.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import import_module, util
from itertools import product
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
NUMBERED = re.compile(r"(?:%[a-z]+|\$L__BB\d+_)\d+")  # a register or a label
# What an instruction writes is its first operand: one register, or several in braces.
FIRST_OPERAND = re.compile(r"\b[a-z]\w*\.[\w.:]+ (\{[^}]*\}|[^,;]*)")
ARITHMETIC = re.compile(
    r"(?P<operation>(?:add|sub|mul|fma|div|ex2|cvt|mov)\.\S+) "
    r"(?P<result>%\w+), (?P<operands>[^;]*);"
)


def gemm(block_m, block_n, block_k, stages, warps, **switches):
    sizes = {"block_m": block_m, "block_n": block_n, "block_k": block_k}
    return sizes | {"stages": stages, "warps": warps} | switches


def specialized(*sizes, **switches):
    return gemm(*sizes, tma=1, persistent=1, specialized=1, **switches)


DIRECT = gemm(1, 8, 512, 1, 2)
POINTERS = gemm(32, 64, 64, 3, 4)
DECODE = gemm(16, 128, 128, 3, 4, tma=1, swap=1)
SPLIT = DECODE | {"splits": 4}
PERSISTENT = gemm(64, 256, 128, 2, 8, tma=1, persistent=1)
WIDE = specialized(160, 256, 64, 4, 8)
DEEP = specialized(64, 128, 64, 8, 4, swap=1)
WIDE_FP8 = specialized(128, 256, 128, 4, 8)
WIDENING = gemm(16, 128, 256, 2, 4, tma=1, swap=1, specialized=1)
WIDENING_RUNS = specialized(96, 128, 128, 3, 4, swap=1)
SCATTER = {"scatter": 1}

# FP8 or not, the activation, tokens, and the configs of the scheduler and the two GEMMs.
LAYERS = [
    (False, "silu", 1, {}, DIRECT, DIRECT),
    (False, "relu2_no_mul", 1, {}, DIRECT, DIRECT),
    (True, "gelu", 1, {}, DIRECT, DIRECT),
    (False, "silu", 8, {"inline": 1}, DECODE, DECODE),
    (False, "silu", 16, {}, SPLIT, SPLIT),
    (False, "gelu_no_mul", 16, {}, SPLIT, POINTERS | SCATTER),
    (False, "relu2_no_mul", 16, {}, POINTERS, POINTERS),
    (True, "silu", 64, {}, PERSISTENT, DECODE),
    (False, "silu", 2048, {"pin": 1}, WIDE, WIDE | {"overlap": 1}),
    (False, "gelu_tanh_no_mul", 2048, {}, DEEP, DEEP | SCATTER),
    (True, "silu", 2048, {"quantize": 1}, WIDE_FP8, WIDE_FP8),
    (True, "silu", 2048, {"quantize": 1}, WIDE_FP8, WIDE_FP8 | SCATTER),
]
OTHER_FORMATS = ("fp8_channel", "int4_g128", "mxfp4", "nvfp4")
EXPERTS, TOP_K, HIDDEN, FFN = 128, 8, 2048, 768


def empty(*shape, dtype="bfloat16"):
    torch = import_module("torch")
    return torch.empty(shape, dtype=getattr(torch, dtype), device="meta")


def layer_config(sched, up, down):
    from moetune.spec import Config

    parts = {"sched": {"block": 64, "threads": 128} | sched, "up": up, "down": down}
    return Config({f"{part}_{name}": parts[part][name] for part in parts for name in parts[part]})


def call_layer(fp8, activation, tokens, sched, up, down):
    from moetune.kernels.layer import fused_experts
    from moetune.spec import is_gated

    config = layer_config(sched, up, down)
    sizes = {"w_up": (FFN * (1 + is_gated(activation)), HIDDEN), "w_down": (HIDDEN, FFN)}
    scales = {
        f"{name}_scale": empty(EXPERTS, n // 128, k // 128, dtype="float32")
        for name, (n, k) in sizes.items()
        if fp8
    }
    dtype = "float8_e4m3fn" if fp8 else "bfloat16"
    weights = [empty(EXPERTS, *size, dtype=dtype) for size in sizes.values()]
    routes = empty(tokens, TOP_K, dtype="float32"), empty(tokens, TOP_K, dtype="int32")
    hidden = empty(tokens, HIDDEN)
    fused_experts(hidden, *weights, *routes, config, activation=activation, **scales)


def call_other_formats():
    """A checkout from before these formats has none of their launches."""
    try:
        from moetune.kernels.projection import Extras
    except ImportError:
        return
    from moetune.kernels.layer import fused_experts
    from moetune.weights import weight_format

    launches = list(product(OTHER_FORMATS, [(1, DIRECT), (16, DECODE)]))
    if util.find_spec("moetune.kernels.jit.widening"):
        launches += [(OTHER_FORMATS[0], (2048, specialized(160, 256, 128, 4, 8)))]
        launches += product(OTHER_FORMATS[1:], [(16, WIDENING), (2048, WIDENING_RUNS)])
    launches = [(name, tokens, tile, tile) for name, (tokens, tile) in launches]
    if util.find_spec("moetune.kernels.jit.compact"):
        for name in OTHER_FORMATS[1:]:
            launches.append((name, 1, DIRECT, gemm(1, 16, 1024, 1, 8, specialized=1)))
        launches.append((OTHER_FORMATS[1], 2048, WIDENING_RUNS, WIDENING_RUNS | {"compact": 1}))
    for name, tokens, up, down in launches:
        weights, tensors, options = weight_format(name), [], {}
        for side, (n, k) in (("up", (2 * FFN, HIDDEN)), ("down", (HIDDEN, FFN))):
            tensors.append(empty(EXPERTS, n, k // weights.per_element, dtype=weights.storage_dtype))
            scales = weights.scale_shape(EXPERTS, n, k)
            zero = empty(*scales, dtype="uint8") if weights.takes_zeros else None
            options[f"w_{side}_scale"] = empty(*scales, dtype=weights.scale_dtypes[0])
            options[f"{side}_extras"] = Extras(zero, bias=empty(EXPERTS, n))
        routes = empty(tokens, TOP_K, dtype="float32"), empty(tokens, TOP_K, dtype="int32")
        config = layer_config({}, up, down)
        fused_experts(empty(tokens, HIDDEN), *tensors, *routes, config, weights=weights, **options)


def call_traffic_switches():
    """A checkout from before these switches has none of their launches."""
    if not util.find_spec("moetune.kernels.jit.compact"):
        return
    compact, prefetch = {"compact": 1}, {"prefetch": 1}
    paced, overlapped = WIDE | prefetch | {"paced": 1}, WIDE | compact | {"overlap": 1}
    call_layer(False, "silu", 2048, {"ragged": 1, "chain": 1}, paced, overlapped)
    call_layer(False, "silu", 2048, {}, DEEP | prefetch, DEEP | prefetch | compact)
    call_layer(
        True, "silu", 2048, {"quantize": 1, "pin": 1}, WIDE_FP8 | prefetch, WIDE_FP8 | compact
    )


def call_merged():
    if util.find_spec("moetune.kernels.jit.merged"):
        call_layer(False, "silu", 2048, {}, WIDE, WIDE | {"merged": 1, "compact": 1})
        call_layer(False, "gelu_no_mul", 512, {}, DEEP | {"prefetch": 1}, DEEP | {"merged": 1})


def call_newer_tiles():
    """The clustered tile is compiled, and so compared, only from Triton 3.9 on."""
    if util.find_spec("moetune.kernels.jit.clustered"):
        sched, swapped = {"chain": 1, "apart": 1}, specialized(16, 256, 128, 4, 8, swap=1)
        call_layer(True, "silu", 64, sched | {"quantize": 1}, swapped, swapped)
        call_layer(True, "silu", 2048, sched, WIDE_FP8, WIDE_FP8 | {"overlap": 1})
        call_layer(False, "silu", 2048, sched, WIDE, specialized(256, 256, 64, 4, 8, overlap=1))


def call_backward(activation, tokens):
    """With the default config, which runs the kernels that share code with those above."""
    if not util.find_spec("moetune.kernels.training"):
        return
    from moetune.kernels.call import checked_call
    from moetune.kernels.training.backward import Gradients, backward, new_gradient
    from moetune.spec import BackwardShape
    from moetune.targets.native.backward_rules import default_config

    shape = BackwardShape(EXPERTS, TOP_K, HIDDEN, FFN, "bf16", activation)
    weights = empty(EXPERTS, shape.up_width, HIDDEN), empty(EXPERTS, HIDDEN, FFN)
    inputs = [empty(tokens, HIDDEN), *weights, empty(tokens, TOP_K, dtype="float32")]
    call = checked_call(*inputs, empty(tokens, TOP_K, dtype="int32"), activation=activation)
    into = Gradients(*map(new_gradient, inputs), None, None)
    config = default_config(call.device, shape, tokens)
    backward(call, empty(tokens, HIDDEN), empty(tokens * TOP_K, shape.up_width), into, config)


def call_stages():
    from moetune.kernels import activation, grouped_mm, permute, schedule, topk

    topk.fused_topk(empty(5, 160), 6)
    permute.permute(empty(500, HIDDEN), empty(500, TOP_K, dtype="int32"), EXPERTS)
    schedule.schedule_tiles(empty(7, dtype="int64"), 140, 16)
    activation.silu_and_mul(empty(4, 66))
    for config in (DEEP, SPLIT):
        a, b, ends = empty(400, 512), empty(6, 512, 384), empty(6, dtype="int32")
        grouped_mm.grouped_mm(a, b, ends, grouped_mm.GemmConfig(**config))


def compile_for_an_h100():
    """Each binary, and whether only OTHER_FORMATS have it. This must work in older checkouts."""
    import triton
    from triton.backends.compiler import GPUTarget

    from moetune.devices import find_device
    from moetune.kernels import checks

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)
    binaries, run = [], triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        binaries.append(run(self, *args, warmup=True, **kwargs))

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(checks, "tensor_device", lambda _: find_device("NVIDIA H100 80GB HBM3")),
    ):
        for layer in LAYERS:
            call_layer(*layer)
        call_stages()
        call_traffic_switches()
        call_merged()
        call_newer_tiles()
        call_backward("silu", 4096)
        call_backward("silu", 64)
        call_backward("gelu_tanh_no_mul", 64)
        usual = len(binaries)
        call_other_formats()
    seen = {}
    for index, binary in enumerate(binaries):
        seen.setdefault(binary.hash, (binary, index >= usual))
    return list(seen.values())


def revision_of(kernel):
    try:
        from moetune.targets.native.revision import kernel_revisions
    except ImportError:  # the first release has one revision for all kernels
        return import_module("moetune.kernels.revision").native_revision()
    return kernel_revisions().get(kernel)


def normalised(ptx):
    """The code without its comments, the numbers of its registers, or the order of arithmetic.

    Arithmetic is sorted only between two other instructions, such as loads, stores and barriers.
    The assembler reorders it there anyway. Its results are named after how they were computed.
    """
    lines = [" ".join(line.split()) for line in re.sub(r"//.*", "", ptx).splitlines()]
    lines = [line for line in lines if line and not line.startswith(".reg ")]
    writes = Counter(NUMBERED.findall(" ".join(FIRST_OPERAND.findall("\n".join(lines)))))
    names, code, arithmetic = {}, [], []

    def renamed(text):
        return NUMBERED.sub(lambda found: names.setdefault(found[0], f"%{len(names)}"), text)

    for line in lines:
        found = ARITHMETIC.fullmatch(line)
        if found and writes[found["result"]] == 1 and found["result"] not in names:
            operands = renamed(found["operands"]).split(", ")
            if found["operation"].startswith(("add.", "mul.")):
                operands.sort()
            computed = f"{found['operation']} {', '.join(operands)}"
            names[found["result"]] = "%" + hashlib.sha256(computed.encode()).hexdigest()[:16]
            arithmetic.append(computed)
        else:
            code += [*sorted(arithmetic), renamed(line)]
            arithmetic = []
    return "\n".join(code) + "\n"


def dump(folder):
    """Write the code of the `moetune` that is first on the path, and its revisions."""
    counts = Counter()
    for binary, is_other in compile_for_an_h100():
        is_fp8 = binary.name == "specialized_gemm" and "e4m3" in binary.asm["ptx"]
        fp8_consumers = is_fp8 and not is_other  # per-row FP8 has the 16-bit consumer
        kernel = binary.name + "_fp8" * fp8_consumers
        counts[kernel] += 1
        stem = f"{kernel}.{counts[kernel]}"
        (folder / f"{stem}.ptx").write_text(binary.asm["ptx"])
        (folder / f"{stem}.cubin").write_bytes(binary.asm["cubin"])
    (folder / "revisions.json").write_text(json.dumps({name: revision_of(name) for name in counts}))


def dump_checkout(checkout, folder):
    folder.mkdir(parents=True)
    path = os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")]))
    settings = {"PYTHONPATH": path, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    command = [sys.executable, "-P", __file__, str(checkout), "--dump", str(folder)]
    if subprocess.run(command, env=os.environ | settings).returncode:
        sys.exit(f"the kernels of {checkout} did not compile")
    return json.loads((folder / "revisions.json").read_text())


def code_of(folder, kernel):
    return {normalised(file.read_text()) for file in folder.glob(f"{kernel}.*.ptx")}


def compare(other, folder):
    """The other checkout's revision of each kernel, and the kernels whose code is the same."""
    revisions = dump_checkout(other, folder / "other")
    dump_checkout(THIS_CHECKOUT, folder / "this")
    same = []
    for kernel in sorted(revisions):
        theirs, ours = (code_of(folder / side, kernel) for side in ("other", "this"))
        kept = theirs <= ours  # no row can have been tuned there in a form that it lacks
        print(f"{kernel:24}{len(theirs):3} binaries  {'same' if kept else 'DIFFERENT'}")
        if kept:
            same.append(kernel)
    return revisions, same


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("--record", action="store_true", help="keep the same kernels' revisions")
    parser.add_argument("--keep", type=Path, help="a new folder for both checkouts' PTX and cubins")
    parser.add_argument("--dump", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.dump:
        dump(arguments.dump)
        return 0
    if not (arguments.other / "moetune" / "kernels").is_dir():
        parser.error(f"{arguments.other} is not a checkout of moetune")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"{arguments.keep} exists already")
    with tempfile.TemporaryDirectory() as scratch:
        revisions, same = compare(arguments.other.resolve(), arguments.keep or Path(scratch))
    if arguments.record:
        sys.path.insert(0, str(THIS_CHECKOUT))
        record = import_module("moetune.targets.native.revision").record_same_code
        record({kernel: revisions[kernel] for kernel in same})
    return int(len(same) < len(revisions))


if __name__ == "__main__":
    sys.exit(main())
