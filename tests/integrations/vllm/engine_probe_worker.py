"""What `engine_probe.py` adds to vLLM's worker."""

import torch
from triton.runtime.jit import JITFunction
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.model_loader import register_model_loader

import moetune
from moetune.bench.seeded_worker import SeededLoader, SeededWorker
from moetune.kernels import layer as our_kernels

_compiled, _configs = [], {}


def _last_experts(model):
    return [layer for layer in model.modules() if isinstance(layer, RoutedExperts)][-1]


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


@register_model_loader("dummy")
class LoudLastExperts(SeededLoader):
    """They decide the logits. Scaling earlier ones would let roundings change routes."""

    def load_weights(self, model, model_config):
        super().load_weights(model, model_config)
        found = {name: one.data for name, one in _last_experts(model).named_parameters()}
        names = ("w2_weight_scale_inv", "w2_weight_scale", "w2_weight")
        size = next(found[name] for name in names if name in found)
        if size.dtype == torch.uint8:  # exponents, of weights that were seeded four times smaller
            size.add_(6)
        else:
            size.mul_(16)
        if "w2_bias" in found:  # large enough to show, and for the clamp to matter
            found["w13_bias"].mul_(200)
            found["w2_bias"].mul_(2000)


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
        layer = _last_experts(self.get_model())
        found = moetune.explain(layer.w2_weight, layer.top_k, tokens)
        return [found.match, found.source]

    def silence_last_experts(self):
        """Whatever kernel runs them. Steps that replay a graph do not notice."""
        layer = _last_experts(self.get_model())
        for name in ("forward_modular", "forward_monolithic", "forward_monolithic_routed"):
            run = getattr(layer, name)
            setattr(layer, name, lambda *args, run=run, **kwargs: run(*args, **kwargs).zero_())

    @torch.inference_mode()
    def run_every_batch_size(self):
        layer = _last_experts(self.get_model())
        most, device = layer.moe_config.max_num_tokens, layer.w2_weight.device
        hidden = torch.randn(most, layer.hidden_size, device=device).to(layer.params_dtype)
        weights, ids = torch.rand(most, layer.global_num_experts, device=device).topk(layer.top_k)
        ids = ids.int()
        with set_forward_context(None, self.vllm_config):
            for tokens in range(1, most + 1):
                layer.forward_modular(hidden[:tokens], weights[:tokens], ids[:tokens])
        torch.cuda.synchronize()
        return most
