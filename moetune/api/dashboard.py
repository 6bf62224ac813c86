"""The page at /, and the views that it draws. These routes may change with the page."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse

from moetune.api.live import LiveTable, Snapshot
from moetune.api.work import Filter
from moetune.db.misses import MissQueue
from moetune.db.store import Store
from moetune.formats.records import trial_to_record
from moetune.ops import find_shape
from moetune.spec import Entry, Key, Origin, device_id
from moetune.spec.evidence import UnknownShape
from moetune.spec.versions import release
from moetune.table import Table, why_stale
from moetune.table.verdicts import brief_config
from moetune.table.vocabulary import known_target

STATIC = Path(__file__).with_name("static")
_MAX_ROWS = 200
_POLICY = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}


def _layer_record(key: Key) -> dict[str, Any]:
    return {name: value for name, value in key._asdict().items() if name != "tokens"}


def _row(entry: Entry) -> dict[str, Any]:
    times = ("latency_us", "default_us", "floor_us", "created_at")
    return {name: getattr(entry, name) for name in times} | {
        "tokens": entry.key.tokens,
        "config": dict(brief_config(entry.key, entry.config)),
        "origin": entry.origin.value,
        "triton": entry.toolchain.triton,
    }


def _coverage(rows: Sequence[Entry], stale: Mapping[Key, str]) -> dict[str, Any]:
    ratios = [e.default_us / e.latency_us for e in rows if e.default_us and e.latency_us]
    return {
        "layer": _layer_record(rows[0].key),
        "tokens": [e.key.tokens for e in rows],
        "stale_tokens": [e.key.tokens for e in rows if e.key in stale],
        "origins": sorted({e.origin.value for e in rows}),
        "speedup": statistics.geometric_mean(ratios) if ratios else None,
    }


def _matches(key: Key, search: str) -> bool:
    """Every word must be one of the layer's sizes or qualifiers, or part of its device's name."""
    words = f"e={key.experts} top-k={key.top_k} h={key.hidden} f={key.ffn} {' '.join(key[6:])}"
    if shape := find_shape(key):  # an op may have names of its own for the sizes
        words += f" {shape.describe().lower()}"
    return all(word in words.split() or device_id(word) in key.device for word in search.split())


@lru_cache(maxsize=2)  # the page asks every few seconds, and there may be 100,000 rows
def _stale_rows(table: Table, triton: str) -> Mapping[Key, str]:
    """Why each stale row is stale, under this Triton or else the newest that any row has."""
    # The service often has no Triton of its own, and the newest in use is the one to catch up with.
    versions = {entry.toolchain.triton for entry in table.entries}
    newest = triton or max(versions, key=release, default=None)
    toolchains = {
        name: replace(target.toolchain(), triton=newest)
        for name in {layer.target for layer in table.layers}
        if (target := known_target(name))
    }
    return {
        entry.key: ", ".join(changes)
        for entry in table.entries
        if (changes := why_stale(entry, toolchains.get(entry.key.target)))
    }


def _overview(now: Snapshot, device: str, search: str, triton: str) -> dict[str, Any]:
    layers = [
        rows
        for key, rows in now.table.layers.items()
        if device_id(device) in ("", key.device) and (not search or _matches(key, search.lower()))
    ]
    layers.sort(key=lambda rows: rows[0].origin is Origin.IMPORTED)
    reasons = _stale_rows(now.table, triton.strip())
    stale = [entry.key for rows in layers for entry in rows if entry.key in reasons]
    return {
        "totals": {
            "configs": sum(map(len, layers)),
            "layers": len(layers),
            "devices": len({device_id(rows[0].key.device) for rows in layers}),
            "stale": len(stale),
            "snapshot": now.number,
        },
        "devices": now.table.device_names,
        "layers": [_coverage(rows, reasons) for rows in layers[:_MAX_ROWS]],
        "stale": [key._asdict() | {"reason": reasons[key]} for key in stale[:_MAX_ROWS]],
    }


def dashboard_routes(store: Store, live: LiveTable, queue: MissQueue) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    @router.api_route("/", methods=["GET", "HEAD"])
    def page() -> FileResponse:
        return FileResponse(STATIC / "index.html", headers=_POLICY)

    @router.get("/dashboard/overview")
    def overview(
        device: Filter = None,
        search: Annotated[str, Query(max_length=200)] = "",
        triton: Annotated[str, Query(max_length=40)] = "",
    ) -> dict[str, Any]:
        view = _overview(live.current, device or "", search, triton)
        view["totals"]["misses"] = len(queue.pending(device))
        return view

    @router.get("/dashboard/layer")
    def layer(
        device: str = "",
        experts: int = 0,
        hidden: int | None = None,
        ffn: int = 0,
        top_k: int | None = None,
        dtype: str = "",
        activation: str = "",
        target: str = "",
        op: str = "",
        routing: str = "",
        variant: str = "",
    ) -> dict[str, Any]:
        qualifiers = dtype, activation, target, op, routing, variant
        key = Key(device, experts, 0, hidden, ffn, top_k, *qualifiers)
        best = live.current.table.layers.get(key.layer, [])[:_MAX_ROWS]
        runs = []
        if best and hidden and top_k:
            shape = find_shape(key) or UnknownShape.of(key)
            runs = store.runs(shape, device, target, routing, _MAX_ROWS)[::-1]
        return {
            "layer": _layer_record(key) if best else None,
            "best": [_row(entry) for entry in best],
            "replaced": [_row(past) for entry in best for past in store.history(entry.key)],
            "runs": [{"id": r.id, "started_at": r.started_at, "origin": r.origin} for r in runs],
        }

    @router.get("/dashboard/trials")
    def trials(run: Filter = None) -> dict[str, Any]:
        found = store.trials(run) if run else []
        return {"trials": [trial_to_record(replace(trial, detail="")) for trial in found]}

    return router
