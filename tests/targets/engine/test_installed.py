import gc
import os
import subprocess
import sys
from dataclasses import replace
from importlib import import_module, metadata

import pytest

from moetune.errors import InputError
from moetune.spec import Shape
from moetune.targets.engine import installed
from tests.targets.engine.tables import ENGINES

KERNEL = "def fused_moe_kernel(a):\n    return a + 1\n\ndef other():\n    return 0\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a package as pip would. It raises when imported, as nothing here may import it."""

    def install(engine, version, files=()):
        header = f"Name: {engine}\nVersion: {version}\n"
        layout = {
            f"{engine}-{version}.dist-info/METADATA": header,
            f"{engine}/__init__.py": "print('banner'); raise OSError('no libcudart')",
            **{f"{engine}/{name}": text for name, text in dict(files).items()},
        }
        for name, text in layout.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, engine, raising=False)
        installed.kernel_revision.cache_clear()

    yield install
    installed.kernel_revision.cache_clear()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_missing_engine_is_named(engine, monkeypatch):
    def absent(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "version", absent)
    with pytest.raises(InputError, match=f"{ENGINES[engine].title} is not installed"):
        ENGINES[engine].check_installed()


@pytest.mark.parametrize(("engine", "version"), [("vllm", "0.9.2"), ("sglang", "0.5.10.post1")])
def test_an_old_engine_is_refused_before_it_is_imported(install, engine, version):
    install(engine, version)
    with (
        pytest.raises(InputError, match=f"{version} is not supported"),
        ENGINES[engine].package.importing(),
    ):
        import_module(engine)


@pytest.mark.parametrize("version", ["0.35.0", "0.35.1rc1+cu130", "0.100.0", "0.1.dev9+g1a2b"])
def test_current_later_and_untagged_versions_are_tried(install, version):
    install("vllm", version)
    assert ENGINES["vllm"].package.require() == version


def test_a_broken_engine_gives_one_error_and_nothing_on_stdout(install, capsys):
    install("vllm", "9.0.0")
    cause = r"vLLM 9\.0\.0 cannot be loaded \(OSError: no libcudart\)"
    with pytest.raises(InputError, match=cause), ENGINES["vllm"].package.importing():
        import_module("vllm")
    assert capsys.readouterr().out == ""
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [("a + 1", "(a+1)  # why", True), ("return 0", "return 2", True), ("a + 1", "a + 2", False)],
)
def test_the_revision_follows_the_kernel_alone(install, old, new, same):
    revisions = []
    for source in (KERNEL, KERNEL.replace(old, new)):
        install("vllm", "0.35.0", {"model_executor/layers/fused_moe/fused_moe.py": source})
        revisions.append(ENGINES["vllm"].revision())
    assert (revisions[0] == revisions[1]) is same


def test_rows_for_groups_follow_their_own_kernel(install):
    grouped, shape = "def fused_moe_kernel_gptq_awq(a):\n    return {}\n", Shape(8, 2, 256, 256)
    revisions = []
    for value in (1, 2):
        source = KERNEL + grouped.format(value)
        install("vllm", "0.35.0", {"model_executor/layers/fused_moe/fused_moe.py": source})
        formats = (replace(shape, dtype=dtype) for dtype in ("fp8_channel", "int4_g32"))
        revisions.append([ENGINES["vllm"].revision(one) for one in formats])
    assert [old == new for old, new in zip(*revisions, strict=True)] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
def test_importing_a_target_is_silent_and_leaves_the_process_fit_to_fork(engine):
    if installed.installed_version(engine) is None:
        pytest.skip(f"{ENGINES[engine].title} is not installed")
    code = (
        f"import os, {ENGINES[engine].binding}\n"
        "from moetune.tuner.workers.cuda import Card\n"
        "print(Card.started(), flush=True); os._exit(0)"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout == b"False\n", done.stderr.decode()
