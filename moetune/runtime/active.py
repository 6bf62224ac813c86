"""This process's resolver, behind a memo that makes a warm call one dictionary lookup."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from moetune.errors import IllegalConfigError, InputError
from moetune.kernels import checks
from moetune.kernels.quantize import format_of
from moetune.runtime.resolver import DEFAULT_RULE, Resolution, Resolver
from moetune.runtime.sources import is_service, log
from moetune.runtime.warm_layer import WarmLayer
from moetune.spec import (
    CLAMPED_SWIGLUS,
    MAX_EXPERTS,
    MAX_TOKENS,
    MAX_WIDTH,
    BackwardShape,
    Config,
    Device,
    GemmShape,
    Shape,
    check_size,
    rank_share,
    settings,
)
from moetune.targets.native import backward_rules, grouped_mm_rules, limits
from moetune.targets.native.config import fields_in_use, flatten
from moetune.targets.native.defaults import default_gemm
from moetune.weights import FP16, FP32, WeightFormat

_MEMO_LIMIT = 2**16

# A config, and the call that counts it as a miss if a service wants to know.
_Memo = dict[tuple[object, ...], tuple[Config, Callable[[], None] | None]]


class LayerKey(NamedTuple):
    """All that the choice of a layer's config depends on, but for the number of tokens."""

    gpu: int
    weights: WeightFormat
    sizes: tuple[int, ...]  # E, H and F
    top_k: int
    activation: str
    ep_size: int

    @classmethod
    def of(
        cls,
        w_down: Tensor,
        w_down_scale: Tensor | None,
        top_k: int,
        activation: str,
        ep_size: int,
        weights: WeightFormat | None = None,
    ) -> "LayerKey":
        """Unless `weights` names the format, the tensors say it."""
        stored = (getattr(torch, weights.storage_dtype),) if weights else tuple(checks.FORMATS)
        checks.check_tensor("w_down", w_down, (None, None, None), stored)
        check_size("ep_size", ep_size, MAX_EXPERTS)
        weights = weights or format_of(w_down, w_down_scale)
        experts, hidden, elements = w_down.shape
        sizes = experts, hidden, elements * weights.per_element
        keyed_as = "silu" if activation in CLAMPED_SWIGLUS else activation
        return cls(w_down.get_device(), weights, sizes, top_k, keyed_as, ep_size)

    def shape(self, unordered: bool) -> Shape:
        """The problem under which its configs are stored."""
        experts, hidden, ffn = self.sizes
        check_size("the number of experts", experts, MAX_EXPERTS)
        top_k, ep_size = rank_share(experts, max(self.top_k, 1), self.ep_size)
        shape = Shape(experts, top_k, hidden, ffn, _tuned_dtype(self.weights), self.activation)
        return shape.in_variant(ep_size, unordered)


def ranks_of(w_down: Tensor, expert_map: Tensor | None, ep_size: int | None) -> int:
    """The EP size as given, or else as the expert map shows it."""
    if ep_size is not None:
        return ep_size
    if expert_map is None or w_down.ndim != 3:
        return 1
    return max(round(expert_map.numel() / max(w_down.shape[0], 1)), 1)


class Active:
    """Configs for tensors, from one source."""

    def __init__(
        self,
        location: str | None,
        routing: str | None = None,
        deterministic: bool = True,
        batch_invariant: bool = False,
    ) -> None:
        self.batch_invariant = batch_invariant
        self._unordered = not deterministic
        self._memo: _Memo = {}
        self._compiled: _Memo = {}  # the latest answer to each call, even if the table has changed
        self._warm: dict[LayerKey, WarmLayer] = {}
        self._reports = location is not None and is_service(location)
        self.resolver = Resolver(location, routing, self._forget)

    def config_for(
        self,
        w_down: Tensor,
        routes: tuple[int, ...],
        activation: str,
        w_down_scale: Tensor | None = None,
        ep_size: int = 1,
        weights: WeightFormat | None = None,
    ) -> Config:
        """`routes` is the shape of the expert ids, [T, top_k]."""
        scales = None if w_down_scale is None else w_down_scale.shape
        form = weights or w_down.dtype
        call = w_down.get_device(), form, w_down.shape, scales, routes, activation, ep_size
        config, count_miss = self._memo.get(call) or self._choose(
            call,
            w_down,
            partial(
                self._resolve_ready, w_down, w_down_scale, routes, activation, ep_size, weights
            ),
            0 not in routes,
        )
        if count_miss is not None:
            count_miss()
        return config

    def gemm_config_for(self, b: Tensor, rows: int) -> Config:
        """For `grouped_mm` on `b` [G, K, N], with this many rows in all groups together."""
        layout = "gnk" if b.stride(1) == 1 else "gkn"
        call = (b.get_device(), b.dtype, b.shape, rows, layout)
        config, count_miss = self._memo.get(call) or self._choose(
            call, b, partial(self._explain_gemm, b, rows, layout), rows > 0
        )
        if count_miss is not None:
            count_miss()
        return config

    def backward_config_for(
        self, w_down: Tensor, routes: tuple[int, ...], activation: str, ep_size: int = 1
    ) -> Config:
        """As `config_for`, for the backward pass of a call that has been checked."""
        call = (
            "backward",
            w_down.get_device(),
            w_down.dtype,
            w_down.shape,
            routes,
            activation,
            ep_size,
        )
        config, count_miss = self._memo.get(call) or self._choose(
            call,
            w_down,
            partial(self._explain_backward, w_down, routes, activation, ep_size),
            0 not in routes,
        )
        if count_miss is not None:
            count_miss()
        return config

    def _explain_backward(
        self, w_down: Tensor, routes: tuple[int, ...], activation: str, ep_size: int
    ) -> Resolution:
        layer = LayerKey.of(w_down, None, routes[1], activation, ep_size)
        device, shape = checks.tensor_device(w_down), BackwardShape.like(layer.shape(False))
        tokens = min(max(routes[0], 1), MAX_TOKENS)
        if layer.weights is FP32:
            config = backward_rules.default_config(device, shape, tokens, FP32)
            return Resolution(config, "default", DEFAULT_RULE, False, "it is never tuned", None)
        return self._resolve(w_down, device, shape, tokens)

    def explain(self, w_down: Tensor, layer: LayerKey, tokens: int) -> Resolution:
        device, shape = checks.tensor_device(w_down), layer.shape(self._unordered)
        tokens = min(max(tokens, 1), MAX_TOKENS)  # an empty batch still needs a config
        found = self._resolve(w_down, device, shape, tokens)
        return _for_fp32(found, device, shape, tokens) if layer.weights is FP32 else found

    def warm_layer(self, layer: LayerKey) -> WarmLayer:
        return self._warm.setdefault(layer, WarmLayer(layer.top_k, layer.gpu, self._forget))

    def _resolve_ready(
        self,
        w_down: Tensor,
        w_down_scale: Tensor | None,
        routes: tuple[int, ...],
        activation: str,
        ep_size: int,
        weights: WeightFormat | None,
    ) -> Resolution:
        """As `explain`, but a warmed-up layer is given only a config that is compiled."""
        if len(routes) != 2:
            raise InputError(f"topk_ids must have shape [T, top_k], not {list(routes)}")
        tokens, top_k = routes
        layer = LayerKey.of(w_down, w_down_scale, top_k, activation, ep_size, weights)
        found = self.explain(w_down, layer, tokens)
        if layer not in self._warm:
            return found
        return dataclasses.replace(
            found, config=self._warm[layer].ready_config(tokens, found.config)
        )

    def _explain_gemm(self, b: Tensor, rows: int, layout: str) -> Resolution:
        checks.check_tensor("b", b, (None, None, None), checks.FLOATS)
        device, (groups, k, n) = checks.tensor_device(b), b.shape
        check_size("the number of groups", groups, MAX_EXPERTS)
        # Sizes that no key can hold still need a config.
        width, depth = (min(max(size, 1), MAX_WIDTH) for size in (n, k))
        shape = GemmShape.of(groups, width, depth, _tuned_dtype(checks.FORMATS[b.dtype]), layout)
        rows = min(max(rows, 1), MAX_TOKENS)
        found = self._resolve(b, device, shape, rows)
        if b.dtype == torch.float32 or (width, depth) != (n, k):
            config = grouped_mm_rules.default_config(device, shape, rows, checks.FORMATS[b.dtype])
            return Resolution(config, "default", DEFAULT_RULE, False, "it is never tuned", None)
        return found

    def _resolve(self, weights: Tensor, device: Device, shape: Shape, tokens: int) -> Resolution:
        if not _capturing(weights):
            self.resolver.open(device, strict=False)
        return self.resolver.resolve(device, shape, tokens)

    def _choose(
        self,
        call: tuple[object, ...],
        weights: Tensor,
        explain: Callable[[], Resolution],
        has_rows: bool,
    ) -> tuple[Config, Callable[[], None] | None]:
        # A table that changed since the warm-up must not bring a compile into the capture.
        if call in self._compiled and _capturing(weights):
            return self._compiled[call]
        memo = self._memo  # if the table changes meanwhile, the answer goes into a discarded memo
        found = explain()
        device = checks.tensor_device(weights)
        if not self.resolver.is_open(device):
            log.warning(
                "moetune: %s is not read during graph capture; "
                "call moetune.warmup, or the op itself, before it",
                self.resolver.name,
            )
            return found.config, None
        count_miss = None
        if self._reports and found.miss is not None and has_rows:
            count_miss = partial(self.resolver.open(device).report_miss, found.miss)
        if len(self._compiled) >= _MEMO_LIMIT:
            self._compiled.clear()
            memo.clear()
        memo[call] = self._compiled[call] = chosen = (found.config, count_miss)
        return chosen

    def _forget(self) -> None:
        self._memo = {}


def _tuned_dtype(weights: WeightFormat) -> str:
    return FP16.name if weights is FP32 else weights.name


def _for_fp32(found: Resolution, device: Device, shape: Shape, tokens: int) -> Resolution:
    """fp32 is never tuned. It takes fp16's config if that still fits with twice the bytes."""
    with suppress(IllegalConfigError):
        limits.checked_layer_config(found.config, device, FP32)
        return found
    gemm = partial(default_gemm, device, shape.experts, shape.local_routes(tokens), weights=FP32)
    up, down = gemm(shape.up_width, shape.hidden), gemm(shape.hidden, shape.ffn)
    config = fields_in_use(found.config | flatten("up", up) | flatten("down", down))
    return Resolution(config, "default", DEFAULT_RULE, False, "fp16's tiles do not fit fp32", None)


def _capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


_active: Active | None = None


def current() -> Active:
    global _active
    if _active is None:
        _active = Active(settings.source())
    return _active


def is_batch_invariant() -> bool:
    """Whether `configure` asked for that."""
    return _active is not None and _active.batch_invariant


def replace(active: Active | None) -> None:
    """Make `active` answer from now on. With None, the environment is read again when needed."""
    global _active
    previous, _active = _active, active
    if previous is not None:
        previous.resolver.close()
