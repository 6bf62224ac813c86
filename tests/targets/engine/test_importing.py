import json
from urllib.parse import quote

import pytest

from moetune.db.store import Store
from moetune.formats.importing import Gathered
from moetune.spec import Origin
from tests.targets.engine.tables import ENGINES, H100, NAME, contents, load, row, save

FP8 = "E=8,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8"
ROWS = {"1": row(1), "64": row(2)}
VLLM = {
    NAME: {"triton_version": "3.5.0", "2048": row(1), "512": row(2, SPLIT_K=1), "1": row(3)},
    NAME.replace(".json", ",dtype=bf16.json"): ROWS,
    f"{FP8}.json": ROWS,
    f"{FP8},block_shape=[128,128].json": {"1": row(4, USE_TMA=True)},
    f"{FP8},block_shape=[128,128]_down.json": {"1": {"USE_TMA": False}},
    f"{FP8},block_shape=[64,64].json": ROWS,
    "E=8,N=256,device_name=NVIDIA_H200_NVL.json": ROWS,
    "E=10,N=512,device_name=Intel(R)_Arc(TM).json": {"1": {"BLOCK_SIZE_M": 8, "grf_mode": "128"}},
}
SGLANG = {
    f"configs/triton_3_1_0/{NAME}": ROWS,
    f"configs/triton_3_8_0/{NAME}": {"172860": row(5)},
    "configs/triton_3_8_0/E=128,N=704,device_name=NVIDIA_B300_SXM6_AC_down.json": ROWS,
    f"configs/triton_3_8_0/{FP8},block_shape=[128, 128].json": {"1": row(1, BLOCK_SIZE_K=256)},
    f"configs/triton_3_8_0/{FP8},per_channel_quant=True.json": ROWS,
    "configs/triton_3_4_0/E=384,N=128,device_name=,dtype=int4_w4a16_down.json": ROWS,
}


@pytest.mark.parametrize("via", [None, "json", "csv"])
def test_odd_tables_of_both_engines_come_back_the_same(cli, tmp_path, via):
    for engine, tables in {"vllm": VLLM, "sglang": SGLANG}.items():
        for name, table in tables.items():
            save(tmp_path / "in" / engine / name, table)
    report = cli.json("import", tmp_path / "in")
    assert (report["imported"], report["skipped"]) == (len(VLLM) + len(SGLANG), [])
    db = []
    if via:
        db = ["--db", tmp_path / "second.db"]
        cli.json("export", "--format", via, "--out", tmp_path / f"table.{via}")
        cli.json("import", tmp_path / f"table.{via}", *db)
    for engine in ("vllm", "sglang"):
        report = cli.json("export", "--format", engine, "--out", tmp_path / engine, *db)
        assert contents(tmp_path / engine) == contents(tmp_path / "in" / engine)
    assert any("wrong output" in warning for warning in report["warnings"])


def test_imported_rows_invent_nothing_and_answer_with_a_label(cli, tmp_path):
    cli.json("import", save(tmp_path / NAME, ROWS))
    with Store() as store:
        entries = store.table().entries
    assert {(e.origin, e.key.hidden, e.key.top_k, e.latency_us) for e in entries} == {
        (Origin.IMPORTED, None, None, None)
    }
    shape = "--experts 128 --top-k 8 --hidden 2048 --ffn 768 --tokens 64 --target vllm"
    answer = cli.json("lookup", *shape.split(), "--device", H100)
    assert (answer["config"], answer["origin"]) == (ROWS["64"], "imported")


def test_the_latest_import_of_a_name_wins_whole(cli, tmp_path):
    first = {"1": row(1), "8": row(2), "64": row(3)}
    for table in (first, {"64": row(3), "1": row(1)}, first):
        cli.json("import", save(tmp_path / "in" / NAME, table))
        cli.json("export", "--format", "vllm", "--out", tmp_path / "out")
        assert contents(tmp_path / "out") == contents(tmp_path / "in")


def test_a_folders_other_files_are_skipped_with_reasons(cli, tmp_path):
    save(tmp_path / "a" / NAME, ROWS)
    save(tmp_path / "b" / NAME, {"1": row(9)})
    save(tmp_path / f"{FP8},backend=flydsl.json", {"1": {"tile_m": 16}})
    save(tmp_path / f"{FP8}.json", {"1": row(1), "note": "fast"})
    save(tmp_path / "conv.json", ROWS)
    report = cli.json("import", tmp_path)
    reasons = " ".join(skipped["reason"] for skipped in report["skipped"])
    assert (report["imported"], len(report["skipped"])) == (1, 4)
    assert all(cause in reasons for cause in ("FlyDSL", "same name", "'note'"))


def test_a_loose_files_engine_is_inferred_or_given(tmp_path):
    def engine(name, given=None):
        found = Gathered(given and ENGINES[given].table_files)
        found.add(save(tmp_path / name, ROWS))
        return found.entries[0].key.target

    assert engine(NAME) == engine(f"sglang/{FP8},block_shape=[128,128].json") == "vllm"
    assert engine(NAME, "sglang") == engine(f"sglang/{NAME}") == "sglang"
    assert engine(f"{FP8},block_shape=[128, 128].json") == "sglang"


def test_a_table_as_people_save_it_reads_like_a_clean_one(cli, tmp_path):
    typed = {" 1": {name.swapcase(): str(value) for name, value in row(1).items()}}
    path = tmp_path / quote(NAME)
    path.write_text(json.dumps(typed, indent=1), "utf-8-sig", newline="\r\n")
    cli.json("import", path)
    cli.json("export", "--format", "vllm", "--out", tmp_path / "out")
    assert load(tmp_path / "out" / NAME) == {"1": row(1)}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        ([], "JSON object"),
        ({}, "no rows"),
        ({"0": row(1)}, "token count"),
        ({"1": row(1), "01": row(2)}, "two rows"),
        ({"1": 5}, "row 1"),
        ({"1": row(-1)}, "GROUP_SIZE_M"),
        ({"1": row(1.5)}, "GROUP_SIZE_M"),
        ({"1": row(1, USE_TMA="maybe")}, "USE_TMA"),
        ({"1": {"tile_m": 16}}, "BLOCK_SIZE_M"),
        ({str(tokens): row(1) for tokens in range(1, 514)}, "limit of 512 rows"),
        ({"1": "x" * 2**20}, "limit of 1 MiB"),
    ],
)
def test_a_bad_table_is_refused_by_cause(cli, tmp_path, table, cause):
    assert cause in cli.refused("import", save(tmp_path / NAME, table))
