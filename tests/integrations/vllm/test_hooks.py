"""The plug-in against vLLM's sources, which are read and not imported; and its entry point."""

import ast
import inspect
import os
import subprocess
import sys
from functools import cache

import pytest

from moetune.errors import InputError
from moetune.integrations.engine_hooks import ChangedHookError
from moetune.integrations.vllm import hooks, methods, register
from tests.integrations.vllm.probes import INSTALLED, ROOT, SOURCES, declared_entry_point

PLUGIN = ROOT / "moetune" / "integrations" / "vllm"
MOE = "vllm.model_executor.layers.fused_moe"
QUANTIZATION = "vllm.model_executor.layers.quantization"
COMPRESSED = f"{QUANTIZATION}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
METHOD_MODULES = {
    "UnquantizedFusedMoEMethod": f"{MOE}.unquantized_fused_moe_method",
    "Fp8MoEMethod": f"{QUANTIZATION}.fp8",
    "CompressedTensorsW8A8Fp8MoEMethod": f"{COMPRESSED}_w8a8_fp8",
    "CompressedTensorsWNA16MoEMethod": f"{COMPRESSED}_wna16",
    "AutoGPTQMoEMethod": f"{QUANTIZATION}.auto_gptq",
    "AutoAWQMoEMethod": f"{QUANTIZATION}.auto_awq",
    "GptOssMxfp4MoEMethod": f"{QUANTIZATION}.mxfp4",
    "Mxfp4MoEMethod": f"{QUANTIZATION}.mxfp4",
    "CompressedTensorsW4A4Mxfp4MoEMethod": f"{COMPRESSED}_w4a4_mxfp4",
    "CompressedTensorsW4A4Nvfp4MoEMethod": f"{COMPRESSED}_w4a4_nvfp4",
    "ModelOptNvFp4FusedMoE": f"{QUANTIZATION}.modelopt",
}
HOOKS = {**hooks.WORKER_HOOKS, **hooks.KERNEL_HOOKS, **hooks.TABLE_HOOKS}

needs_sources = pytest.mark.skipif(
    "ENGINE_SOURCES" not in os.environ,
    reason="set ENGINE_SOURCES to a folder holding the vllm 0.35.0 package",
)


@cache
def parsed(module):
    path = SOURCES.joinpath(*module.split("."))
    return ast.parse(
        (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
    )


def defines(node, name):
    targets = getattr(node, "targets", [getattr(node, "target", None)])
    return getattr(node, "name", None) == name or name in [getattr(t, "id", "") for t in targets]


def member(module, scope, name):
    """A name's definition, through imports and through base classes of the same module."""
    for node in scope.body:
        if defines(node, name):
            return module, node
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return member(node.module, parsed(node.module), name)
    for base in getattr(scope, "bases", []):
        return member(*member(module, parsed(module), base.id), name)
    raise AssertionError(f"{module} has no {name}")


def definition(hook):
    module, _, path = hook.partition(":")
    node = parsed(module)
    for name in path.split("."):
        module, node = member(module, node, name)
    return node


def parameters(node):
    if isinstance(node, ast.ClassDef):  # a dataclass
        return tuple(line.target.id for line in node.body if isinstance(line, ast.AnnAssign))
    names = [argument.arg for argument in [*node.args.args, *node.args.kwonlyargs]]
    return tuple(name for name in names if name != "cls")


def our_experts_class():
    body = ast.parse((PLUGIN / "experts.py").read_text()).body
    return next(node for node in body if isinstance(node, ast.ClassDef))


@needs_sources
@pytest.mark.parametrize("hook", HOOKS)
def test_vllm_has_each_hook_as_the_plugin_expects_it(hook):
    node = definition(hook)
    assert HOOKS[hook] is None or parameters(node) == HOOKS[hook]


@needs_sources
def test_our_experts_class_has_each_abstract_method_with_vllms_parameters():
    ours = our_experts_class().body
    abstract = [
        node
        for kind in ("FusedMoEExperts", "FusedMoEExpertsModular")
        for node in definition(f"{MOE}.modular_kernel:{kind}").body
        if "abstractmethod" in map(ast.unparse, getattr(node, "decorator_list", []))
    ]
    assert len(abstract) >= 9
    for theirs in abstract:
        [mine] = [node for node in ours if defines(node, theirs.name)]
        assert isinstance(mine, ast.Assign) or parameters(mine) == parameters(theirs)


@needs_sources
def test_each_field_that_the_plugin_reads_is_in_vllms_configs():
    kinds = {
        "moe": "FusedMoEConfig",
        "moe_config": "FusedMoEConfig",
        "ranks": "FusedMoEParallelConfig",
        "quantization": "FusedMoEQuantConfig",
    }
    read = {
        f"{kinds[node.value.id]}.{node.attr}"
        for path in PLUGIN.glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in kinds
    }
    read.remove("FusedMoEQuantConfig.weights")  # our subclass adds it
    assert len(read) >= 20
    assert all(definition(f"{MOE}.config:{field}") for field in read)


@needs_sources
@pytest.mark.parametrize("name", methods.METHODS)
def test_each_method_that_we_take_has_the_fields_that_we_read_and_change(name):
    known, module = methods.METHODS[name], METHOD_MODULES[name]
    stored = {
        node.attr
        for node in ast.walk(definition(f"{module}:{name}.__init__"))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    read = {
        node.attr
        for node in ast.walk(ast.parse(inspect.getsource(known.format_of)))
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "method"
    }
    assert {"experts_cls", known.backend_field, *read} <= stored | {"moe"}
    for replaced in ("process_weights_after_loading", "get_fused_moe_quant_config"):
        assert parameters(definition(f"{module}:{name}.{replaced}")) == ("self", "layer")
    created = ast.unparse(definition(f"{module}:{name}.create_weights"))
    assert ("'w2_bias'" in created) == known.keeps_biases


def test_unset_the_entry_point_loads_nothing():
    program = (
        f"import pkgutil, sys; pkgutil.resolve_name({declared_entry_point()!r})(); "
        "print(*sorted(sys.modules))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT).split()
    assert "moetune.integrations.vllm" in loaded
    assert not {"torch", "triton", "vllm", "moetune.spec"} & set(loaded)


def test_a_bad_value_names_the_good_ones(monkeypatch):
    monkeypatch.setenv("MOETUNE_PLUGIN", "kernel")
    with pytest.raises(InputError, match=r"MOETUNE_PLUGIN.*kernels, tables"):
        register()


@pytest.mark.skipif(INSTALLED, reason="needs a vLLM that lacks the hooks")
@pytest.mark.parametrize("mode", ["kernels", "tables"])
def test_an_engine_without_the_hooks_gets_one_clear_error(monkeypatch, mode):
    monkeypatch.setenv("MOETUNE_PLUGIN", mode)
    with pytest.raises(ChangedHookError, match=r"cannot attach to vLLM.*unset MOETUNE_PLUGIN"):
        register()
