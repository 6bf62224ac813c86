"""Rows with values that this release does not know are kept and shown, and never used."""

import json

import pytest

from moetune.formats.records import entry_to_record
from tests.samples import entry, imported, tile

NAME = "E=128,N=1024,device_name=NVIDIA_H100_80GB_HBM3.json"
UNKNOWN = {
    "op": "attention",
    "variant": "approximate",
    "dtype": "int3_g7",
    "activation": "novel",
    "origin": "predicted",
}
LATER_ROWS = {
    "tuned": entry(512, 128),
    "imported": imported(512, 128, source={"file": NAME, "tokens": [512]}),
}


def table_file(path, *records):
    document = {"format": "moetune-table", "format_version": 1, "devices": [], "entries": records}
    path.write_text(json.dumps(document))
    return path


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("kind", LATER_ROWS)
@pytest.mark.parametrize(("field", "value"), UNKNOWN.items())
def test_an_engines_table_leaves_them_out_and_says_so(cli, tmp_path, engine, kind, field, value):
    later = entry_to_record(LATER_ROWS[kind]) | {"target": engine, field: value}
    export = ["export", "--format", engine, "--out", tmp_path / "out"]
    cli.json("import", table_file(tmp_path / "later.json", later))
    sentence = f"left out 1 row with the {field} {value!r}"
    assert sentence in cli.refused(*export)
    assert not (tmp_path / "out").exists()

    cli.json("import", table_file(tmp_path / "own.json", entry_to_record(entry(16, target=engine))))
    assert sentence in cli(*export).out
    (path,) = (tmp_path / "out").rglob("*.json")
    rows = json.loads(path.read_text())
    assert rows["16"] == tile()
    assert tile(128) not in rows.values()


@pytest.mark.parametrize("suffix", ["json", "csv"])
@pytest.mark.parametrize(("field", "value"), [*UNKNOWN.items(), ("target", "future")])
def test_the_other_commands_keep_and_show_them(cli, tmp_path, suffix, field, value):
    # Its config is one that this release's rules would refuse.
    later = entry_to_record(entry(config=tile(24, novel=1))) | {field: value}
    source = table_file(tmp_path / "later.json", later, entry_to_record(entry(16)))
    report = cli.json("import", source)
    [warning] = report["warnings"]
    assert (report["rows"]["added"], "kept 1 row with a value" in warning) == (2, True)
    assert value in cli("list", "--configs").out
    assert value in [row[field] for row in cli.json("list")["entries"]]

    cli.json("export", "--out", tmp_path / f"out.{suffix}")
    assert cli.json("diff", source, tmp_path / f"out.{suffix}")["unchanged"] == 2
    empty = table_file(tmp_path / "empty.json")
    assert value in [row[field] for row in cli.json("diff", empty)["added"]]
    assert "2 rows differ" in cli("diff", empty).out
