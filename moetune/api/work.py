"""The miss queue and its leases over HTTP."""

from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Query
from pydantic import AfterValidator, AliasChoices, BaseModel, Field, model_validator

from moetune.api.writes import Body, check_rows, describe_body
from moetune.db.misses import MAX_MISSES, MissQueue
from moetune.errors import InputError
from moetune.ops import shape_of
from moetune.spec import GROUPED_MM, LAYOUTS, MAX_TOKENS, TARGETS, Key, check_choice, check_name
from moetune.targets import get_target

MAX_REPORTED_MISSES = 1000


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


def _size(*names: str, **limits: Any) -> Any:
    return Field(validation_alias=AliasChoices(*names), strict=True, ge=1, **limits)


class MissReport(BaseModel):
    """A layer and a token count. E, T, H and F are accepted as names too."""

    device: Label = Field(examples=["NVIDIA H100 80GB HBM3"])
    experts: int = _size("experts", "E", examples=[128])
    tokens: int = _size("tokens", "T", le=MAX_TOKENS, examples=[512])
    hidden: int = _size("hidden", "H", examples=[2048])
    ffn: int = _size("ffn", "F", examples=[1024])
    top_k: int = _size("top_k", examples=[8])
    dtype: str = "bf16"
    activation: str = "silu"
    target: str = "native"
    op: Literal["experts", "grouped_mm"] = "experts"  # those that a worker tunes
    variant: str | None = Field(None, description="For grouped_mm, GNK or GKN; or unordered")
    # Not any text: a worker would take that for the name of a file of recorded routing.
    routing: str = Field("uniform", pattern=r"^(uniform|zipf:[0-9]{1,2}(\.[0-9]{1,6})?)$")
    count: int = Field(1, ge=1, le=2**31, description="Requests since the last report")

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_choice("target", self.key().target, TARGETS)
        return self

    def key(self) -> Key:
        variant = (self.variant or (LAYOUTS[0] if self.op == GROUPED_MM else "")).lower()
        sizes = self.experts, self.tokens, self.hidden, self.ffn, self.top_k
        kind = self.dtype, self.activation, self.target, self.op, self.routing, variant
        key = Key(self.device, *sizes, *kind)
        shape = shape_of(key)
        get_target(self.target).check_op(shape.op, shape.variant)
        return key


class MissReports(BaseModel):
    misses: list[MissReport] = Field(max_length=MAX_REPORTED_MISSES)


class LeaseRequest(BaseModel):
    device: Label
    worker: Label = "unnamed"
    ttl_s: Ttl = 60
    targets: list[str] = Field(["native"], description="The kernels that the worker can tune")
    ops: list[str] = Field(["experts"], description="The ops that it can tune")
    only: list[MissReport] | None = Field(
        None, max_length=MAX_REPORTED_MISSES, description="If given, the only keys it can tune"
    )


class Renewal(BaseModel):
    ttl_s: Ttl = 60


class Release(BaseModel):
    error: Annotated[str, AfterValidator(_printable)] | None = None


def _takes(model: type[BaseModel]) -> dict[str, Any]:
    return describe_body(model.model_json_schema())


def work_routes(queue: MissQueue) -> APIRouter:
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
            misses.append({**rest.pop("key")._asdict(), "count": rest.pop("requests"), **rest})
        return {"misses": misses, "total": len(pending)}

    @router.post("/v1/misses", openapi_extra=_takes(MissReports))
    def report_misses(body: Body) -> dict[str, int]:
        """Count requests for untuned shapes. `queued` leaves out those that are tuned by now."""
        check_rows(body, "misses", MAX_REPORTED_MISSES)
        reports = MissReports.model_validate(body).misses
        return {"queued": queue.add((report.key(), report.count) for report in reports)}

    @router.post("/v1/leases", openapi_extra=_takes(LeaseRequest))
    def take_lease(body: Body) -> dict[str, Any]:
        """Lease the misses of the device's most requested layer. `id` is null if there are none."""
        asked = LeaseRequest.model_validate(body)
        targets, ops = set(asked.targets), set(asked.ops)
        only = {miss.key().identity for miss in asked.only or ()}

        def can_tune(key: Key) -> bool:
            is_known = key.target in targets and key.op in ops
            return is_known and (asked.only is None or key.identity in only)

        lease = queue.lease(asked.device, asked.worker, asked.ttl_s, can_tune)
        lease_id, keys = lease or (None, [])
        return {"id": lease_id, "misses": [key._asdict() for key in keys]}

    @router.post("/v1/leases/{lease_id}/renew", openapi_extra=_takes(Renewal), status_code=204)
    def renew_lease(lease_id: str, body: Body) -> None:
        """Keep a lease for `ttl_s` more. 404 if it has passed to another worker."""
        queue.renew(_label(lease_id), Renewal.model_validate(body).ttl_s)

    @router.post("/v1/leases/{lease_id}/release", openapi_extra=_takes(Release), status_code=204)
    def release_lease(lease_id: str, body: Body) -> None:
        """End a lease. With an `error`, its untuned misses wait before they are leased again."""
        queue.release(_label(lease_id), Release.model_validate(body).error)

    return router
