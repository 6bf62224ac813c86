"""The page's routes. Those under /dashboard may gain fields with the page."""

from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from moetune.api.dashboard.layer import layer_view
from moetune.api.dashboard.links import download_links
from moetune.api.dashboard.overview import find_layers, find_misses, miss_list, overview
from moetune.api.dashboard.records import Page, Record
from moetune.api.dashboard.runs import run_list, run_view
from moetune.api.dashboard.search import Search
from moetune.api.dashboard.staleness import staleness_under
from moetune.api.live import LiveTable
from moetune.api.work import Filter
from moetune.db.misses import MissQueue
from moetune.db.store import Store
from moetune.spec import Key
from moetune.spec.versions import installed_triton

_STATIC = Path(__file__).parents[1] / "static"
_MAX_PAGE_SIZE = 200
_POLICY = {"Content-Security-Policy": "default-src 'self'; frame-ancestors 'none'"}
# Without this, a browser may run the last release's scripts against an upgraded service.
_ASK_EACH_TIME = {"Cache-Control": "no-cache"}

PageNumber = Annotated[int, Query(ge=1)]
Size = Annotated[int, Query(ge=0, lt=2**31)]
OptionalSize = Annotated[int | None, Query(ge=0, lt=2**31)]


class PageFiles(StaticFiles):
    """The page's scripts and styles."""

    def __init__(self) -> None:
        super().__init__(directory=_STATIC)

    def file_response(self, *args: Any, **options: Any) -> Response:
        response = super().file_response(*args, **options)
        response.headers.update(_ASK_EACH_TIME)
        return response


def _page(
    page: PageNumber = 1, size: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = _MAX_PAGE_SIZE
) -> Page:
    return Page(page, size)


def _triton(triton: Annotated[str, Query(max_length=40)] = "") -> str:
    return triton.strip()


def _layer(
    device: Filter = None,
    experts: Size = 0,
    hidden: OptionalSize = None,
    ffn: Size = 0,
    top_k: OptionalSize = None,
    dtype: Filter = None,
    activation: Filter = None,
    target: Filter = None,
    op: Filter = None,
    routing: Filter = None,
    variant: Filter = None,
) -> Key:
    qualifiers = (word or "" for word in (dtype, activation, target, op, routing, variant))
    return Key(device or "", experts, 0, hidden, ffn, top_k, *qualifiers)


AskedPage = Annotated[Page, Depends(_page)]
AskedTriton = Annotated[str, Depends(_triton)]


def dashboard_routes(store: Store, live: LiveTable, queue: MissQueue) -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def read_search(
        device: Filter = None, search: Annotated[str, Query(max_length=1000)] = ""
    ) -> Search:
        return Search.parse(search, device, live.current.table)

    @router.api_route("/", methods=["GET", "HEAD"])
    def show_page() -> FileResponse:
        return FileResponse(_STATIC / "index.html", headers=_POLICY | _ASK_EACH_TIME)

    @router.get("/dashboard/overview")
    def show_overview(
        asked: Annotated[Search, Depends(read_search)],
        layers_page: AskedPage,
        version: AskedTriton,
        stale_page: PageNumber = 1,
    ) -> Record:
        now = live.current
        layers = find_layers(now.table, asked, staleness_under(version))
        view = overview(layers, layers_page, layers_page._replace(number=stale_page))
        view["totals"] |= {"snapshot": now.number, "misses": len(find_misses(queue, asked))}
        served = [layer.key for layer in layers if layer.rows]
        return view | {
            "devices": now.table.device_names,
            "downloads": download_links(served, asked, version),
            "installed_triton": installed_triton(),
            "is_following": live.is_following,
        }

    @router.get("/dashboard/layer")
    def show_layer(key: Annotated[Key, Depends(_layer)], version: AskedTriton) -> Record:
        return layer_view(store, live.current.table, key, staleness_under(version))

    @router.get("/dashboard/runs")
    def list_runs(asked: Annotated[Search, Depends(read_search)], shown: AskedPage) -> Record:
        return run_list(store, asked, shown)

    @router.get("/dashboard/trials")
    def show_run(run: Filter = None) -> Record:
        return run_view(store, run)

    @router.get("/dashboard/misses")
    def list_misses(asked: Annotated[Search, Depends(read_search)], shown: AskedPage) -> Record:
        return miss_list(find_misses(queue, asked), shown)

    return router
