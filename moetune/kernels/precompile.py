"""Compiles kernels before they are launched, on all cores."""

import os
import pickle
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moetune.kernels.call import LayerCall
from moetune.kernels.launcher import Launch, listing_launches
from moetune.kernels.layer import plan_call
from moetune.kernels.layer_steps import run_plan
from moetune.kernels.packing import pack
from moetune.kernels.projection import Extras
from moetune.kernels.topk import Router
from moetune.kernels.triton_api import INTERPRETED, missing_binary
from moetune.spec import Config, Device

_ALIGNMENT_BYTES = 16  # the most that Triton compiles for


def _stand_in(tensor: Tensor | None) -> Tensor | None:
    """A tensor with no memory that gets the same binaries: same type, strides and alignment."""
    if tensor is None:
        return None
    offset = tensor.data_ptr() % _ALIGNMENT_BYTES // tensor.element_size()
    reach = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    storage = torch.empty(offset + reach + 1, dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


def without_memory(call: LayerCall) -> LayerCall:
    """A call's likeness, which can be kept without keeping its weights alive."""
    tensors = {name: value for name, value in call._asdict().items() if isinstance(value, Tensor)}
    routes = call.routes._replace(
        ids=call.routes.ids.to("meta"), expert_map=_stand_in(call.routes.expert_map)
    )
    stand_ins = {name: _stand_in(tensor) for name, tensor in tensors.items()}
    return call._replace(**stand_ins)._replace(  # type: ignore[arg-type]
        routes=routes,
        out=None,
        up_extras=_extras_like(call.up_extras),
        down_extras=_extras_like(call.down_extras),
        router=call.router and _router_like(call.router),
    )


def _router_like(router: Router) -> Router:
    gating, bias, padding = map(_stand_in, (router.gating, router.bias, router.padding))
    assert gating is not None
    return router._replace(gating=gating, bias=bias, padding=padding)


def _extras_like(extras: Extras) -> Extras:
    zero, factor, bias = map(_stand_in, extras.tensors)
    return Extras(zero, factor, bias, extras.interleaved)


def _with_rows(like: Tensor, rows: int) -> Tensor:
    return like.new_empty_strided((rows, like.shape[1]), like.stride())


def layer_launches(like: LayerCall, tokens: int, config: Config) -> list[Launch]:
    """What a call `without_memory` would launch if it had this many tokens."""
    routes = tokens, like.routes.ids.shape[1]
    router = like.router and like.router._replace(gating=_with_rows(like.router.gating, tokens))
    call = like._replace(
        hidden=_with_rows(like.hidden, tokens),
        router=router,
        topk_weights=like.topk_weights.new_empty(routes),
        routes=like.routes._replace(ids=like.routes.ids.new_empty(routes)),
    )
    with listing_launches() as launches:
        run_plan(plan_call(call, config), call, None)
    return launches


def compile_launches(launches: Sequence[Launch], device: Device, processes: int) -> list[Any]:
    """Have the binaries of these launches ready in this process, for the current GPU.

    Gives those that are new. Other processes build them into Triton's cache, so the compiler never
    holds this one's interpreter lock. One that they fail on is built here, which raises its error.
    """
    if INTERPRETED:
        return []
    missing: dict[Any, Any] = {}
    distinct = []
    for launch in launches:
        found = missing_binary(launch.kernel, *launch.arguments, **launch.named)
        if found.keys() - missing.keys():
            missing |= found
            distinct.append(launch)
    if not missing:
        return []
    # The Hopper kernel takes the longest, so it starts first.
    ordered = sorted(missing.values(), key=lambda one: not one.function.is_gluon())
    subprocess.run(
        [sys.executable, "-P", "-m", "moetune.kernels.compile_farm"],
        input=pickle.dumps((list(filter(None, map(pack, ordered))), device.smem_bytes, processes)),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        capture_output=True,
    )
    return [one.kernel.run(*one.arguments, grid=(1,), warmup=True, **one.named) for one in distinct]
