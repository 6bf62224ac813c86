"""grouped_mm through the service: lookups, pushes, the dashboard, and from a miss to a result."""

from dataclasses import replace
from functools import partial

import pytest

from moetune.fleet import worker
from moetune.formats.records import run_to_record
from moetune.runtime.client import Client
from moetune.spec import GemmShape
from tests.api.services import H100, TOKEN, document, eventually, key, question, report
from tests.samples import entry, gemm, gemm_config, run


def test_pushed_rows_answer_only_those_who_name_the_op(http):
    before = http.get("/v1/config", params=question(512)).json()
    row = gemm(stages=4, layout="GKN")
    tuned = replace(run(shape=row.key.shape), target="native")
    body = document(gemm(), row) | {"run": run_to_record(tuned)}
    assert http.post("/v1/results", json=body).json()["added"] == 2
    assert http.get("/v1/config", params=question(512)).json() == before
    for variant, stages in (("", 2), ("GNK", 2), ("GKN", 4)):
        found = http.get("/v1/config", params=question(512, op="grouped_mm", variant=variant))
        assert (found.json()["match"], found.json()["config"]) == ("exact", gemm_config(stages))
    refused = http.get("/v1/config", params=question(512, op="grouped_mm", variant="NK"))
    assert (refused.status_code, "gnk, gkn" in refused.text) == (422, True)

    [shown] = http.get("/dashboard/overview", params={"search": "N=1024 GKN"}).json()["layers"]
    view = http.get("/dashboard/layer", params=shown["layer"]).json()
    assert (view["best"][0]["config"], view["runs"][0]["id"]) == (row.config, tuned.id)
    twin = http.get("/dashboard/layer", params=shown["layer"] | {"variant": "gnk"}).json()
    assert twin["runs"] == []


def test_a_push_is_held_to_one_gemms_rules_and_floor(http):
    shape = GemmShape.of(8, 4096, 4096)
    floor_us = 2 * 16384 * 4096 * 4096 / (H100.tflops * 1e6)
    for changes, words in [
        ({"us": 0.79 * floor_us}, "below the physical floor"),
        ({"config": entry().config}, "not a GEMM's config"),
        ({"config": gemm_config(block_m=17)}, "block_m"),
        ({"variant": ""}, "gnk, gkn"),
        ({"target": "sglang"}, "has no kernel for grouped_mm target"),
    ]:
        refused = http.post("/v1/results", json=document(gemm(16384, shape=shape, **changes)))
        assert (refused.status_code, words in refused.json()["detail"]) == (422, True), changes
    plausible = document(gemm(16384, shape=shape, us=0.81 * floor_us))
    assert http.post("/v1/results", json=plausible).json()["added"] == 1


def test_only_a_worker_that_names_the_op_leases_its_misses(http):
    missed = gemm(layout="GKN").key
    assert http.post("/v1/misses", json=report(missed)).json() == {"queued": 1}
    assert http.post("/v1/leases", json={"device": H100.name}).json()["id"] is None
    lease = http.post("/v1/leases", json={"device": H100.name, "ops": ["grouped_mm"]}).json()
    assert lease["misses"] == [missed._asdict()]


def test_a_refused_gemm_does_not_cost_the_layers_misses(url, http):
    client = Client(url, H100, token=TOKEN, refresh_s=0.1, start_timeout_s=30)
    try:
        client._misses = {gemm(variant="unknown").key: 1, key(): 1}
        [miss] = eventually(lambda: http.get("/v1/misses").json()["misses"])
    finally:
        client.close()
    assert miss["op"] == "experts"


def test_the_ops_miss_is_tuned_by_a_worker_and_comes_back(url, http, cli, monkeypatch):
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
