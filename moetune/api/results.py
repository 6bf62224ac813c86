"""POST /v1/results."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from fastapi import APIRouter

from moetune.api.live import LiveTable
from moetune.api.plausibility import check_entry, check_trial
from moetune.api.telemetry import Metrics
from moetune.api.writes import Body, check_rows, describe_body
from moetune.db.store import Store, count_outcomes
from moetune.errors import InputError
from moetune.formats import json_table, records
from moetune.spec import Device, Entry, Run, Trial, device_id

MAX_ROWS = 10_000  # of entries, and of trials
MAX_DEVICES = 100

_T = TypeVar("_T")


def _rows(description: str, limit: int) -> dict[str, Any]:
    items = {"type": "object"}
    return {"type": "array", "items": items, "maxItems": limit, "description": description}


_EXAMPLE_ENTRY = {
    "device": "NVIDIA H100 80GB HBM3", "experts": 128, "tokens": 16, "hidden": 2048, "ffn": 1024,
    "top_k": 8, "target": "vllm", "origin": "replayed", "latency_us": 369.3,
    "config": {
        "BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1,
        "num_warps": 4, "num_stages": 3,
    },
}  # fmt: skip
_SCHEMA = {
    "type": "object",
    "required": ["entries"],
    "properties": {
        "format": {"const": json_table.FORMAT},
        "format_version": {"const": json_table.FORMAT_VERSION},
        "devices": _rows("Limits of devices that the service may not know", MAX_DEVICES),
        "entries": _rows("Best configs, as in an exported table", MAX_ROWS),
        "run": {"type": "object", "description": "The run that `trials` belong to"},
        "trials": _rows("That run's trials", MAX_ROWS),
    },
    "examples": [{"entries": [_EXAMPLE_ENTRY]}],
}


class _Push(NamedTuple):
    entries: list[Entry]
    devices: list[Device]
    runs: list[Run]
    trials: list[Trial]


def _read_checked(
    values: object, name: str, read: Callable[[object], _T], check: Callable[[_T], None]
) -> list[_T]:
    def read_one(value: object) -> _T:
        check(item := read(value))
        return item

    return records.read_all(values, name, read_one)


def _read_push(body: object, recorded: Iterable[Device]) -> _Push:
    if not isinstance(body, dict):
        raise InputError("the body must be an object: a table as `moetune export` writes it")
    for name, limit in (("entries", MAX_ROWS), ("trials", MAX_ROWS), ("devices", MAX_DEVICES)):
        check_rows(body, name, limit)
    if body.get("format", json_table.FORMAT) != json_table.FORMAT:
        raise InputError(f"format must be {json_table.FORMAT}")
    json_table.check_version(body.get("format_version", 1))
    devices = records.read_all(body.get("devices", []), "devices", records.device_from_record)
    runs, trials = [], []
    if "run" in body:
        runs = [run := records.run_from_record(body["run"])]
        trials = _read_checked(
            body.get("trials", []), "trials", records.trial_from_record,
            lambda trial: check_trial(trial, run),
        )  # fmt: skip
    elif body.get("trials"):
        raise InputError("trials must come with their run")
    known = {device_id(d.name): d for d in (*devices, *recorded, *(run.device for run in runs))}
    entries = _read_checked(
        body.get("entries"), "entries", records.entry_from_record,
        lambda entry: check_entry(entry, known),
    )  # fmt: skip
    return _Push(entries, devices, runs, trials)


def result_routes(store: Store, live: LiveTable, metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["results"])

    @router.post("/v1/results", openapi_extra=describe_body(_SCHEMA))
    def push_results(body: Body) -> dict[str, int]:
        """Store a table, and perhaps a run with its trials: all of it or none.

        An entry becomes best under the tuner's promotion rule. Pushing again changes nothing.
        """
        push = _read_push(body, live.current.table.devices)
        counts = count_outcomes(
            store.offer(push.entries, devices=push.devices, runs=push.runs, trials=push.trials)
        )
        live.refresh()  # the pusher's next lookup sees what it pushed
        for outcome, count in counts.items():
            metrics.pushed.labels(outcome).inc(count)
        return counts | {"trials": len(push.trials), "snapshot": live.current.number}

    return router
