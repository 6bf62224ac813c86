"""The miss queue and its leases over HTTP."""

from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator

from moetune.api.live import LiveTable
from moetune.api.writes import Body, check_rows, describe_body
from moetune.db.misses import MAX_MISSES, MissQueue
from moetune.errors import InputError
from moetune.formats.record_fields import Experts, OptionalWord, Tokens, Width, Word
from moetune.ops import OPS, shape_of
from moetune.spec import Key, check_name, check_top_k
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
    routing: str = Field("uniform", pattern=r"^(uniform|zipf:[0-9]{1,2}(\.[0-9]{1,6})?)$")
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


class MissReports(BaseModel):
    misses: list[MissReport] = Field(max_length=MAX_REPORTED_MISSES)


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

    def vocabulary(self) -> Vocabulary:
        variants = {op: set(self.variants.get(op, ())) for op in set(self.ops)}
        return Vocabulary(set(self.targets), variants, set(self.dtypes), set(self.activations))


class Renewal(BaseModel):
    ttl_s: Ttl = 60


class Release(BaseModel):
    error: Annotated[str, AfterValidator(_printable)] | None = None


def work_routes(queue: MissQueue, live: LiveTable) -> APIRouter:
    router = APIRouter(tags=["work"])

    @router.get("/v1/misses")
    def list_misses(
        device: Filter = None, limit: Annotated[int, Query(ge=1, le=MAX_MISSES)] = MAX_MISSES
    ) -> dict[str, Any]:
        """What runtimes asked for and did not get, most requested first."""
        pending = queue.pending(device)
        misses = []
        for miss in pending[:limit]:
            rest = miss._asdict()
            del rest["toolchain"]
            misses.append({**rest.pop("key")._asdict(), "count": rest.pop("requests"), **rest})
        return {"misses": misses, "total": len(pending)}

    @router.post("/v1/misses", openapi_extra=describe_body(MissReports))
    def report_misses(body: Body) -> dict[str, int]:
        """Count requests for untuned shapes. `queued` leaves out those that are tuned by now."""
        check_rows(body, "misses", MAX_REPORTED_MISSES)
        reports = MissReports.model_validate(body).misses
        return {"queued": queue.add((report.key(), report.count) for report in reports)}

    @router.post("/v1/leases", openapi_extra=describe_body(LeaseRequest))
    def take_lease(body: Body) -> dict[str, Any]:
        """Lease the misses of the device's most requested layer. `id` is null if there are none."""
        asked = LeaseRequest.model_validate(body)
        vocabulary = asked.vocabulary()
        only = {miss.key().identity for miss in asked.only or ()}

        def can_tune(key: Key) -> bool:
            return vocabulary.knows(key) and (asked.only is None or key.identity in only)

        lease = queue.lease(asked.device, asked.worker, asked.ttl_s, can_tune)
        lease_id, keys = lease or (None, [])
        return {"id": lease_id, "misses": [key._asdict() for key in keys]}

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
        queue.release(_label(lease_id), Release.model_validate(body).error, live.why_blocked)

    return router
