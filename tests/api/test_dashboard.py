"""The page in real Chromium. The tests share one tab, and one service that they only read."""

import json
import os
import re
import shutil
import signal
import zipfile
from dataclasses import replace
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest
from playwright.sync_api import expect, sync_playwright

from moetune.db.store import Store
from moetune.formats.json_table import from_document
from moetune.table import Query
from moetune.table.shipped import shipped_table
from tests.api import dashboard_data
from tests.api.services import (
    H100,
    H200,
    ODD_NAME,
    SHAPE,
    document,
    entry,
    key,
    question,
    report,
    serving,
)

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with Store(folder / "service.db") as store:
        reports = dashboard_data.fill(store, tmp_path_factory.mktemp("tables"))
        with serving(store.path, folder) as running:
            yield SimpleNamespace(**vars(running), store=store, reports=reports)


@pytest.fixture(scope="module")
def tab(service):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    # Unlike intercepting requests, resolving no name leaves the browser its cache.
    options = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=options)
        yield browser.new_page(base_url=service.url)


@pytest.fixture
def page(tab, service):
    """Fails the test if the page raises an error, or asks for anything beyond the service."""
    faults = []

    def note_request(request):
        if not request.url.startswith(("http://127.0.0.1:", "blob:", "data:")):
            faults.append(request.url)

    def note_line(line):
        if line.type == "error" and "status of 422" not in line.text:  # the page shows a refusal
            faults.append(line.text)

    listeners = {
        "request": note_request,
        "console": note_line,
        "pageerror": lambda error: faults.append(error),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    service.process.send_signal(signal.SIGCONT)
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert not faults


def rows(page, part):
    return page.locator(f"#{part} tbody tr")


def cells(page, part, column):
    return page.locator(f"#{part} tbody td:nth-child({column})")


def card(page, name):
    return page.locator("#totals div", has_text=name).locator("dd")


def address(page):
    return {name: value for name, [value] in parse_qs(urlsplit(page.url).query).items()}


def download(page, form):
    with page.expect_download() as started:
        page.click(f"#download-{form}")
    return started.value


def test_it_shows_coverage_plots_and_misses(page, service):
    page.goto("/")
    chips = rows(page, "coverage").first.locator(".chip")
    expect(chips).to_have_text(["16", "128", "512", "2048", "4096"])
    for name in ("tuned", "default", "floor"):
        expect(page.locator(f"#latency g.{name} circle")).to_have_count(5)
    best = service.store.best(key(4096))
    expect(page.locator("#latency g.tuned title").last).to_contain_text(f"{best.latency_us:,.1f}")
    expect(rows(page, "misses").first).to_contain_text("1,234")


def test_stale_rows_are_those_of_list_stale(page, service, cli):
    listed = cli.json("list", "--stale", "--db", service.store.path)["entries"]
    assert 0 < len(listed) < len(service.store.table().entries)
    page.goto("/")
    expect(card(page, "Stale rows")).to_have_text(str(len(listed)))

    # The canary's newer Triton makes nobody else's row stale, unless it is the reader's own.
    page.goto("/?filter=replayed&triton=3.6.0")
    expect(page.locator("#stale")).to_contain_text("No row is stale")
    page.fill("#triton", "9.1.0")
    expect(rows(page, "stale")).to_contain_text(["Triton 3.6.0 is now 9.1.0"] * 5)
    expect(page.locator("#coverage .chip.warn")).to_have_count(5)


def test_choices_go_into_the_address_and_survive_reload_and_back(page, service):
    first, second = (report.run.id for report in service.reports)
    page.goto("/")
    expect(page.locator("#run-id")).to_have_text(second)
    page.select_option("#device", H100.name)
    page.locator("#search").press_sequentially("E=128")
    page.wait_for_url(re.compile("filter=E%3D128.*layer"))
    page.select_option("#run", first)
    expect(page.locator("#run-id")).to_have_text(first)
    page.select_option("#run-tokens", "128")
    wanted = {"device": H100.name, "filter": "E=128", "run": first, "T": "128", "layer.ffn": "1024"}
    assert address(page).items() >= wanted.items()

    page.reload()
    fields = {"device": H100.name, "search": "E=128", "run": first, "run-tokens": "128"}
    for name, value in fields.items():
        expect(page.locator(f"#{name}")).to_have_value(value)
    expect(page.locator("#trial-list h3")).to_contain_text("T=128")
    for name, value in [("run-tokens", "4096"), ("run", second), ("search", ""), ("device", "")]:
        page.go_back()
        expect(page.locator(f"#{name}")).to_have_value(value)

    rows(page, "coverage").nth(1).click()
    expect(page.locator("#layer-name")).to_contain_text(H200.name)
    page.goto(page.url)
    expect(page.locator("#coverage [aria-current]")).to_contain_text(H200.name)
    page.go_back()
    expect(page.locator("#layer-name")).to_contain_text(H100.name)


def test_a_run_shows_its_id_winners_verdicts_and_trials(page, service):
    verdicts = set()
    for told in service.reports:  # the first run's winners are history by now
        page.goto(f"/?run={told.run.id}&T=128")
        expect(page.locator("#run-id")).to_have_text(told.run.id)
        said = [result.verdict.value for result in told.results]
        expect(page.locator("#outcomes .chip")).to_have_text(said)
        times = [f"{one.latency_us:,.1f}" for one in told.entries]
        expect(cells(page, "outcomes", 3)).to_have_text(times)
        winner = page.locator("#outcomes .config").last.get_attribute("title")
        assert json.loads(winner) == told.entries[-1].config
        verdicts.update(said)
    assert verdicts >= {"faster", "tie"}
    trials = [trial for trial in service.store.trials(told.run.id) if trial.tokens == 128]
    expect(page.locator("#trials circle")).to_have_count(len(trials))
    expect(page.locator("#trial-list .pager")).to_contain_text(f"1\u201310 of {len(trials)}")
    expect(page.locator("#layer-name")).to_contain_text("E=128 top-k=8 H=2048 F=1024")

    page.goto("/?run=unheard-of")
    expect(page.locator("#outcomes")).to_have_text("There is no run unheard-of.")


def test_a_run_in_which_everything_failed_opens_with_each_reason(page):
    page.goto("/")
    rows(page, "runs").filter(has_text="all failed").click()
    expect(page.locator("#run-id")).to_have_text("all-failed")
    expect(rows(page, "outcomes")).to_contain_text("every trial failed")
    expect(page.locator("#trial-list .chip")).to_have_text(["compile error", "crash"])
    expect(page.locator("#trial-list .reason")).to_have_text([*dashboard_data.FAILURES.values()])
    expect(page.locator("#history")).to_have_text("No config is stored for this layer.")
    assert page.locator("main img").count() == 0


def test_history_marks_rollbacks_withdrawals_and_each_tritons_best(page):
    page.goto("/?filter=h200,vllm,measured&triton=3.6.0")
    expect(cells(page, "coverage", 6)).to_have_text(["3.6.0, 9.1.0", ""])
    expect(rows(page, "coverage").first.locator(".chip")).to_have_text(["64", "1 withdrawn"])
    expect(rows(page, "history")).to_have_count(5)
    shown = zip(*(cells(page, "history", n).all_text_contents() for n in (1, 2, 3, 4)), strict=True)
    assert set(shown) == {
        ("64", "best", "3.6.0", "4,000.0"),
        ("64", "beststale", "9.1.0", "7,000.0"),
        ("64", "rolled back", "3.6.0", "3,000.0"),
        ("64", "replaced", "3.6.0", "5,000.0"),
        ("256", "withdrawn", "3.6.0", "4,500.0"),
    }
    legend = page.locator("#latency .legend .tuned")
    expect(legend).to_have_text(["tuned, Triton 3.6", "tuned, Triton 9.1"])

    rows(page, "coverage").last.click()  # its only row was withdrawn
    expect(cells(page, "history", 2)).to_have_text(["withdrawn"])


def test_downloads_are_named_by_device_and_follow_the_filter(page, service):
    page.goto(f"/?device={H200.name}")
    expect(page.locator("#downloads a")).to_contain_text(["vllm", "sglang", "JSON", "CSV"])
    saved = download(page, "json")
    assert saved.suggested_filename == "moetune-table-NVIDIA_H200.json"
    table = from_document(json.loads(saved.path().read_text()))
    assert table.entries == service.store.table(H200.name).entries

    page.goto("/?filter=h200,E=8,N=128,dtype=fp8_w8a8,T=64")
    expect(page.locator("#downloads")).to_contain_text("These ignore the filter's T.")
    saved = download(page, "vllm")
    assert saved.suggested_filename == "moetune-vllm-NVIDIA_H200.zip"
    name = "E=8,N=128,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    assert zipfile.ZipFile(saved.path()).namelist() == [name]
    table = from_document(json.loads(download(page, "json").path().read_text()))
    assert {(row.key.ffn, row.key.dtype) for row in table.entries} == {(128, "fp8_block")}

    page.route(
        "**/v1/table*",
        lambda route: route.fulfill(status=422, json={"detail": "a reason"}),
        times=1,
    )
    page.click("#download-vllm")
    expect(page.locator("#download-state")).to_contain_text("a reason")


def test_the_filter_finds_imported_tables_and_says_when_nothing_matches(page):
    page.goto("/")
    for text, layers in [
        ("E=8,N=192", ["E=8 F=192"]),
        ("E=8 H=4096 top-k=2 F=256 T=100 dtype=fp16", ["E=8 F=256"]),
        ("h100 shipped N=14336", ["E=8 top-k=2 H=4096 F=14336"]),
        ("origin=replayed", ["E=128 top-k=8 H=2048 F=1024"]),
        ("E=8,N=320,device_name=NVIDIA_H200.json", ["E=8 F=320"]),
    ]:
        page.fill("#search", text)
        expect(cells(page, "coverage", 2)).to_have_text(layers)
    page.fill("#search", "E=12")
    expect(page.locator("#coverage")).to_have_text("Nothing matches “E=12”.")
    expect(page.locator("#history")).to_have_text("No layer is chosen.")
    page.fill("#search", "Q=1")
    expect(page.locator("#coverage")).to_contain_text("the filter has no q=")
    expect(page.locator("#error")).to_be_hidden()


def test_a_shipped_row_is_shown_as_such_until_it_is_withdrawn(page, url, http, store):
    asked = question(512, top_k=8, target="native")
    answer = http.get("/v1/config", params=asked).json()
    page.goto(f"{url}/?filter=h100,E=128,H=2048,F=1024,T=512,bf16")
    expect(cells(page, "coverage", 5)).to_have_text(["shipped"])
    expect(card(page, "Best configs")).to_have_text("0")
    row = rows(page, "history").filter(has=page.get_by_role("cell", name="512", exact=True))
    expect(row).to_contain_text("shipped")
    line = row.locator("+ tr .config")  # too long for a column
    assert json.loads(line.get_attribute("title")) == answer["config"]

    store.withdraw([shipped_table(H100.name).lookup(Query.of(H100.name, SHAPE, 512)).entry])
    expect(row.locator(".chip")).to_have_text(["withdrawn"])


def test_lists_have_pages(page):
    page.goto("/?filter=imported,vllm,bf16")
    seen = []
    for span in ("1\u201310", "11\u201320", "21\u201323"):
        if seen:
            page.locator("#coverage").get_by_text("Next").click()
        expect(page.locator("#coverage .pager b")).to_have_text(f"{span} of 23")
        seen += cells(page, "coverage", 2).all_text_contents()
    assert seen == [f"E=8 F={ffn}" for ffn in dashboard_data.IMPORTED_WIDTHS]

    page.goto("/?triton=3.6.0")
    for part in ("stale", "runs", "misses", "trial-list"):
        page.locator(f"#{part}").get_by_text("Next").click()
        expect(page.locator(f"#{part} .pager b")).to_contain_text("11\u2013")
    page.reload()
    expect(rows(page, "misses")).to_have_count(2)


@pytest.mark.parametrize("width", [1360, 390])
def test_a_config_is_one_line_and_the_page_fits_its_window(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.goto("/?filter=E=8,N=64")
    line = page.locator("#history .config").first
    expect(line).to_have_text("16\u00d764\u00d764 group_m=1 warps=4 stages=3")
    assert line.evaluate("line => line.getClientRects().length") == 1
    page.goto("/")
    expect(page.locator("#trial-list .pager")).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_config_of_several_kernels_is_grouped_by_kernel(page):
    page.goto("/")
    config = {"sched_block": 64, "sched_threads": 128, "sched_pin": 0, "fused": 1}
    config |= {"up_block_m": 16, "up_block_n": 32, "up_block_k": 64, "up_tma": 1, "up_swap": 0}
    text = "async (text) => (await import('./static/config.js')).configText(JSON.parse(text))"
    line = "sched block=64 threads=128 · fused=1 · up 16\u00d732\u00d764 tma=1"
    assert page.evaluate(text, json.dumps(config)) == line


def test_a_hung_service_is_shown_as_such_and_never_as_another_layers_numbers(page, service):
    page.goto("/")
    expect(page.locator("#run-id")).to_be_visible()
    service.process.send_signal(signal.SIGSTOP)
    rows(page, "coverage").nth(1).click()
    assert page.locator("svg circle, #history td, #outcomes td, #trial-list td").count() == 0
    assert page.text_content("#layer-name") == ""
    expect(page.locator("#history")).to_contain_text("The service has not answered")
    expect(page.locator("#error")).to_contain_text("What is shown dates from")

    service.process.send_signal(signal.SIGCONT)
    expect(page.locator("#layer-name")).to_contain_text(H200.name)
    expect(page.locator("#error")).to_be_hidden()


def test_an_empty_page_fills_in_and_markup_stays_text(page, url, http):
    page.goto(url)
    expect(page.locator("#coverage")).to_contain_text("Nothing here yet")
    pushed = document(entry(device=ODD_NAME), devices=[replace(H100, name=ODD_NAME)])
    http.post("/v1/results", json=pushed).raise_for_status()
    http.post("/v1/misses", json=report(key(512, ODD_NAME)))
    http.post("/v1/leases", json={"device": ODD_NAME, "worker": ODD_NAME, "targets": ["vllm"]})
    for place in ("#coverage", "#layer-name", "#misses", "#device"):
        expect(page.locator(place)).to_contain_text(ODD_NAME)
    page.fill("#search", "<img/src>")
    expect(page.locator("#coverage")).to_have_text("Nothing matches “<img/src>”.")
    assert page.locator("main img, select img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_api_docs_need_no_other_host(page):
    page.goto("/docs")
    expect(page.get_by_text("Look Up Config")).to_be_visible()
