"""What a runtime tells the service of the lookups that it was not content with."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

from moetune.errors import InputError
from moetune.ops import shape_of
from moetune.spec import Device, Key
from moetune.table import Answer, Query, Table
from moetune.table.answers import look_up, under_any_routing
from moetune.table.retiming import can_retime
from moetune.targets import get_target


def by_kind(misses: Mapping[Key, int]) -> Iterable[dict[Key, int]]:
    """A report for each kind: an older service refuses a whole one for one unknown value."""
    kinds = defaultdict[tuple[str, ...], dict[Key, int]](dict)
    for key, count in misses.items():
        kinds[key.target, key.op, key.variant, key.dtype, key.activation][key] = count
    return kinds.values()


def report(misses: Mapping[Key, int], table: Table, device: Device) -> dict[str, Any]:
    """The body of POST /v1/misses, which also names the stale rows that answered these keys.

    The service passes over the misses that it has a row for, and the first release's over `stale`.
    """
    stale = []
    for key, count in misses.items():
        answer = _answer(key, table, device)
        if answer and answer.stale and answer.entry and can_retime(answer.entry):
            toolchain = get_target(key.target).toolchain()
            if toolchain.triton:
                asked = {"count": count, "toolchain": asdict(toolchain)}
                stale.append(answer.entry.key._asdict() | asked)
    records = [key._asdict() | {"count": count} for key, count in misses.items()]
    return {"misses": records, "stale": stale}


def _answer(key: Key, table: Table, device: Device) -> Answer | None:
    try:
        query = Query.of(device.name, shape_of(key), key.tokens, key.target)
        answer = look_up(table, query, None, device, under_any_routing)
    except InputError:  # the service will say what is wrong with the key
        return None
    return None if answer.shipped else answer  # the service has no such row to re-time
