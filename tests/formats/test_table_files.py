import csv
import gzip
import io
import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moetune.errors import InputError
from moetune.files.csv_rows import decimal, whole_number
from moetune.files.text import MAX_JSON_DEPTH, parse_json, read_text
from moetune.formats import csv_table, json_table, records
from moetune.formats.tables import MAX_TABLE_BYTES, WRITERS, read_table
from moetune.spec import Toolchain
from moetune.table import Table
from tests.samples import H100, entry, imported, run, tile, trial

TABLE = Table(
    [
        entry(2048, us=1234.5, incumbent=tile(32), incumbent_us=1 / 3, run_id="007"),
        entry(1, device="Café GPU"),
        imported(1, config=tile(USE_TMA=True, grf_mode="256"), source={"tokens": [2, 1]}),
        imported(2, config=tile(USE_TMA=1, grf_mode="256")),
    ],
    [H100],
)
CSV = "".join(csv_table.to_lines(TABLE))
ROWS = list(csv.reader(io.StringIO(CSV)))


def read(tmp_path, data):
    (tmp_path / "table").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_table(tmp_path / "table")


def same(a, b):
    # By repr, which tells true from 1.
    return (repr(a.entries), a.devices) == (repr(b.entries), b.devices)


def saved(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **dialect).writerows(rows)
    return buffer.getvalue()


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("table", [TABLE, Table()])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_round_trip(tmp_path, format, table, encoding):
    text = "".join(WRITERS[format](table)).replace("\n", "\r\n")
    assert same(read(tmp_path, text.encode(encoding)), table)


def test_the_streamed_text_is_the_document():
    assert json.loads("".join(json_table.to_lines(TABLE))) == json_table.to_document(TABLE)


def test_runs_and_trials_round_trip():
    as_sent = json.loads(
        json.dumps([records.run_to_record(run()), records.trial_to_record(trial())])
    )
    assert records.run_from_record(as_sent[0]) == run()
    assert records.TrialRecord.model_validate(as_sent[1]).read() == trial()


@pytest.mark.parametrize(
    "data",
    [
        saved(ROWS, delimiter="\t"),
        "sep=;\n" + saved(ROWS, delimiter=";").replace("1234.5", "1.234,5"),
        saved(ROWS, quoting=csv.QUOTE_ALL).replace('"2048"', '"2,048"'),
        saved([row[::-1] for row in ROWS]),
        saved([[title.upper().replace("_", " ") for title in ROWS[0]], *ROWS[1:]]),
        saved([["Our H100 tables"], [], ROWS[0], [""] * 29, *ROWS[1:], []]),
        saved([["", *row, "note"] for row in ROWS]),
        CSV + CSV,
        "[draft]\n" + CSV.replace(",vllm,", ",VLLM,").replace("NVIDIA ", "NVIDIA\u00a0"),
        gzip.compress(CSV.encode(), mtime=0),
    ],
    ids=["tabs", "German", "commas", "order", "case", "title", "extra", "twice", "pasted", "gzip"],
)
def test_csv_as_people_save_it(tmp_path, data):
    assert same(read(tmp_path, data), TABLE)


names = st.text("=+-@'\",; a1\\é|", min_size=1, max_size=8).map(str.strip).filter(bool)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(names, names)
def test_no_cell_is_a_formula_and_all_text_comes_back(device, text):
    row = entry(
        device=device, routing=text, run_id=text, toolchain=Toolchain(text), config=tile(a=text)
    )
    table = Table([row], [replace(H100, name=device)])
    written = "".join(csv_table.to_lines(table))
    for cells in csv.reader(io.StringIO(written)):
        assert not any(cell.startswith(tuple("=+-@")) for cell in cells)
    assert same(csv_table.from_text(written, "table"), table)


@pytest.mark.parametrize("field", records.entry_to_record(entry()))
@pytest.mark.parametrize("value", [[], -1, True, float("nan"), 10**400, "a\0", {"triton": []}])
def test_no_field_takes_a_malformed_value(field, value):
    if field == "source" and isinstance(value, dict):
        value = {"x": float("inf")}
    with pytest.raises(InputError):
        records.entry_from_record(records.entry_to_record(entry()) | {field: value})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        (bytes(range(256)), "not a text file"),
        ("[]", "not a moetune table"),
        (json.dumps(json_table.to_document(TABLE))[:-9], "not valid JSON"),
        (json.dumps(json_table.to_document(TABLE) | {"format_version": 2}), "upgrade moetune"),
        (json.dumps(json_table.to_document(TABLE) | {"entries": [{}]}), r"entries\[0\]: experts"),
        (CSV.replace("\n1,", "\n2,"), "upgrade moetune"),
        (CSV.replace(",128,", ",many,"), "line 2: experts must be a whole number"),
        (CSV.replace("ffn", "width"), "no header with the columns ffn"),
        (CSV[: CSV.index(",measured") - 20], "line 2"),
        (CSV[: CSV.index("1234.5") + 2], "cut short"),
        ("[" * 1_000_000, "32 levels"),
        (gzip.compress(CSV.encode(), mtime=0)[:-20], "damaged gzip"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_bad_table_is_refused_by_its_cause(tmp_path, data, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, data)


def test_the_limits_are_exact(tmp_path):
    assert parse_json("[" * MAX_JSON_DEPTH + "1" + "]" * MAX_JSON_DEPTH, "x")
    with pytest.raises(InputError, match="nested deeper"):
        parse_json("[" * (MAX_JSON_DEPTH + 1) + "]" * (MAX_JSON_DEPTH + 1), "x")
    path = tmp_path / "large"
    path.write_bytes(gzip.compress(b"a" * 1000))
    assert len(read_text(path, 1000)) == 1000
    with pytest.raises(InputError, match="limit of 999 bytes"):
        read_text(path, 999)
    with path.open("wb") as file:
        file.truncate(MAX_TABLE_BYTES + 1)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        read_table(path)


def test_numbers_that_could_mean_two_things_are_refused():
    assert [whole_number(cell, "T") for cell in ("2 048", "2.048", "2048.0")] == [2048] * 3
    assert decimal("1,234", "us", ";") == 1.234
    with pytest.raises(InputError, match="ambiguous"):
        decimal("1,234", "us", ",")
    with pytest.raises(InputError, match="ambiguous"):
        whole_number("8.000", "T")
