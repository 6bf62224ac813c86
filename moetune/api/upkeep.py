"""History, runs and taking configs back, for the commands that are given a service's URL."""

from typing import Annotated, Any

from fastapi import APIRouter, Query
from pydantic import Field, StrictBool

from moetune.api.live import LiveTable
from moetune.api.results import MAX_ROWS
from moetune.api.work import Filter
from moetune.api.writes import Body, check_rows, describe_body
from moetune.db.store import Store
from moetune.formats.record_fields import Record, validate
from moetune.formats.records import EntryRecord, entry_to_record, run_to_record
from moetune.spec import MAX_WIDTH, Entry

Size = Annotated[int | None, Query(ge=1, le=MAX_WIDTH)]


class Rows(Record):
    """Rows as a table file or the history has them."""

    entries: list[EntryRecord] = Field(max_length=MAX_ROWS)


class RowsToRollBack(Rows):
    by_key: StrictBool = Field(False, description="Undo each key's latest change, whatever its row")


def _entries(body: object) -> list[Entry]:
    check_rows(body, "entries", MAX_ROWS)
    return [record.read() for record in validate(Rows, body).entries]


def upkeep_routes(store: Store, live: LiveTable) -> APIRouter:
    router = APIRouter(tags=["upkeep"])

    def changed(**answer: object) -> dict[str, Any]:
        live.refresh()  # the caller's next lookup sees the change
        return answer | {"snapshot": live.current.number}

    @router.get("/v1/history")
    def list_history(device: Filter = None, experts: Size = None, ffn: Size = None) -> Any:
        """Former winners, each with its `fate` and whether its config is `barred`."""
        past = store.former_winners(device, experts=experts, ffn=ffn)
        rows = [entry_to_record(entry) | {"fate": fate, "barred": bar} for entry, fate, bar in past]
        return {"entries": rows}

    @router.get("/v1/runs")
    def list_runs(device: Filter = None) -> Any:
        """Tuning runs, oldest first."""
        return {"runs": [run_to_record(run) for run in store.runs(device=device)]}

    @router.post("/v1/rollback", openapi_extra=describe_body(RowsToRollBack))
    def roll_back(body: Body) -> dict[str, Any]:
        """Give rows their previous config back, and bar the one that is undone."""
        entries = _entries(body)
        by_key = validate(RowsToRollBack, body).by_key
        done = store.rollback([entry.key for entry in entries] if by_key else entries)
        pairs = [{"old": entry_to_record(old), "new": entry_to_record(new)} for old, new in done]
        return changed(rolled_back=pairs)

    @router.post("/v1/withdraw", openapi_extra=describe_body(Rows))
    def withdraw(body: Body) -> dict[str, Any]:
        """Stop serving these rows, stored or shipped, and bar their configs."""
        return changed(withdrawn=[entry_to_record(row) for row in store.withdraw(_entries(body))])

    @router.post("/v1/allow", openapi_extra=describe_body(Rows))
    def allow(body: Body) -> dict[str, Any]:
        """Lift the bar on these rows' configs, and let the rows compete again."""
        return changed(outcomes=store.allow(_entries(body)))

    return router
