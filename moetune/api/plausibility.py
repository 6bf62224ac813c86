"""Whether a pushed result can be true. One that cannot would never be beaten."""

import math
import time
from collections.abc import Mapping

from moetune.errors import InputError, UnknownDeviceError
from moetune.ops import find_shape, get_op, shape_of
from moetune.spec import Device, Entry, Key, Origin, Run, Status, Trial, device_id
from moetune.spec.devices import find_device
from moetune.spec.floor import FLOOR_MARGIN
from moetune.table.vocabulary import is_engine_key, is_known
from moetune.targets import get_target

MIN_LATENCY_US = 1.0  # less than one launch
MAX_LATENCY_US = 60e6
MAX_CLOCK_SKEW_S = 86_400


def check_entry(entry: Entry, devices: Mapping[str, Device]) -> None:
    """`devices` holds, by device id, the limits that were recorded or pushed."""
    key = entry.key
    if entry.created_at > time.time() + MAX_CLOCK_SKEW_S:
        raise InputError("created_at is in the future")
    if not is_known(key, entry.origin):  # it is kept for the releases that can judge it
        if entry.latency_us is not None:
            _check_range(entry.latency_us)
        return
    if entry.origin is Origin.IMPORTED and is_engine_key(key) and entry.latency_us is None:
        return  # it claims no time, and lookups check its config against each caller's layer
    target, shape = get_target(key.target), shape_of(key)
    target.check_shape(shape)
    device = find_device(key.device) or devices.get(device_id(key.device))
    if device is None:
        raise UnknownDeviceError(f"unknown device {key.device!r}: send its limits in `devices`")
    target.check_config(entry.config, device, shape)
    if entry.latency_us is not None or entry.origin is not Origin.IMPORTED:
        _check_latency(entry.latency_us, key, device)


def check_trial(trial: Trial, run: Run) -> None:
    """A failed trial may hold any config, but later searches learn from the times of the rest."""
    if trial.run_id != run.id:
        raise InputError(f"it belongs to run {trial.run_id}, not to {run.id}")
    if trial.status is Status.OK:
        device = find_device(run.device.name) or run.device
        _check_latency(trial.latency_us, run.key(trial.tokens), device)


def _check_latency(latency_us: float | None, key: Key, device: Device) -> None:
    if latency_us is None:
        raise InputError("latency_us is missing")
    least_us = max(MIN_LATENCY_US, _least_us(key, device))
    if latency_us < least_us:
        raise InputError(
            f"{latency_us:g} us is below the physical floor of this layer on {device.name} "
            f"({least_us:.1f} us at T={key.tokens})"
        )
    _check_range(latency_us)


def _check_range(latency_us: float) -> None:
    if latency_us < MIN_LATENCY_US:
        raise InputError(f"{latency_us:g} us is less than one launch takes")
    if latency_us > MAX_LATENCY_US:
        raise InputError(f"{latency_us:g} us is more than a minute: not a layer's time")


def _least_us(key: Key, device: Device) -> float:
    """The floor for the fewest experts that the routing could have used."""
    shape = find_shape(key)
    if shape is None:
        return 0.0
    op = get_op(shape.op)
    active = float(shape.top_k // shape.ep_size)
    if key.routing == "uniform":  # five standard deviations below the expected count
        mean = op.active_experts(shape, key.tokens)
        active = max(active, mean - 5 * math.sqrt(mean * (1 - mean / shape.experts)))
    # Under skew, one of several ranks may get next to none of the routes.
    tokens = key.tokens if shape.ep_size == 1 or key.routing == "uniform" else 1
    return FLOOR_MARGIN * (op.floor_us(shape, tokens, device, active) or 0.0)
