"""SGLang without a GPU: its real loader, hook registry and Triton layer, amid stand-ins.

The rest of SGLang imports CUDA libraries. test_hooks.py holds the stand-ins' names to the sources.
"""

import importlib.abc
import importlib.util
import os
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace as Namespace
from unittest.mock import MagicMock

import pytest
import torch

SOURCES = Path(os.environ.get("ENGINE_SOURCES", ""))
needs_sources = pytest.mark.skipif(
    "ENGINE_SOURCES" not in os.environ,
    reason="set ENGINE_SOURCES to a folder holding the sglang 1.0.1 package",
)
TRITON_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils"
_REAL = {
    "sglang.srt.environ",
    "sglang.srt.plugins",
    "sglang.srt.plugins.hook_registry",
    "sglang.srt.layers.moe.moe_runner.base",
    "sglang.srt.layers.quantization.mxfp4",
    "sglang.kernels.ops.moe.fused_moe_triton_kernels",
    TRITON_MOE,
    f"{TRITON_MOE}.fused_moe",
    f"{TRITON_MOE}.fused_moe_triton_config",
}
_PLATFORM_QUESTIONS = (
    "cpu_has_amx_support", "is_cpu", "is_cuda", "is_hip", "is_musa", "is_xpu", "is_sm90_supported",
    "is_flashinfer_available",
)  # fmt: skip


def source_file(module):
    path = SOURCES.joinpath(*module.split("."))
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


ON_POLICY = Namespace(enable_deterministic_inference=True, rl_on_policy_target="fsdp")


class Server:
    """The settings that the stand-ins answer from."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.deterministic = Namespace(
            enable_deterministic_inference=False, rl_on_policy_target=None
        )
        self.moe = Namespace(enable_fused_moe_sum_all_reduce=False)
        self.moe_ep_size, self.tp_group, self.attention_replicas = 1, "the TP group", 1
        self.chunk, self.max_prefill_tokens, self.context_len = 16, 20, 24
        self.max_running_requests, self.draft_tokens = 4, None
        self.batch_invariant = self.aiter = False
        self.enable_lora, self.lora_paths = False, None
        self.symmetric_allocations = []


class ModelRunner:
    def __init__(self, model, is_draft_worker=False):
        self.model, self.is_draft_worker = model, is_draft_worker

    def forward(self, forward_batch):
        return self.model(forward_batch)


def _sort_routes(topk_ids, block_size, experts):
    """What SGLang's CUDA sort gives: each expert's routes, padded to whole blocks."""
    ids, routes, owners = topk_ids.flatten().tolist(), [], []
    for expert in sorted(set(ids)):
        own = [route for route, chosen in enumerate(ids) if chosen == expert]
        own += [len(ids)] * (-len(own) % block_size)
        routes += own
        owners += [expert] * (len(own) // block_size)
    return tuple(map(topk_ids.new_tensor, (routes, owners, [len(routes)])))


def _register_custom_op(mutates_args=(), out_shape=None):
    def register(function):
        op = torch.library.custom_op(
            f"sglang_stand_in::{function.__name__}", function, mutates_args=mutates_args
        )
        op.register_fake(lambda hidden, *_: torch.empty_like(hidden) if out_shape else None)
        return op

    return register


def _stand_ins(server):
    def use_symmetric_memory(group_coordinator, disabled=False):
        server.symmetric_allocations.append((group_coordinator, disabled))
        return nullcontext()

    return {
        "sglang.kernels.jit.utils": {"is_arch_support_pdl": lambda: False},
        "sglang.srt.batch_invariant_ops": {
            "is_batch_invariant_mode_enabled": lambda: server.batch_invariant
        },
        "sglang.srt.distributed.device_communicators.pynccl_allocator": {
            "use_symmetric_memory": use_symmetric_memory
        },
        "sglang.srt.layers.dp_attention": {
            "is_allocation_symmetric": lambda: True,
            "deployment_attn_dp_size": lambda: server.attention_replicas,
        },
        "sglang.srt.layers.moe.moe_runner.triton": {"TritonMoeQuantInfo": Namespace},
        "sglang.srt.layers.quantization.base_config": dict.fromkeys(
            ["FusedMoEMethodBase", "QuantizationConfig"], object
        ),
        "sglang.srt.layers.moe.utils": {"get_moe_padding_size": lambda aiter: 0},
        f"{TRITON_MOE}.moe_align_block_size": {"moe_align_block_size": _sort_routes},
        "sglang.srt.model_executor.model_runner": {"ModelRunner": ModelRunner},
        "sglang.srt.runtime_context": {
            "get_exec": lambda: server,
            "get_lora": lambda: server,
            "get_parallel": lambda: server,
            "get_schedule": lambda: server,
            "process_model_config": lambda: server,
            "max_prefill_buffer_tokens": lambda: server.chunk,
            "max_speculative_num_draft_tokens": lambda: server.draft_tokens,
        },
        "sglang.srt.utils": dict.fromkeys(_PLATFORM_QUESTIONS, lambda: False)
        | {"get_device_name": lambda: "Test GPU"},
        "sglang.srt.utils.aiter": {"use_aiter": lambda: server.aiter},
        "sglang.srt.utils.custom_op": {"register_custom_op": _register_custom_op},
    }


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, server):
        self._stand_ins = _stand_ins(server)

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "sglang" or not source_file(name).parent.exists():
            return None
        if name in _REAL:
            return importlib.util.spec_from_file_location(name, source_file(name))
        return importlib.util.spec_from_loader(name, self, is_package=True)

    def exec_module(self, module):
        def unused(name):
            if name.startswith("__") or source_file(f"{module.__name__}.{name}").exists():
                raise AttributeError(name)
            return MagicMock(name=name)

        vars(module).update(self._stand_ins.get(module.__name__, {}), __getattr__=unused)


@contextmanager
def importable():
    """Within this, `sglang` imports from the sources. Gives the server's settings."""
    server, hidden = Server(), _take_modules()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "meta_path", [_Importer(server), *sys.meta_path])
        patch.setitem(sys.modules, "vllm", None)  # SGLang would borrow its kernels
        try:
            yield server
        finally:
            _take_modules()
            sys.modules.update(hidden)


def _take_modules():
    """Remove SGLang's modules, and those of ours that hold on to them."""
    names = [n for n in sys.modules if n.startswith(("sglang", "moetune.integrations.sglang"))]
    return {name: sys.modules.pop(name) for name in names}
