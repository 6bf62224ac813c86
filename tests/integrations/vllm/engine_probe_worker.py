"""What `engine_probe.py` adds to vLLM's worker."""

import torch
from triton.runtime.jit import JITFunction
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts import triton_moe

import moetune
from moetune.bench.seeded_worker import SeededWorker
from moetune.kernels import layer as our_kernels

_compiled, _configs = [], {}


def _last_experts(worker):
    return [layer for layer in worker.get_model().modules() if isinstance(layer, RoutedExperts)][-1]


def _watch(owner, name, note):
    original = getattr(owner, name)

    def watched(*args, **kwargs):
        note(*args)
        return original(*args, **kwargs)

    setattr(owner, name, watched)


def _note_our_config(hidden, w_up, w_down, weights, ids, config):
    _configs[str(len(ids))] = dict(config)


def _note_engines_config(ids, config, *_):
    _configs[str(len(ids))] = dict(config)


class ProbeWorker(SeededWorker):
    def start_watching(self):
        _watch(JITFunction, "_do_compile", lambda kernel, *_: _compiled.append(kernel.fn))
        _watch(our_kernels, "fused_experts", _note_our_config)
        _watch(triton_moe, "_prepare_expert_assignment", _note_engines_config)

    def watched(self):
        """The kernels that Triton has compiled or loaded, and each batch size's latest config."""
        names = [f"{function.__module__}.{function.__name__}" for function in _compiled]
        return {"compiled": names, "configs": dict(_configs)}

    def explain_batch(self, tokens):
        layer = _last_experts(self)
        found = moetune.explain(layer.w2_weight, layer.top_k, tokens)
        return [found.match, found.source]

    @torch.inference_mode()
    def scale_last_experts(self, factor):
        """Make them decide the logits. Scaling earlier ones would let roundings change routes."""
        layer = _last_experts(self)
        getattr(layer, "w2_weight_scale_inv", layer.w2_weight).mul_(factor)

    @torch.inference_mode()
    def run_every_batch_size(self):
        layer = _last_experts(self)
        most, device = layer.moe_config.max_num_tokens, layer.w2_weight.device
        hidden = torch.randn(most, layer.hidden_size, device=device).to(layer.params_dtype)
        weights, ids = torch.rand(most, layer.global_num_experts, device=device).topk(layer.top_k)
        ids = ids.int()
        with set_forward_context(None, self.vllm_config):
            for tokens in range(1, most + 1):
                layer.forward_modular(hidden[:tokens], weights[:tokens], ids[:tokens])
        torch.cuda.synchronize()
        return most
