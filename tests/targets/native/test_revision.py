"""A row's revision follows the kernels that it runs, and nothing else."""

import ast
import shutil
from dataclasses import replace

import pytest

from moetune.spec import Config, GemmShape, Shape
from moetune.targets.native import revision
from moetune.targets.native.config import GemmConfig, LayerConfig, SchedConfig
from moetune.targets.native.revision import native_revision

SHAPE = Shape(128, 8, 2048, 768)
FP8_SHAPE = replace(SHAPE, dtype="fp8_block")
DIRECT = GemmConfig(1, 8, 512, 1, 2)
PORTABLE = GemmConfig(64, 128, 128, 3, 4)
SPECIALIZED = GemmConfig(128, 256, 64, 4, 8, tma=1, persistent=1, specialized=1)
SPECIALIZED_FP8 = replace(SPECIALIZED, block_k=128)


def layer(up, down=None):
    return LayerConfig(SchedConfig(64, 128), up, down or up).flat()


ROWS = {
    "direct": (SHAPE, layer(DIRECT)),
    "portable": (SHAPE, layer(PORTABLE)),
    "split": (SHAPE, layer(replace(PORTABLE, splits=2))),
    "specialized": (SHAPE, layer(SPECIALIZED)),
    "scatter": (SHAPE, layer(SPECIALIZED, replace(SPECIALIZED, scatter=1))),
    "odd": (replace(SHAPE, ffn=100), layer(SPECIALIZED)),
    "fp8": (FP8_SHAPE, layer(SPECIALIZED_FP8)),
    "grouped_mm": (GemmShape.of(8, 512, 512), Config(vars(SPECIALIZED))),
    "installation": (None, None),
}


def forget():
    revision.kernel_revisions.cache_clear()
    revision._revision.cache_clear()


def revisions():
    forget()
    return {name: native_revision(*row) for name, row in ROWS.items()}


@pytest.fixture
def jit(tmp_path, monkeypatch):
    """A copy of the device code, and of the table of hashes, for a test to edit."""
    monkeypatch.setattr(revision, "_JIT", shutil.copytree(revision._JIT, tmp_path / "jit"))
    table = shutil.copy(revision._SAME_CODE, tmp_path / "same_code.json")
    monkeypatch.setattr(revision, "_SAME_CODE", table)
    yield tmp_path / "jit"
    forget()


def edit(folder, name):
    """Change what the function or constant of this name does."""
    for file in folder.rglob("*.py"):
        if name not in file.read_text():
            continue
        tree = ast.parse(file.read_text())
        for node in tree.body:
            if isinstance(node, ast.FunctionDef) and node.name == name:
                node.body += ast.parse("tl.debug_barrier()").body
            elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
                node.value = ast.Constant(-1)
        file.write_text(ast.unparse(tree))


def test_only_the_hopper_block_fp8_kernel_differs_from_the_first_releases():
    """If this fails after an edit of jit/, run benchmarks/compare_ptx.py with --record."""
    changed = {row for row, found in revisions().items() if found != "98113eda0d58"}
    assert changed == {"fp8", "installation"}


@pytest.mark.parametrize(
    ("name", "stale"),
    [
        ("RUN", {"direct"}),
        ("_accumulate", {"portable", "split", "odd"}),
        ("finish_splits", {"split"}),
        ("hold", {"specialized", "scatter", "odd", "grouped_mm"}),
        ("_wide_sums", {"fp8"}),
        ("combine_rows", {"portable", "split", "specialized", "odd", "fp8"}),
        ("clear_rows", {"scatter"}),
        ("tile_groups", {"grouped_mm"}),
        ("activate", set(ROWS)),
    ],
)
def test_a_change_stales_only_the_rows_that_run_it(jit, name, stale):
    before = revisions()
    edit(jit, name)
    after = revisions()
    assert {row for row in ROWS if after[row] != before[row]} == stale | {"installation"}


def test_adding_a_kernel_stales_no_row(jit, monkeypatch):
    before = revisions()
    (jit / "new.py").write_text("def _store(x):\n    pass\ndef new_gemm(x):\n    _store(x)\n")
    monkeypatch.setattr(revision, "KERNELS", (*revision.KERNELS, "new_gemm"))
    after = revisions()
    assert {row for row in ROWS if after[row] != before[row]} == {"installation"}


def test_moving_code_stales_nothing(jit):
    before = revisions()
    (jit / "hopper").mkdir()
    (jit / "ring.py").rename(jit / "hopper" / "stages.py")
    with (jit / "tiles.py").open("a") as tiles:
        tiles.write((jit / "activation.py").read_text())
    (jit / "activation.py").unlink()
    for file in jit.rglob("*.py"):
        text = file.read_text().replace("jit.ring", "jit.hopper.stages")
        file.write_text(text.replace("jit.activation", "jit.tiles"))
    assert revisions() == before


def test_a_recorded_change_keeps_its_revision_until_the_next(jit):
    before, kernels = revisions(), revision.kernel_revisions()
    edit(jit, "activate")
    revision.record_same_code(kernels)
    assert revisions() == before
    edit(jit, "direct_up")
    assert revisions()["direct"] != before["direct"]


@pytest.mark.parametrize("fields", [{}, {"up_block_m": "wide"}, {"a_later_switch": 1}])
@pytest.mark.parametrize("row", ["portable", "grouped_mm"])
def test_a_config_that_does_not_parse_has_the_installations_revision(jit, row, fields):
    edit(jit, "direct_up")
    installation = revisions()["installation"]
    assert native_revision(ROWS[row][0], Config(fields)) == installation


def test_device_code_imports_only_names_that_the_hash_can_follow():
    for file in revision._JIT.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, file
                assert node.module != "moetune.kernels.jit", file
            elif isinstance(node, ast.Import):
                assert not any(one.name.startswith("moetune") for one in node.names), file
