"""grouped_mm through the service: lookups, pushes, the dashboard and leases."""

from dataclasses import replace

from moetune.formats.records import run_to_record
from moetune.spec import GemmShape
from tests.api.services import H100, document, question, report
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
        ({"target": "sglang"}, "has no kernel for grouped_mm"),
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
