"""Native revisions: a row's revision changes when a kernel that it runs does, and only then.

A kernel's revision is the hash of its source and of all that it calls. `same_code.json` lists the
hashes that are known to generate the code of an earlier revision, and those keep that revision.
benchmarks/compare_ptx.py finds and records them. Nothing here needs torch or Triton.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from moetune.errors import IllegalConfigError
from moetune.spec import EXPERTS, EXPERTS_BACKWARD, GROUPED_MM, Config, Shape
from moetune.targets.native.backward_kernels import BACKWARD_KERNELS, backward_kernels
from moetune.targets.native.config import GemmConfig, parse_layer_config
from moetune.targets.native.grouped_mm_rules import parse_gemm_config
from moetune.targets.native.source_hash import PackageSource, short_hash, source_revision
from moetune.targets.native.traits import Traits

__all__ = ["kernel_revisions", "kernels_run", "native_revision", "source_revision"]

FIRST_RELEASE = "98113eda0d58"  # which had one revision for all kernels
_JIT = Path(__file__).parents[2] / "kernels" / "jit"
_SAME_CODE = Path(__file__).with_name("same_code.json")

# The kernels that a row can run. Routing and the staged ops take no config, so they are not here.
KERNELS = (
    "clear_rows",
    "clustered_gemm",
    "combine_compact",
    "combine_rows",
    "count_routes",
    "direct_down",
    "direct_up",
    "finish_splits",
    "grouped_gemm",
    "merged_gemms",
    "quantize_rows",
    "quantize_whole_rows",
    "sort_routes",
    "specialized_gemm",
    "specialized_gemm_fp8",
    "tile_groups",
    "unpin",
    "widening_down",
    "widening_gemm",
    *BACKWARD_KERNELS,
)
# One function counts as two kernels: each is that function without the other's consumer.
_FORMS = {
    "specialized_gemm": ("specialized_gemm", ("consume_scaled",)),
    "specialized_gemm_fp8": ("specialized_gemm", ("consume",)),
}


def _source_hashes() -> dict[str, str]:
    source = PackageSource("moetune.kernels.jit", _JIT)
    return {name: source.closure_hash(*_FORMS.get(name, (name, ()))) for name in KERNELS}


@cache
def kernel_revisions() -> Mapping[str, str]:
    same_code = json.loads(_SAME_CODE.read_text(encoding="utf-8"))
    hashes = _source_hashes()
    return {name: same_code.get(name, {}).get(hashes[name], hashes[name]) for name in KERNELS}


def record_same_code(revisions: Mapping[str, str | None]) -> None:
    """Note that these kernels, as they are now, generate the code of these revisions."""
    same_code = json.loads(_SAME_CODE.read_text(encoding="utf-8"))
    for name, source_hash in _source_hashes().items():
        if revision := revisions.get(name):
            same_code[name] = {source_hash: revision}
    _SAME_CODE.write_text(json.dumps(same_code, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def _tiled_kernels(traits: Traits, gemm: GemmConfig, inline: bool = False) -> set[str]:
    if not gemm.specialized:
        return {"grouped_gemm"}
    if traits.weights.code:
        return {"widening_gemm", "grouped_gemm"}  # the latter for FP4 with fp16 tokens, too
    kernels = {"specialized_gemm_fp8" if traits.weights.scale_block else "specialized_gemm"}
    if gemm.clustered:  # beside the kernel that may have to stand in
        kernels.add("clustered_gemm")
    if inline or not traits.in_whole_steps(gemm.block_k):
        kernels.add("grouped_gemm")  # which may have to stand in
    return kernels


def _grouped_mm_kernels(traits: Traits, config: Config) -> set[str]:
    gemm = parse_gemm_config(config)
    kernels = {"tile_groups", *_tiled_kernels(traits, gemm)}
    if gemm.splits > 1:
        kernels.add("finish_splits")
    return kernels


def _layer_kernels(traits: Traits, config: Config) -> set[str]:
    layer = parse_layer_config(config)
    up, down, inline = layer.up, layer.down, bool(layer.sched.inline)
    kernels = {"direct_up"} if up.direct else _tiled_kernels(traits, up, inline)
    kernels |= {"direct_down"} if down.direct else _tiled_kernels(traits, down, inline)
    if down.direct and down.specialized:
        kernels.add("widening_down")
    if up.direct and down.direct:
        return kernels
    kernels |= {"count_routes", "sort_routes"}
    if traits.weights.fp8_activations:
        kernels.add("quantize_whole_rows" if traits.weights.scales_rows else "quantize_rows")
    if down.merged and up.specialized and down.specialized:
        kernels.add("merged_gemms")
    if up.splits > 1:
        kernels.add("finish_splits")
    if down.scatter:
        kernels |= {"clear_rows", "unpin"} if down.specialized else {"clear_rows"}
    elif not down.direct:
        kernels |= {"combine_rows", "combine_compact"} if down.compact else {"combine_rows"}
    return kernels


_KERNELS_OF_OP = {
    EXPERTS: _layer_kernels,
    GROUPED_MM: _grouped_mm_kernels,
    EXPERTS_BACKWARD: backward_kernels,
}


def _kernels_run(traits: Traits | None, config: Config | None) -> set[str]:
    if traits is not None and config is not None and traits.op in _KERNELS_OF_OP:
        with suppress(IllegalConfigError):
            return _KERNELS_OF_OP[traits.op](traits, config)
    return set(KERNELS)


def kernels_run(shape: Shape | None, config: Config | None) -> set[str]:
    """The kernels that a config may run, at any token count. All of them, if that is not known."""
    return _kernels_run(None if shape is None else Traits.of(shape), config)


@lru_cache(maxsize=16384)
def _revision(traits: Traits | None, config: Config | None) -> str:
    revisions = kernel_revisions()
    changed = sorted({revisions[name] for name in _kernels_run(traits, config)} - {FIRST_RELEASE})
    return short_hash(changed) if changed else FIRST_RELEASE


def native_revision(shape: Shape | None = None, config: Config | None = None) -> str:
    """The revision of the kernels that a config runs, or with none, of the whole installation."""
    return _revision(None if shape is None else Traits.of(shape), config)
