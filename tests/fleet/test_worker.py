"""Miss, lease, tune, push, and the running client gets `exact`."""

import gzip
import time
from dataclasses import replace
from functools import partial

import pytest

from moetune.errors import MoetuneError
from moetune.fleet import worker
from moetune.fleet.service import Service
from moetune.formats.sweep import read_sweep
from moetune.runtime.client import Client
from moetune.spec import GemmShape
from moetune.spec.versions import installed_triton
from moetune.table import Query
from moetune.weights import weight_format
from tests.api.services import (
    H100,
    SHAPE,
    SWEEP,
    TOKEN,
    command,
    eventually,
    key,
    report,
    serving,
)


def test_the_loop_with_real_processes_and_a_dead_workers_lease(tmp_path):
    query = Query.of(H100.name, SHAPE, 512, "vllm")
    with serving(tmp_path / "service.db", tmp_path) as service:
        client = Client(service.url, H100, token=TOKEN, refresh_s=0.1, start_timeout_s=30)
        try:
            missed = client.table.lookup(query)
            assert missed.match == "default"
            client.report_miss(missed.key)
            never_renewed = {"device": H100.name, "targets": ["vllm"], "ttl_s": 2}
            eventually(lambda: service.http.post("/v1/leases", json=never_renewed).json()["id"])

            log, options = tmp_path / "worker.log", ["--replay", SWEEP, "--trials", 8]
            with command("worker", service.url, *options, "--poll", "0.1s", log=log) as process:
                eventually(lambda: client.table.entries or process.poll() is not None, 120)
            assert process.returncode == 0, log.read_text()
        finally:
            client.close()
        assert service.http.get("/v1/misses").json()["total"] == 0
    found, recorded = client.table.lookup(query), read_sweep(SWEEP).measurements[512]
    assert (found.match, found.entry.origin) == ("exact", "replayed")
    assert found.entry.latency_us == recorded[found.config].latency_us


@pytest.mark.gpu
def test_the_loop_on_the_gpu_with_the_real_op(tmp_path, monkeypatch):
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    monkeypatch.setattr("moetune.runtime.client.Client", partial(Client, refresh_s=0.1))
    log, options = tmp_path / "worker.log", ["--target", "native", "--trials", 2, "--poll", "0.1s"]
    with (
        serving(tmp_path / "service.db", tmp_path) as service,
        command("worker", service.url, *options, log=log) as process,
    ):
        import torch

        import moetune
        from moetune.ops import reference
        from moetune.runtime import active

        torch.manual_seed(0)
        hidden, w_up, w_down = (
            (torch.randn(size, device="cuda") / 8).bfloat16()
            for size in ((32, 512), (8, 1024, 512), (8, 512, 512))
        )
        weights, ids = torch.rand(32, 8, device="cuda").topk(2)
        layer = hidden, w_up, w_down, weights, ids

        def match():
            return moetune.explain(w_down, top_k=2, tokens=32).match

        def is_settled():
            misses = service.http.get("/v1/misses").json()["misses"]
            failed = process.poll() is not None or any(miss["error"] for miss in misses)
            return failed or match() == "exact"

        try:
            moetune.configure(service.url)
            assert match() == "default"
            before = moetune.fused_experts(*layer)
            eventually(is_settled, 120)
            assert match() == "exact", log.read_text()
            after = moetune.fused_experts(*layer)
        finally:
            active.replace(None)
    for output in (before, after):
        error = reference.output_error(output, reference.fused_experts(*layer))
        assert error <= weight_format("bf16").tolerance


def test_once_takes_what_it_can_tune_and_leaves_the_rest(url, http, store, cli, monkeypatch):
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    beyond = [key(7), key(16, shape=replace(SHAPE, experts=64)), key(16)._replace(target="native")]
    http.post("/v1/misses", json=report(key(16), key(128), *beyond))
    [lease] = cli.json("worker", url, "--replay", SWEEP, "--trials", 4, "--once")["leases"]
    assert (lease["tokens"], lease["pushed"]["added"], lease["error"]) == ([16, 128], 2, None)
    assert [entry.key for entry in store.table().entries] == [key(16), key(128)]
    assert [miss["state"] for miss in http.get("/v1/misses").json()["misses"]] == ["waiting"] * 3


def test_a_lease_is_renewed_while_tuning_and_a_failure_is_reported(url, http, cli, monkeypatch):
    def slow_failure(request, store):
        time.sleep(2.5)
        assert http.get("/v1/misses").json()["misses"][0]["state"] == "leased"
        raise MoetuneError("the weights do not fit")

    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    monkeypatch.setattr(worker, "tune", slow_failure)
    http.post("/v1/misses", json=report(key(16)))
    assert cli("worker", url, "--replay", SWEEP, "--once", "--lease", "2s").code == 1
    [miss] = http.get("/v1/misses").json()["misses"]
    assert (miss["state"], miss["error"]) == ("failed", "the weights do not fit")


def test_a_result_is_pushed_when_the_service_is_back(url, http, store, cli, monkeypatch):
    post, outages = Service.post, [MoetuneError("cannot reach it")] * 2

    def flaky_post(self, path, body, retry=True):
        if path == "/v1/results" and outages:
            raise outages.pop()
        if store.snapshot_number() and path == "/v1/leases":
            raise KeyboardInterrupt
        return post(self, path, body, retry)

    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    monkeypatch.setattr(Service, "post", flaky_post)
    http.post("/v1/misses", json=report(key(16)))
    done = cli("worker", url, "--replay", SWEEP, "--trials", 4, "--poll", "0.01s")
    assert (done.code, done.err.count("replaying"), len(store.table().entries)) == (0, 1, 1)


def test_a_worker_refuses_bad_input(url, cli, monkeypatch):
    assert "MOETUNE_TOKEN" in cli.refused("worker", url, "--replay", SWEEP)
    monkeypatch.setenv("MOETUNE_TOKEN", "wrong")
    assert "401" in cli.refused("worker", url, "--replay", SWEEP)
    assert "--lease" in cli.refused("worker", url, "--lease", "0s")
    assert "GPU" in cli.refused("worker", url, "--gpu", 99)


@pytest.mark.slow
def test_a_grouped_mm_miss_is_tuned_by_a_worker_and_comes_back(url, http, cli, monkeypatch):
    import torch

    import moetune
    from moetune.kernels.checks import INTERPRETER
    from moetune.runtime import active
    from moetune.tuner.workers.processes import Zygote

    if torch.cuda.is_available():
        pytest.skip("the worker here runs in Triton's interpreter")
    host = "moetune.targets.native.binding", "tests.tuner.host_card"
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    monkeypatch.setattr("moetune.runtime.client.Client", partial(Client, refresh_s=0.1))
    monkeypatch.setattr("moetune.tuner.tune.start_zygote", lambda _: Zygote(*host))
    monkeypatch.setattr(
        worker, "gpu_ability", lambda *_: worker.Ability(INTERPRETER.name, ["native"])
    )
    a, b = torch.randn(2, 5, 32).half(), torch.randn(2, 32, 48).half()
    shape = GemmShape.of(2, 48, 32, "fp16", "GKN")
    try:
        moetune.configure(url)
        moetune.grouped_mm(a[:, :0], b)
        moetune.grouped_mm(a.float(), b.float())
        moetune.grouped_mm(a, b)
        [miss] = eventually(lambda: http.get("/v1/misses").json()["misses"])
        assert (miss["tokens"], miss["count"]) == (10, 1)
        [lease] = cli.json("worker", url, "--trials", 2, "--once")["leases"]
        assert (lease["pushed"]["added"], lease["error"]) == (1, None)
        eventually(
            lambda: active.current().resolver.resolve(INTERPRETER, shape, 10).match == "exact"
        )
        out = moetune.grouped_mm(a, b)
    finally:
        active.replace(None)
    torch.testing.assert_close(out.double(), a.double() @ b.double(), atol=2e-2, rtol=1e-2)
    assert http.get("/v1/misses").json()["total"] == 0


def test_a_stale_answer_is_revalidated_beside_its_old_finalists(
    url, http, store, cli, monkeypatch, tmp_path
):
    def under(triton):
        text = gzip.decompress(SWEEP.read_bytes()).decode().replace(",3.6.0,", f",{triton},")
        (path := tmp_path / f"{triton}.csv").write_text(text)
        return path

    def work(triton):
        options = ["--replay", under(triton), "--trials", 8, "--db", tmp_path / f"{triton}.db"]
        return cli.json("worker", url, *options, "--once")["leases"]

    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)
    http.post("/v1/misses", json=report(key(512)))
    work("3.0.0")
    [old] = store.table().entries
    query = Query.of(H100.name, SHAPE, 512, "vllm")
    client = Client(url, H100, refresh_s=0.1, start_timeout_s=30)
    try:
        assert client.table.lookup(query).stale
        client.report_miss(key(512))
        eventually(lambda: http.get("/v1/misses").json()["revalidations"])
        assert work("3.0.0") == []
        [lease] = work(installed_triton())
        assert (lease["revalidation"], lease["pushed"]["added"], lease["error"]) == (True, 1, None)
        eventually(lambda: not client.table.lookup(query).stale)
    finally:
        client.close()
    [new] = set(store.table().entries) - {old}
    assert (new.incumbent, store.run(new.run_id).settings["command"]) == (old.config, "revalidate")
    before, after = ({t.config for t in store.trials(r.run_id) if t.final} for r in (old, new))
    assert len(before & after) > 2  # more than the row and the default
    assert http.get("/v1/misses").json()["revalidations"] == []
