"""The parts of vLLM that the plug-in wraps, overrides or reads, as vLLM 0.35 has them."""

from moetune.integrations.engine_hooks import Hooks

_MOE = "vllm.model_executor.layers.fused_moe"
_EXPERTS = f"{_MOE}.modular_kernel:FusedMoEExpertsModular"
_LOADER = "vllm.model_executor.model_loader"

_APPLY = (
    "self",
    "output",
    "hidden_states",
    "w1",
    "w2",
    "topk_weights",
    "topk_ids",
    "activation",
    "global_num_experts",
    "expert_map",
    "a1q_scale",
    "a2_scale",
    "workspace13",
    "workspace2",
    "expert_tokens_meta",
    "apply_router_weight_on_input",
)

WORKER_HOOKS: Hooks = {"vllm.v1.worker.worker_base:WorkerBase": None}

_REPORT_HOOKS: Hooks = {
    f"{_LOADER}.utils:finalize_model_weights": ("model", "target_device"),
    f"{_MOE}.routed_experts:RoutedExperts": None,
    "vllm.distributed.parallel_state:get_tensor_model_parallel_rank": (),
}

KERNEL_HOOKS: Hooks = {
    **_REPORT_HOOKS,
    f"{_MOE}.routed_experts:RoutedExperts._get_quant_method": (
        "self",
        "prefix",
        "quant_config",
        "moe_config",
    ),
    f"{_EXPERTS}.__init__": (
        "self",
        "moe_config",
        "quant_config",
        "max_num_tokens",
        "num_dispatchers",
    ),
    f"{_EXPERTS}.apply": _APPLY,
    f"{_EXPERTS}.workspace_shapes": (
        "self",
        "M",
        "N",
        "K",
        "topk",
        "global_num_experts",
        "local_num_experts",
        "expert_tokens_meta",
        "activation",
    ),
    f"{_EXPERTS}.expects_unquantized_inputs": None,
    f"{_EXPERTS}.post_gemm2_hook": None,
    # A new field here would be a new way to vary the activation.
    f"{_MOE}.activation:ApplyMoEActivationConfig": (
        "clamp_limit",
        "alpha",
        "beta",
        "activation_situ_beta",
        "activation_situ_linear_beta",
    ),
    f"{_MOE}.activation:ApplyMoEActivationConfig.from_configs": ("moe_config", "quant_config"),
    f"{_MOE}.config:FUSED_MOE_UNQUANTIZED_CONFIG": None,
    f"{_MOE}.config:FusedMoEQuantDesc": (
        "dtype",
        "shape",
        "scale",
        "alpha_or_gscale",
        "zp",
        "bias",
    ),
    f"{_MOE}.oracle.base:make_moe_kernel": (
        "moe_quant_config",
        "moe_config",
        "experts_cls",
        "routing_tables",
        "prepare_finalize_kwargs",
        "experts_kwargs",
        "experts_log",
    ),
    f"{_MOE}.oracle.int_wna16:WNA16MoEBackend.TRITON": None,
    f"{_MOE}.oracle.mxfp4:Mxfp4MoeBackend.EMULATION": None,
    f"{_MOE}.oracle.nvfp4:NvFp4MoeBackend.EMULATION": None,
    f"{_MOE}.routed_experts:RoutedExperts._expert_routing_tables": ("self",),
    "vllm.config.quantization:user_activation_override": ("kind", "config"),
    "vllm.model_executor.utils:move_parameter": ("layer", "src_name", "dst_name"),
    "vllm.model_executor.utils:replace_parameter": ("layer", "param_name", "new_tensor"),
    f"{_MOE}.oracle.fp8:Fp8MoeBackend.TRITON": None,
    f"{_MOE}.oracle.unquantized:UnquantizedMoeBackend.TRITON": None,
    f"{_MOE}.prepare_finalize.no_dp_ep:MoEPrepareAndFinalizeNoDPEPModular": None,
    f"{_MOE}.router.base_router:get_moe_padding_mask": ("num_tokens",),
    # A new parameter here would be a new way to route.
    f"{_MOE}.router.fused_topk_router:FusedTopKRouter.__init__": (
        "self",
        "top_k",
        "global_num_experts",
        "scoring_func",
        "renormalize",
        "eplb_state",
    ),
    f"{_MOE}.router.fused_topk_router:FusedTopKRouter._compute_routing": (
        "self",
        "hidden_states",
        "router_logits",
        "indices_type",
        "input_ids",
    ),
    f"{_MOE}.runner.moe_runner:MoERunner._apply_quant_method": (
        "self",
        "hidden_states",
        "router_logits",
        "shared_experts_input",
        "input_ids",
        "shared_experts_overlapping",
        "hidden_states_scale",
    ),
    f"{_MOE}.topk_weight_and_reduce:TopKWeightAndReduceNoOP": None,
    f"{_LOADER}.weight_cache.protocol:WeightCacheKey.from_model_config": None,
    f"{_LOADER}.weight_cache.protocol:WeightCacheKey.moe_backend": None,
}

TABLE_HOOKS: Hooks = {
    **_REPORT_HOOKS,
    f"{_MOE}:get_config": (),
    f"{_MOE}.experts.triton_moe:TritonExperts.apply": _APPLY,
    f"{_MOE}.experts.triton_moe:TritonWNA16Experts.apply": _APPLY,
    f"{_MOE}.experts.triton_moe:try_get_optimal_moe_config": (
        "w1_shape",
        "w2_shape",
        "top_k",
        "dtype",
        "M",
        "block_shape",
    ),
}
