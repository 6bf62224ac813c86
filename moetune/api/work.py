"""The queue of misses and revalidations, and its leases, over HTTP."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator

from moetune.api.live import LiveTable
from moetune.api.writes import Body, check_rows, describe_body
from moetune.db.misses import MAX_MISSES, Miss, MissQueue, QueueFullError
from moetune.db.store import Store
from moetune.errors import InputError
from moetune.formats.record_fields import Experts, OptionalWord, Tokens, Width, Word
from moetune.formats.records import ToolchainRecord, entry_to_record, run_to_record, trial_to_record
from moetune.ops import OPS, shape_of
from moetune.spec import Entry, Key, Origin, Toolchain, check_name, check_top_k
from moetune.table.retiming import GENERATED_ROUTING, can_stand_in, row_to_retime
from moetune.table.vocabulary import FIRST_RELEASE, Vocabulary, is_known
from moetune.targets import get_target

MAX_REPORTED_MISSES = 1000

_DEFAULT = Key._field_defaults
# Workers of the first release name no variants, and its earliest ones tune an unordered miss as the
# ordered layer. The service cannot tell those from the rest.
_UNSTATED_VARIANTS = {"experts": [""], "grouped_mm": ["gnk", "gkn"]}


def _label(text: str) -> str:
    check_name("this", text)
    if not text.strip(" _"):
        raise InputError("this is empty")
    return text.strip()


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else " " for c in text[:500])


Label = Annotated[str, AfterValidator(_label)]
# An empty query parameter, as a form or a template sends it, filters nothing.
Filter = Annotated[str | None, AfterValidator(lambda text: _label(text) if text else None)]
Ttl = Annotated[float, Field(ge=1, le=3600, description="Seconds until the lease expires")]


def _also_named(name: str, symbol: str, example: int) -> Any:
    return Field(validation_alias=AliasChoices(name, symbol), examples=[example])


class MissReport(BaseModel):
    """A layer and a token count. E, T, H and F are accepted as names too."""

    device: Label = Field(examples=["NVIDIA H100 80GB HBM3"])
    experts: Experts = _also_named("experts", "E", 128)
    tokens: Tokens = _also_named("tokens", "T", 512)
    hidden: Width = _also_named("hidden", "H", 2048)
    ffn: Width = _also_named("ffn", "F", 1024)
    top_k: Experts = Field(examples=[8])
    dtype: Word = _DEFAULT["dtype"]
    activation: Word = _DEFAULT["activation"]
    target: Word = _DEFAULT["target"]
    op: Word = _DEFAULT["op"]
    variant: OptionalWord = Field(None, description="By default, the op's first")
    # Not any text: a worker would take that for the name of a file of recorded routing.
    routing: str = Field("uniform", pattern=GENERATED_ROUTING)
    count: int = Field(1, ge=1, le=2**31, description="Requests since the last report")

    @model_validator(mode="after")
    def _check(self) -> Self:
        # With a value that is unknown here, the miss waits for a worker that knows it.
        if is_known(key := self.key()):
            get_target(key.target).check_op(key.op, shape_of(key).variant)
        check_top_k(self.top_k, self.experts)
        return self

    def key(self) -> Key:
        variant = self.variant or (OPS[self.op].variants[0] if self.op in OPS else "")
        sizes = self.experts, self.tokens, self.hidden, self.ffn, self.top_k
        kind = self.dtype, self.activation, self.target, self.op, self.routing, variant
        return Key(self.device, *sizes, *kind)


class StaleReport(MissReport):
    """The key of a row that is stale for the caller."""

    toolchain: ToolchainRecord = Field(description="The caller's")

    @model_validator(mode="after")
    def _check_triton(self) -> Self:
        if not self.toolchain.triton:
            raise InputError("toolchain must name the caller's triton")
        return self


class MissReports(BaseModel):
    misses: list[MissReport] = Field(max_length=MAX_REPORTED_MISSES)
    stale: list[StaleReport] = Field([], max_length=MAX_REPORTED_MISSES)


class LeaseRequest(BaseModel):
    """What a worker can tune. The defaults are safe for every worker of the first release."""

    device: Label = Field(examples=["NVIDIA H100 80GB HBM3"])
    worker: Label = "unnamed"
    ttl_s: Ttl = 60
    targets: list[str] = Field(
        [_DEFAULT["target"]], description="The kernels that the worker can tune"
    )
    ops: list[str] = Field([_DEFAULT["op"]], description="The ops that it can tune")
    variants: dict[str, list[str]] = Field(_UNSTATED_VARIANTS, description="Of each op")
    dtypes: list[str] = list(FIRST_RELEASE.dtypes)
    activations: list[str] = list(FIRST_RELEASE.activations)
    only: list[MissReport] | None = Field(
        None, max_length=MAX_REPORTED_MISSES, description="If given, the only keys it can tune"
    )
    toolchains: dict[str, ToolchainRecord] = Field(
        {}, description="By target, what it measures under. With none it gets no revalidation"
    )
    origin: Word = Field(Origin.MEASURED.value, description="Of the rows that it can re-time")

    def vocabulary(self) -> Vocabulary:
        variants = {op: set(self.variants.get(op, ())) for op in set(self.ops)}
        return Vocabulary(set(self.targets), variants, set(self.dtypes), set(self.activations))


class Renewal(BaseModel):
    ttl_s: Ttl = 60


class Release(BaseModel):
    error: Annotated[str, AfterValidator(_printable)] | None = None
    finished: bool = Field(True, description="False from a worker that was stopped")


def open_revalidations(queue: MissQueue, live: LiveTable, device: str | None = None) -> list[Miss]:
    """Those whose row is still stale: a revalidation too ends however its result arrives."""
    table = live.current.table
    asked = queue.revalidations(device)
    return [one for one in asked if one.toolchain and row_to_retime(table, one.key, one.toolchain)]


def _records(queued: Iterable[Miss]) -> list[dict[str, Any]]:
    records = []
    for miss in queued:
        rest = miss._asdict()
        if toolchain := rest.pop("toolchain"):
            rest["toolchain"] = asdict(toolchain)
        records.append({**rest.pop("key")._asdict(), "count": rest.pop("requests"), **rest})
    return records


def _with_finalists(store: Store, rows: list[Entry]) -> dict[str, Any]:
    """The rows, and from their runs the configs that they were timed beside."""
    runs = [run for name in {row.run_id for row in rows} if name and (run := store.run(name))]
    finals = [trial for run in runs for trial in store.trials(run.id) if trial.final]
    return {
        "entries": [entry_to_record(row) for row in rows],
        "runs": [run_to_record(run) for run in runs],
        "trials": [trial_to_record(trial) for trial in finals],
    }


def work_routes(queue: MissQueue, live: LiveTable) -> APIRouter:
    router = APIRouter(tags=["work"])

    @router.get("/v1/misses")
    def list_misses(
        device: Filter = None, limit: Annotated[int, Query(ge=1, le=MAX_MISSES)] = MAX_MISSES
    ) -> dict[str, Any]:
        """What runtimes asked for and did not get, most requested first."""
        pending, stale = queue.pending(device), open_revalidations(queue, live, device)
        return {
            "misses": _records(pending[:limit]),
            "total": len(pending),
            "revalidations": _records(stale[:limit]),
            "total_revalidations": len(stale),
        }

    @router.post("/v1/misses", openapi_extra=describe_body(MissReports))
    def report_misses(body: Body) -> dict[str, int]:
        """Count requests for untuned shapes and stale rows. `queued` counts the untuned ones."""
        for name in ("misses", "stale"):
            check_rows(body, name, MAX_REPORTED_MISSES)
        reports, table = MissReports.model_validate(body), live.current.table
        queued = queue.add((report.key(), report.count) for report in reports.misses)
        stale = [(one.key(), one.toolchain.read(), one.count) for one in reports.stale]
        with suppress(QueueFullError):  # a refusal would have the misses sent, and counted, again
            queue.add_revalidations(one for one in stale if row_to_retime(table, *one[:2]))
        return {"queued": queued}

    @router.post("/v1/leases", openapi_extra=describe_body(LeaseRequest))
    def take_lease(body: Body) -> dict[str, Any]:
        """Lease the device's most requested layer. `id` is null if there is no work.

        A lease holds either `misses` to tune or the rows to `revalidate`.
        """
        asked, table = LeaseRequest.model_validate(body), live.current.table
        vocabulary = asked.vocabulary()
        only = {miss.key().identity for miss in asked.only or ()}

        def can_tune(key: Key) -> bool:
            return vocabulary.knows(key) and (asked.only is None or key.identity in only)

        def can_revalidate(key: Key, asker: Toolchain) -> bool:
            own = asked.toolchains.get(key.target)
            if own is None or not can_stand_in(own.read(), asker):
                return False
            row = row_to_retime(table, key, asker)
            return row is not None and row.origin == asked.origin

        lease = queue.lease(asked.device, asked.worker, asked.ttl_s, can_tune, can_revalidate)
        if lease is None:
            return {"id": None, "misses": []}
        if lease.toolchain is None:
            return {"id": lease.id, "misses": [key._asdict() for key in lease.keys]}
        rows = [row_to_retime(table, key, lease.toolchain) for key in lease.keys]
        evidence = _with_finalists(queue.store, list(filter(None, rows)))
        return {"id": lease.id, "misses": [], "revalidate": evidence}

    @router.post(
        "/v1/leases/{lease_id}/renew", openapi_extra=describe_body(Renewal), status_code=204
    )
    def renew_lease(lease_id: str, body: Body) -> None:
        """Keep a lease for `ttl_s` more. 404 if it has passed to another worker."""
        queue.renew(_label(lease_id), Renewal.model_validate(body).ttl_s)

    @router.post(
        "/v1/leases/{lease_id}/release", openapi_extra=describe_body(Release), status_code=204
    )
    def release_lease(lease_id: str, body: Body) -> None:
        """End a lease. With an `error`, its untuned misses wait before they are leased again."""
        release = Release.model_validate(body)
        queue.release(_label(lease_id), release.error, live.why_blocked, release.finished)

    return router
