import io
import zipfile
from dataclasses import replace

import pytest

from tests.api.services import H100, H200, document, entry


def row(target, device=H100.name, **changes):
    usual = entry(device=device)
    return replace(usual, key=usual.key._replace(target=target, **changes))


def unpacked(response):
    with zipfile.ZipFile(io.BytesIO(response.raise_for_status().content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_it_holds_the_files_that_export_writes(http, store, cli, tmp_path, engine):
    rows = [row(engine), row(engine, ffn=512), row(engine, H200.name), row(engine, experts=64)]
    http.post("/v1/results", json=document(*rows)).raise_for_status()
    out = tmp_path / "out"
    flags = ["--device", H100.name, "--experts", 128, "--db", store.name]
    cli.json("export", "--format", engine, "--out", out, *flags)
    written = {str(path.relative_to(out)): path.read_bytes() for path in out.rglob("*.json")}

    got = http.get("/v1/table", params={"format": engine, "device": H100.name, "experts": 128})
    assert (unpacked(got), len(written)) == (written, 2)
    assert f'"moetune-{engine}-NVIDIA_H100_80GB_HBM3.zip"' in got.headers["content-disposition"]


def test_two_layers_with_one_file_name_are_refused_until_one_is_chosen(http):
    http.post("/v1/results", json=document(row("vllm"), row("vllm", top_k=4)))
    refused = http.get("/v1/table?format=vllm")
    assert (refused.status_code, "top_k=4, or top_k=8" in refused.text) == (422, True)
    assert len(unpacked(http.get("/v1/table?format=vllm&top_k=4&dtype=bfloat16&routing="))) == 1


def test_bad_questions_are_named(http):
    http.post("/v1/results", json=document(row("vllm")))
    for query, status, words in [
        ("format=sglang", 422, "nothing to export"),
        ("format=vllm&experts=3", 422, "nothing to export"),
        ("format=vllm&experts=many", 422, "experts"),
        ("format=xml", 422, "format must be one of"),
        ("format=vllm&device=Voodoo", 404, "unknown device"),
    ]:
        response = http.get(f"/v1/table?{query}")
        assert (response.status_code, words in response.text) == (status, True), query
