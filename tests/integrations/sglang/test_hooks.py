"""The plug-in against SGLang's real signatures, and how it loads."""

import ast
import inspect
import os
import subprocess
import sys
from importlib import import_module

import pytest

from moetune.integrations.sglang import hooks
from moetune.integrations.sglang.call import ExpertsCall
from tests.integrations.sglang.layers import Layer, copy_of, error
from tests.integrations.sglang.sources import TRITON_MOE, needs_sources, source_file

HOOKS = {**hooks.HOOKS, **hooks.MXFP4_HOOKS}


def definition(module, path):
    """The function or class in the sources, through any `from ... import` of it."""
    first, *inner = path.split(".")
    for node in ast.parse(source_file(module).read_text()).body:
        if isinstance(node, ast.ImportFrom) and first in [name.name for name in node.names]:
            return definition(f"{module}.{node.module}" if node.level else node.module, path)
        if getattr(node, "name", None) == first:
            for name in inner:
                [node] = [one for one in node.body if getattr(one, "name", None) == name]
            return node
    raise AssertionError(f"{module} has no {first}")


@needs_sources
@pytest.mark.parametrize("hook", HOOKS)
def test_sglang_has_each_hook_with_the_parameters_that_we_expect(hook):
    found = definition(*hook.split(":"))
    assert isinstance(found, ast.FunctionDef)
    if HOOKS[hook] is not None:
        names = [argument.arg for argument in ast.walk(found.args) if isinstance(argument, ast.arg)]
        assert tuple(names) == HOOKS[hook]


@needs_sources
def test_an_omitted_argument_means_to_us_what_it_means_to_sglang(server):
    function = import_module(f"{TRITON_MOE}.fused_moe").fused_experts_impl
    parameters = inspect.signature(function).parameters.values()
    defaults = {one.name: one.default for one in parameters if one.default is not one.empty}
    assert defaults == ExpertsCall._field_defaults


@needs_sources
@pytest.mark.parametrize(
    ("module", "text"),
    [
        ("runtime_context", "schedule.max_prefill_tokens"),
        ("arg_groups.fields.schedule", "max_running_requests:"),
        ("configs.model_config", "self.context_len ="),
        ("layers.moe.fused_moe_triton.layer", "get_parallel().moe_ep_size"),
        ("layers.moe.fused_moe_triton.layer", "self.moe_runner_config ="),
        ("layers.moe.fused_moe_triton.layer", "self.runner_backend ="),
        ("model_executor.model_runner", "self.is_draft_worker ="),
        ("model_executor.model_runner", "self.model ="),
        ("model_executor.model_runner_components.weight_updater", '"_derived_weight_cache_error"'),
        ("model_executor.forward_batch_info", "get_exec().deterministic.rl_on_policy_target"),
        ("arg_groups.fields.lora", "enable_lora:"),
        ("arg_groups.fields.lora", "lora_paths:"),
        ("layers.moe.moe_runner.runner", "self.fused_func ="),
        ("layers.moe.moe_runner.runner", "self.runner_backend ="),
        ("layers.moe.moe_runner.triton", "b1=quant_info.b13"),
        ("layers.moe.moe_runner.triton", "w1_scale=quant_info.w13_scale"),
    ],
)
def test_sglang_has_the_attributes_that_the_stand_ins_have(module, text):
    assert text in source_file(f"sglang.srt.{module}").read_text()


def test_unset_it_imports_nothing_heavy():
    program = (
        "import sys; from moetune.integrations.sglang import register; register();"
        "print([name for name in ('torch', 'triton', 'sglang', 'numpy') if name in sys.modules])"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=os.environ)
    assert (done.stdout.strip(), done.stderr) == (b"[]", b"")


@needs_sources
@pytest.mark.parametrize(("mode", "hooked"), [("", False), ("kernels", True), ("tables", True)])
def test_sglangs_loader_attaches_it_only_when_asked(server, start_sglang, caplog, mode, hooked):
    start_sglang(mode)
    function = import_module(f"{TRITON_MOE}.fused_moe").fused_experts_impl
    assert hasattr(function, "__wrapped__") == hooked
    assert not caplog.records


@needs_sources
def test_a_misspelt_mode_is_named(server, start_sglang, caplog):
    start_sglang("kernel")
    [record] = caplog.records
    assert (record.levelname, record.exc_info) == ("ERROR", None)
    assert "moetune is not in use: MOETUNE_PLUGIN" in record.message


@needs_sources
def test_a_new_argument_is_named_and_leaves_sglang_as_it_was(
    server, monkeypatch, start_sglang, caplog
):
    fused_moe = import_module(f"{TRITON_MOE}.fused_moe")
    original = fused_moe.fused_experts_impl

    def later(*args, gemm2_gain=None, **kwargs):
        return original(*args, **kwargs)

    monkeypatch.setattr(fused_moe, "fused_experts_impl", later)
    their_gemm = start_sglang("kernels")
    [record] = caplog.records
    assert (record.levelname, record.exc_info) == ("ERROR", None)
    assert "cannot attach to SGLang" in record.message
    assert "gemm2_gain" in record.message
    layer = Layer()
    batch = layer.batch()
    assert error(layer(copy_of(batch)), layer.expected(batch)) < 0.01
    assert their_gemm.call_count == 2
