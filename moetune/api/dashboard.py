"""The page at /, and the views that it draws. These routes may change with the page."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse

from moetune.api.live import LiveTable, Snapshot
from moetune.api.work import Filter
from moetune.db.misses import MissQueue
from moetune.db.store import Store
from moetune.formats.records import trial_to_record
from moetune.spec import GROUPED_MM, TARGETS, Entry, Key, Origin, Toolchain, device_id
from moetune.spec.versions import release
from moetune.targets import get_target

STATIC = Path(__file__).with_name("static")
_MAX_ROWS = 200
_POLICY = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}


def _layer_record(key: Key) -> dict[str, Any]:
    return {name: value for name, value in key._asdict().items() if name != "tokens"}


def _row(entry: Entry) -> dict[str, Any]:
    times = ("latency_us", "default_us", "floor_us", "created_at")
    return {name: getattr(entry, name) for name in times} | {
        "tokens": entry.key.tokens,
        "config": dict(entry.config),
        "origin": entry.origin.value,
        "triton": entry.toolchain.triton,
    }


def _coverage(rows: Sequence[Entry], toolchain: Toolchain) -> dict[str, Any]:
    ratios = [e.default_us / e.latency_us for e in rows if e.default_us and e.latency_us]
    return {
        "layer": _layer_record(rows[0].key),
        "tokens": [e.key.tokens for e in rows],
        "stale_tokens": [e.key.tokens for e in rows if e.toolchain.differences(toolchain)],
        "origins": sorted({e.origin.value for e in rows}),
        "speedup": statistics.geometric_mean(ratios) if ratios else None,
    }


def _matches(key: Key, search: str) -> bool:
    """Every word must be one of the layer's sizes or qualifiers, or part of its device's name."""
    words = f"e={key.experts} top-k={key.top_k} h={key.hidden} f={key.ffn} {' '.join(key[6:])}"
    if key.op == GROUPED_MM:
        words = f"g={key.experts} n={key.ffn} k={key.hidden} {' '.join(key[6:])}"
    return all(word in words.split() or device_id(word) in key.device for word in search.split())


def _overview(now: Snapshot, device: str, search: str, triton: str) -> dict[str, Any]:
    layers = [
        rows
        for key, rows in now.table.layers.items()
        if device_id(device) in ("", key.device) and (not search or _matches(key, search.lower()))
    ]
    layers.sort(key=lambda rows: rows[0].origin is Origin.IMPORTED)
    # The service often has no Triton of its own, and the newest in use is the one to catch up with.
    versions = {e.toolchain.triton for rows in now.table.layers.values() for e in rows}
    newest = triton.strip() or max(versions, key=release, default=None)
    wanted = {name: replace(get_target(name).toolchain(), triton=newest) for name in TARGETS}
    stale = []
    for rows in layers:
        toolchain, seen, changes = wanted[rows[0].key.target], None, []
        for entry in rows:
            if entry.toolchain is not seen:  # rows share their toolchains, and there may be 100,000
                seen, changes = entry.toolchain, entry.toolchain.differences(toolchain)
            if changes:
                stale.append((entry.key, changes))
    return {
        "totals": {
            "configs": sum(map(len, layers)),
            "layers": len(layers),
            "devices": len({device_id(rows[0].key.device) for rows in layers}),
            "stale": len(stale),
            "snapshot": now.number,
        },
        "devices": now.table.device_names,
        "layers": [_coverage(rows, wanted[rows[0].key.target]) for rows in layers[:_MAX_ROWS]],
        "stale": [key._asdict() | {"reason": ", ".join(why)} for key, why in stale[:_MAX_ROWS]],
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
        has_runs = best and key.shape
        runs = store.runs(key.shape, device, target, routing, _MAX_ROWS)[::-1] if has_runs else []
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
