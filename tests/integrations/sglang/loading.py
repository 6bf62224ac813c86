"""Has SGLang's own loader find the plug-in, through the entry point in pyproject.toml."""

import tomllib
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

from moetune.runtime import active
from tests.integrations.sglang.sources import TRITON_MOE

GROUP = "sglang.srt.plugins"


def _install_entry_point(folder):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    lines = [f"{name} = {value}" for name, value in project["entry-points"][GROUP].items()]
    info = folder / "moetune-0.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: moetune\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join([f"[{GROUP}]", *lines]))


@contextmanager
def plugins_loaded(mode, folder):
    """Gives SGLang's `fused_moe` module, as a process started with this MOETUNE_PLUGIN has it."""
    plugins, fused_moe = import_module(GROUP), import_module(f"{TRITON_MOE}.fused_moe")
    runner = import_module("sglang.srt.model_executor.model_runner").ModelRunner
    mxfp4 = import_module("sglang.srt.layers.quantization.mxfp4").Mxfp4MoEMethod
    _install_entry_point(folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("MOETUNE_PLUGIN", mode)
        patch.setattr(plugins, "_plugins_loaded", False)
        # Set to what they are, so that they are restored.
        patch.setattr(fused_moe, "fused_experts_impl", fused_moe.fused_experts_impl)
        patch.setattr(runner, "forward", runner.forward)
        for name in ("process_weights_after_loading", "apply"):
            patch.setattr(mxfp4, name, getattr(mxfp4, name))
        active.replace(None)
        plugins.load_plugins()
        try:
            yield fused_moe
        finally:
            plugins.HookRegistry.reset()
            active.replace(None)
