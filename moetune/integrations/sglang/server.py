"""What the plug-in asks of the SGLang server in which it runs."""

import torch
from sglang.srt import batch_invariant_ops, runtime_context
from sglang.srt.distributed.device_communicators import pynccl_allocator
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe.moe_runner import triton_utils
from torch import Tensor

from moetune.integrations.sglang.call import ExpertsCall
from moetune.spec import MAX_TOKENS

_MOST_REQUESTS = 4096  # where SGLang chooses `max_running_requests` itself


def is_batch_invariant() -> bool:
    """Whether a token's result must not depend on its batch."""
    return bool(
        runtime_context.get_exec().deterministic.enable_deterministic_inference
        or batch_invariant_ops.is_batch_invariant_mode_enabled()
    )


def why_kernel_is_fixed() -> str | None:
    """Why SGLang relies on the very bits that its own kernel and config give, if it does."""
    if runtime_context.get_exec().deterministic.rl_on_policy_target is not None:
        return "--rl-on-policy-target asks for the bits of a trainer's kernel"
    if triton_utils.get_config() or triton_utils.get_config_lookup():
        return "the caller has fixed the kernel's config"
    return None


def ep_size(call: ExpertsCall) -> int:
    return runtime_context.get_parallel().moe_ep_size if call.filter_expert else 1


def token_limit() -> int:
    """The most tokens that one pass can bring to a layer."""
    schedule = runtime_context.get_schedule()
    # Without chunks, one request may fill the context even if that exceeds `max_prefill_tokens`.
    prefill = runtime_context.max_prefill_buffer_tokens() or max(
        schedule.max_prefill_tokens, runtime_context.process_model_config().context_len
    )
    per_request = runtime_context.max_speculative_num_draft_tokens() or 1
    decode = (schedule.max_running_requests or _MOST_REQUESTS) * per_request
    # With data-parallel attention, the experts get the tokens of all replicas.
    return int(min(max(prefill, decode) * dp_attention.deployment_attn_dp_size(), MAX_TOKENS))


def output_for(call: ExpertsCall) -> Tensor:
    """Where SGLang's own kernel would put the result."""
    if call.inplace:
        return call.hidden_states
    group = runtime_context.get_parallel().tp_group
    symmetric = dp_attention.is_allocation_symmetric()
    with pynccl_allocator.use_symmetric_memory(group, disabled=not symmetric):
        return torch.empty_like(call.hidden_states)
