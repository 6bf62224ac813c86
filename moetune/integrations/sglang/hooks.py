"""Where the plug-in attaches to SGLang, and what else it needs of SGLang's internals.

The hook is on `fused_experts_impl`, which lies beneath SGLang's own opaque operators. So
torch.compile never traces it, and its arguments are all that SGLang's own kernel would be told.
MXFP4 needs two more, because it would be widened before it got there.
"""

from moetune.integrations.engine_hooks import Hooks, require_hooks
from moetune.integrations.sglang.call import ExpertsCall
from moetune.targets.sglang.package import PACKAGE

_TRITON_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils"
_EXPERTS = f"{_TRITON_MOE}.fused_moe:fused_experts_impl"
_FORWARD = "sglang.srt.model_executor.model_runner:ModelRunner.forward"
_MXFP4 = "sglang.srt.layers.quantization.mxfp4:Mxfp4MoEMethod"

MXFP4_HOOKS: Hooks = {
    f"{_MXFP4}.process_weights_after_loading": ("self", "layer"),
    f"{_MXFP4}.apply": ("self", "layer", "dispatch_output"),
    "sglang.srt.runtime_context:get_lora": (),
}

HOOKS: Hooks = {
    _FORWARD: None,
    _EXPERTS: ExpertsCall._fields,
    f"{_TRITON_MOE}:override_config": ("config", "down_config"),
    f"{_TRITON_MOE}:get_config": (),
    f"{_TRITON_MOE}:get_config_lookup": (),
    "sglang.srt.batch_invariant_ops:is_batch_invariant_mode_enabled": (),
    "sglang.srt.distributed.device_communicators.pynccl_allocator:use_symmetric_memory": (
        "group_coordinator",
        "disabled",
    ),
    "sglang.srt.layers.dp_attention:deployment_attn_dp_size": (),
    "sglang.srt.layers.dp_attention:is_allocation_symmetric": (),
    "sglang.srt.plugins.hook_registry:HookRegistry.register": None,
    "sglang.srt.runtime_context:get_exec": (),
    "sglang.srt.runtime_context:get_parallel": (),
    "sglang.srt.runtime_context:get_schedule": (),
    "sglang.srt.runtime_context:max_prefill_buffer_tokens": (),
    "sglang.srt.runtime_context:max_speculative_num_draft_tokens": None,
    "sglang.srt.runtime_context:process_model_config": None,
    "sglang.srt.utils.aiter:use_aiter": None,
}


def attach(mode: str) -> None:
    """Register the hooks of `kernels` or `tables`. SGLang applies them after all plug-ins ran."""
    require_hooks(PACKAGE, {**HOOKS, **MXFP4_HOOKS} if mode == "kernels" else HOOKS)
    # These import what has just been checked.
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    from moetune.integrations.sglang.kernels import KernelsHook
    from moetune.integrations.sglang.tables import TablesHook

    hook = KernelsHook() if mode == "kernels" else TablesHook()
    HookRegistry.register(_EXPERTS.replace(":", "."), hook, HookType.AROUND)
    HookRegistry.register(_FORWARD.replace(":", "."), hook.verdicts.after_forward, HookType.AFTER)
    if mode == "kernels":
        from moetune.integrations.sglang import mxfp4

        method = _MXFP4.replace(":", ".")
        HookRegistry.register(
            f"{method}.process_weights_after_loading", mxfp4.process_weights, HookType.AROUND
        )
        HookRegistry.register(f"{method}.apply", mxfp4.apply, HookType.AROUND)
