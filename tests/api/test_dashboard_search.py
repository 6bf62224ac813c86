"""The dashboard's filter, with no browser."""

import itertools

import pytest

from moetune.api.dashboard.search import Search
from moetune.errors import InputError
from moetune.spec import Origin
from moetune.table import Query, Table
from tests.samples import H100, entry, gemm, imported

ROWS = {
    "tuned": entry(512),
    "replayed": entry(16, experts=64, dtype="fp16", origin=Origin.REPLAYED),
    "file": imported(64, ffn=768),
    "fp8 file": imported(4096, ffn=768, dtype="fp8_block", device="NVIDIA H200"),
    "int8 file": imported(1, experts=8, dtype="int8_w8a16", target="sglang", variant="triton_3_5"),
    "gemm": gemm(2048),
}
TABLE = Table(ROWS.values())


def found(text, device=None):
    search = Search.parse(text, device, TABLE)
    return {name for name, row in ROWS.items() if search.rows_of([row])}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        (" , ", set(ROWS)),
        ("E=", set(ROWS)),
        ("E=12", set()),
        ("E=128,N=768", {"file", "fp8 file"}),
        ("e = 128 , F=768, h200", {"fp8 file"}),
        ("E=8,64", {"replayed", "int8 file"}),
        ("E=8, 64, vllm", {"replayed"}),
        ("E=128 H=4096 top-4", {"file", "fp8 file"}),
        ("T=100", {"file"}),
        ("T=1,1024", {"tuned", "int8 file", "gemm"}),
        ("float16", {"replayed", "file"}),
        ("dtype=fp8_w8a8", {"fp8 file"}),
        ("dtype=fp8_block,int8_w8a16", {"fp8 file", "int8 file"}),
        ("origin=replayed", {"replayed"}),
        ("imported NVIDIA H100", {"file", "int8 file"}),
        ("triton_3_5", {"int8 file"}),
        ("G=128 K=2048 GNK", {"gemm"}),
        ("E=128,N=768,device_name=NVIDIA_H100_80GB_HBM3.json", {"file"}),
        (
            "Config file not found at /configs/E=128,N=768,device_name=NVIDIA_H200,"
            "dtype=fp8_w8a8,block_shape=[128, 128].json",
            {"fp8 file"},
        ),
    ],
)
def test_what_a_filter_finds(text, names):
    assert found(text) == names


def test_a_chosen_device_is_a_whole_name():
    assert (found("", "nvidia_h200"), found("", "NVIDIA H20")) == ({"fp8 file"}, set())


@pytest.mark.parametrize(
    ("text", "words"),
    [("Q=1", "no q="), ("E=many", "'many' is no size"), ("T=4,096", "thousands"), ("E=0", "'0'")],
)
def test_a_bad_filter_is_refused_by_name(text, words):
    with pytest.raises(InputError, match=words):
        found(text)


def test_it_finds_every_row_that_a_lookup_answers_from():
    answered = set()
    sizes = (64, 128), (8, 32, 128, 1024, 8192), (2048, 4096), (768, 1024)
    for device, dtype in itertools.product(
        (H100.name, "NVIDIA H200"), ("bf16", "fp16", "fp8_block")
    ):
        for experts, tokens, hidden, ffn in itertools.product(*sizes):
            query = Query(device, experts, tokens, hidden, ffn, 8, dtype, "silu", "vllm")
            if row := TABLE.lookup(query).entry:
                text = f"E={experts},T={tokens},H={hidden},F={ffn},top-k=8,{dtype},silu,vllm"
                assert Search.parse(text, device, TABLE).rows_of([row]), text
                answered.add(row)
    assert answered >= {ROWS[name] for name in ("tuned", "replayed", "file")}
