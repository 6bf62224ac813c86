"""The service as an ASGI application."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import ValidationError
from starlette.types import ASGIApp

from moetune import __version__
from moetune.api.dashboard import PageFiles, dashboard_routes
from moetune.api.downloads import download_routes
from moetune.api.live import LiveTable
from moetune.api.lookups import Lookups
from moetune.api.responses import REFUSALS, handle_error, json_response
from moetune.api.results import result_routes
from moetune.api.telemetry import Metrics, Observer
from moetune.api.upkeep import upkeep_routes
from moetune.api.warm_up import warm_up
from moetune.api.work import work_routes
from moetune.db.misses import MissQueue
from moetune.db.store import Store
from moetune.errors import MoetuneError


def create_app(store: Store, token: str | None = None) -> ASGIApp:
    """Load the store's table and serve it. Without a token, every write is refused."""
    live = LiveTable(store)
    warm_up(live.current.table)
    queue = MissQueue(store, live.is_tuned)
    metrics = Metrics(live, queue)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with live.following():
            yield

    app = FastAPIOffline(
        title="moetune",
        summary="Tuned configs for Mixture-of-Experts kernels.",
        version=__version__,
        redoc_url=None,
        static_url="/docs/static",
        lifespan=lifespan,
        responses=REFUSALS,
    )
    app.state.token = token
    for kind in (MoetuneError, ValidationError, RequestValidationError):
        app.add_exception_handler(kind, handle_error)
    lookups = Lookups(app, live, metrics, queue if token else None)
    app.include_router(download_routes(store, live))
    app.include_router(result_routes(store, live, metrics))
    app.include_router(upkeep_routes(store, live))
    app.include_router(work_routes(queue, live))
    app.include_router(dashboard_routes(store, live, queue))
    app.mount("/static", PageFiles())

    @app.head("/healthz", include_in_schema=False)
    @app.get("/healthz", tags=["operations"])
    async def check_health() -> Response:
        """503 while the database is unreadable, deleted or replaced. Lookups go on from memory."""
        status, code = ("ok", 200) if live.is_following else ("database unreachable", 503)
        document = {"status": status, "version": __version__, "snapshot": live.current.number}
        return json_response(document | ({"detail": live.error} if live.error else {}), code)

    @app.get("/metrics", tags=["operations"], response_class=Response)
    def read_metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return Observer(lookups, metrics)
