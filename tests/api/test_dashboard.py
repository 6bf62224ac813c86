"""The page in real Chromium."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from moetune.formats.json_table import from_document
from moetune.tuner.tune import TuneRequest, tune
from tests.api.services import (
    H100,
    H200,
    ODD_NAME,
    SWEEP,
    document,
    entry,
    eventually,
    key,
    report,
)

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, url):
    """Fails the test if the page raises an error, or asks for anything beyond the service."""
    faults = []

    def keep_local(route):
        if route.request.url.startswith(url):
            return route.continue_()
        faults.append(route.request.url)
        route.abort()

    with browser.new_context(base_url=url) as context:
        context.route("**/*", keep_local)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        yield page
    assert not faults


def test_it_shows_coverage_plots_history_stale_rows_misses_and_downloads(page, http, store):
    run = tune(TuneRequest(replay=SWEEP, trials=8), store).run
    store.save_best(entry(64, 5000.0, 16, H200.name, triton="3.8.0"))
    store.save_best(entry(64, 4000.0, 32, H200.name, triton="3.8.0"))
    eventually(lambda: http.get("/healthz").json()["snapshot"] == store.snapshot_number())
    http.post("/v1/misses", json=report(key(7), count=1234))
    page.goto("/")

    coverage = page.locator("#coverage tbody tr")
    expect(coverage).to_have_count(2)
    expect(coverage.first.locator(".chip")).to_have_text(["16", "128", "512", "2048", "4096"])
    for name in ("tuned", "default", "floor"):
        expect(page.locator(f"#latency g.{name} circle")).to_have_count(5)
    best = store.best(key(4096))
    expect(page.locator("#latency g.tuned title").last).to_contain_text(f"{best.latency_us:,.1f}")
    page.select_option("#run-tokens", "128")
    trials = [trial for trial in store.trials(run.id) if trial.tokens == 128]
    expect(page.locator("#trials circle")).to_have_count(len(trials))
    expect(page.locator("#misses tbody tr")).to_contain_text("1,234")
    expect(page.locator("#stale tbody tr")).to_contain_text(["Triton 3.6.0 is now 3.8.0"] * 5)

    coverage.last.click()
    expect(page.locator("#history tr.replaced")).to_contain_text("BLOCK_SIZE_M=16")
    expect(page.locator("#history tbody tr").first).to_contain_text("BLOCK_SIZE_M=32")
    page.fill("#triton", "3.6.0")
    expect(page.locator("#stale tbody tr")).to_have_count(1)

    page.select_option("#device", H200.name)
    expect(coverage).to_have_count(1)
    with page.expect_download() as download:
        page.click("#download-json")
    table = from_document(json.loads(download.value.path().read_text()))
    assert table.entries == store.table(H200.name).entries
    page.fill("#search", "E=12")
    expect(coverage).to_have_count(0)


def test_an_empty_page_fills_in_and_markup_stays_text(page, http):
    page.goto("/")
    expect(page.locator("#coverage")).to_contain_text("Nothing here yet")
    pushed = document(entry(device=ODD_NAME), devices=[replace(H100, name=ODD_NAME)])
    http.post("/v1/results", json=pushed).raise_for_status()
    http.post("/v1/misses", json=report(key(512, ODD_NAME)))
    http.post("/v1/leases", json={"device": ODD_NAME, "worker": ODD_NAME, "targets": ["vllm"]})
    for place in ("#coverage", "#layer-name", "#misses", "#device"):
        expect(page.locator(place)).to_contain_text(ODD_NAME)
    assert page.locator("main img, select img").count() == 0
    assert page.evaluate("window.ran") is None


def test_the_api_docs_need_no_other_host(page):
    page.goto("/docs")
    expect(page.get_by_text("Look Up Config")).to_be_visible()
