"""Triton's private API stays in one module, and the layer outlives a change in it."""

import ast
import re
import shutil

import pytest
import triton

from moetune.kernels import triton_api
from tests.kernels.offline import ROOT, run_without_the_interpreter

PACKAGE = ROOT / "moetune"
PUBLIC = re.compile(
    r"triton(\.(jit|constexpr_function|__version__|OutOfResources|language(\.extra\.cuda\.\w+)?"
    r"|tools\.tensor_descriptor\.TensorDescriptor))?"
)


def triton_names(source):
    """Each dotted name of Triton's that the source imports, uses, or hands to a function."""
    imports_triton = "import triton" in source  # elsewhere it may be the name of a variable
    for node in ast.walk(ast.parse(source if "triton" in source else "")):
        if isinstance(node, ast.Import):
            yield from (one.name for one in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{one.name}" for one in node.names)
        elif isinstance(node, ast.Attribute) and imports_triton:
            yield f"{getattr(node.value, 'id', '')}.{node.attr}"
        elif isinstance(node, ast.Call) and node.args and "import" in ast.unparse(node.func):
            yield str(getattr(node.args[0], "value", ""))


def private_names(source):
    names = [name for name in triton_names(source) if name.partition(".")[0] == "triton"]
    return [name for name in names if not PUBLIC.fullmatch(name)]


def test_only_one_module_uses_private_or_experimental_api():
    users = [file for file in PACKAGE.rglob("*.py") if private_names(file.read_text())]
    assert users == [PACKAGE / "kernels" / "triton_api.py"]


@pytest.mark.parametrize(
    "source",
    [
        "from triton.experimental import gluon",
        "import triton.runtime.jit",
        "import triton; triton.knobs.runtime.interpret",
        "import_module('triton.runtime.cache')",
    ],
)
def test_the_search_for_private_api_finds_it(source):
    assert private_names(source)


def test_the_newest_triton_that_is_trusted_is_the_one_that_ci_tests():
    major, minor = triton_api.NEWEST_TESTED
    assert f"NEWEST_TRITON := {major}.{minor}." in (ROOT / "Makefile").read_text()


def test_a_tested_triton_needs_no_trial(monkeypatch):
    monkeypatch.setattr(triton_api, "IS_TESTED", True)
    monkeypatch.delattr(triton_api, "subprocess")
    assert triton_api.why_no_hopper.__wrapped__() is None


@pytest.mark.slow
def test_an_untested_triton_that_builds_the_hopper_kernel_runs_it():
    found = run_without_the_interpreter("untested_triton")
    assert "specialized_gemm" in found["kernels"]
    assert found["warnings"] == found["problems"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("triton_api.py", "from triton.experimental import", "from triton.gone import", "gone"),
        ("jit/ring.py", "gl.full(", "gl.renamed(", "renamed"),
        ("hopper_trial.py", "    OfflineDriver(HOPPER)", "    __import__('os').abort()", "status"),
    ],
    ids=["import fails", "compiling fails", "compiler aborts"],
)
def test_a_broken_hopper_kernel_gives_way_with_one_warning(tmp_path, file, old, new, cause):
    planted = shutil.copytree(PACKAGE, tmp_path / "moetune") / "kernels" / file
    planted.write_text(planted.read_text().replace(old, new))
    found = run_without_the_interpreter("untested_triton", folder=tmp_path)
    assert "grouped_gemm" in found["kernels"]
    assert "specialized_gemm" not in found["kernels"]
    (warning,) = found["warnings"]
    assert triton.__version__ in warning
    assert cause in warning
    assert found["problems"] == [warning]


def test_an_engines_batch_sizes_share_a_binary_and_strides_keep_their_hints():
    from triton.compiler import make_backend
    from triton.runtime import jit

    def kernel(EM, num_valid_tokens, stride):
        pass

    function = jit.JITFunction(kernel)
    triton_api.share_across_token_counts(function)
    backend = make_backend(triton_api.HOPPER)
    binder = jit.create_function_from_signature(function.signature, function.params, backend)
    assert binder(32, 16, 64)[1] == binder(36, 8, 64)[1] != binder(32, 16, 63)[1]
