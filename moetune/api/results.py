"""POST /v1/results."""

from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from fastapi import APIRouter
from pydantic import ConfigDict, Field, StrictInt, field_validator

from moetune.api.live import LiveTable
from moetune.api.plausibility import check_entry, check_trial
from moetune.api.telemetry import Metrics
from moetune.api.writes import Body, check_rows, describe_body
from moetune.db.store import Store, count_outcomes
from moetune.errors import InputError
from moetune.formats import json_table
from moetune.formats.record_fields import Record, validate
from moetune.formats.records import DeviceRecord, EntryRecord, RunRecord, TrialRecord, read_all
from moetune.spec import Device, Entry, Run, Trial, device_id

MAX_ROWS = 10_000  # of entries, and of trials
MAX_DEVICES = 100

_EXAMPLE_ENTRY: dict[str, Any] = {
    "device": "NVIDIA H100 80GB HBM3",
    "experts": 128,
    "tokens": 16,
    "hidden": 2048,
    "ffn": 1024,
    "top_k": 8,
    "target": "vllm",
    "origin": "replayed",
    "latency_us": 369.3,
    "config": {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 32, "BLOCK_SIZE_K": 64, "GROUP_SIZE_M": 1},
}


class PushRecord(Record):
    """A table as `moetune export` writes it, perhaps with a run and that run's trials."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"entries": [_EXAMPLE_ENTRY]}]})

    format: Literal["moetune-table"] = "moetune-table"
    format_version: StrictInt = 1
    devices: list[DeviceRecord] = Field(
        [], max_length=MAX_DEVICES, description="Limits of devices that the service may not know"
    )
    entries: list[EntryRecord] = Field(max_length=MAX_ROWS)
    run: RunRecord | None = None
    trials: list[TrialRecord] | None = Field(None, max_length=MAX_ROWS)

    @field_validator("format_version")
    @classmethod
    def _check_version(cls, version: int) -> int:
        json_table.check_version(version)
        return version


class _Push(NamedTuple):
    entries: list[Entry]
    devices: list[Device]
    runs: list[Run]
    trials: list[Trial]


def _read_push(body: object, recorded: Iterable[Device]) -> _Push:
    for name, limit in (("entries", MAX_ROWS), ("trials", MAX_ROWS), ("devices", MAX_DEVICES)):
        check_rows(body, name, limit)
    record = validate(PushRecord, body)
    push = _Push(
        [entry.read() for entry in record.entries],
        [device.read() for device in record.devices],
        [record.run.read()] if record.run else [],
        [trial.read() for trial in record.trials or ()],
    )
    if push.trials and not push.runs:
        raise InputError("trials must come with their run")
    devices = (*push.devices, *recorded, *(run.device for run in push.runs))
    limits = {device_id(device.name): device for device in devices}
    read_all(push.trials, "trials", lambda trial: check_trial(trial, push.runs[0]))
    read_all(push.entries, "entries", lambda entry: check_entry(entry, limits))
    return push


def result_routes(store: Store, live: LiveTable, metrics: Metrics) -> APIRouter:
    router = APIRouter(tags=["results"])

    @router.post("/v1/results", openapi_extra=describe_body(PushRecord))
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
