"""`doctor` and `ship-tables`."""

import shlex
from dataclasses import replace
from types import SimpleNamespace

import pytest

from moetune.db.store import Store
from moetune.errors import NoGpuError
from moetune.formats.tables import read_table, write_table
from moetune.runtime import shipped
from moetune.spec import (
    DEFAULT_TOKENS,
    Entry,
    Key,
    Origin,
    Shape,
    Toolchain,
    UnorderedShape,
    devices,
)
from moetune.table import Table
from moetune.targets import get_target

CARD = devices.find_device("NVIDIA L40S")
LAYER = shipped.LAYERS["qwen3-30b-tp1"]
FLAGS = "--experts 128 --top-k 8 --hidden 2048 --ffn 768 --dtype bf16 --activation silu"


def row(tokens, shape=LAYER, **changes):
    config = get_target("native").default_config(CARD, shape, tokens)
    entry = Entry(Key.of(CARD.name, shape, tokens), config, Origin.MEASURED, 900.0)
    return replace(entry, **{"toolchain": get_target("native").toolchain()} | changes)


def save(path, *rows):
    with Store(path) as store:
        store.offer(rows, force=True)
    return path


def no_gpu():
    raise NoGpuError("this needs a GPU")


def fixes(document):
    return [problem["fix"] for problem in document["problems"]]


def test_doctor_names_what_is_stale_unusable_or_missing(cli, tmp_path):
    too_big = row(4).config | {"up_stages": 16, "up_block_k": 256}
    rows = row(1), row(2, toolchain=Toolchain("3.0.0")), row(4, config=too_big)
    db = save(tmp_path / "t.db", *rows)
    args = ("doctor", "--device", "nvidia_l40s", "--db", db, *FLAGS.split())
    found = cli.json(*args)
    assert (found["device"]["name"], found["source"]) == (CARD.name, str(db))
    assert [found["layers"][0][name] for name in ("rows", "stale", "unusable")] == [3, 1, 1]
    assert [one["match"] for one in found["lookups"][:4]] == ["exact"] * 2 + ["nearest", "default"]
    assert fixes(found) == [
        f"moetune revalidate {FLAGS} --target native --db {db}",
        f"moetune tune {FLAGS} --target native --tokens 4 --db {db}",
        f"moetune tune {FLAGS} --tokens {','.join(map(str, DEFAULT_TOKENS[1:]))} --db {db}",
    ]
    assert all(fix in cli(*args).out for fix in fixes(found))


def test_doctor_lists_an_unordered_layer_beside_the_ordered_one(cli, tmp_path):
    stale = row(2, UnorderedShape.like(LAYER), toolchain=Toolchain("3.0.0"))
    db = save(tmp_path / "t.db", row(2), stale)
    done = cli("doctor", "--device", CARD.name, "--db", db)
    assert (done.code, done.out.split().count("unordered")) == (0, 1)
    assert f"moetune revalidate {FLAGS} --unordered --target native" in done.out


def test_doctor_finds_nothing_wrong_with_a_fresh_table(cli, tmp_path):
    db = save(tmp_path / "t.db", *map(row, DEFAULT_TOKENS))
    assert "No problems" in cli("doctor", "--device", CARD.name, "--db", db, *FLAGS.split()).out


def test_doctor_without_a_gpu_looks_at_every_device(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("moetune.runtime.doctor.local_device", no_gpu)
    db = save(tmp_path / "my rows.db", row(2, toolchain=Toolchain("3.0.0")))
    monkeypatch.setenv("MOETUNE_SOURCE", str(db))
    found = cli.json("doctor")
    assert (found["device"], found["layers"][0]["stale"]) == (None, 1)
    assert shlex.split(fixes(found)[-1])[-1] == str(db)


def test_doctor_reports_a_source_that_cannot_be_read(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("MOETUNE_SOURCE", str(tmp_path / "absent.json"))
    assert "absent.json" in cli.json("doctor", "--device", CARD.name)["problems"][0]["what"]
    assert "unknown device" in cli.refused("doctor", "--device", "abacus")


@pytest.mark.parametrize(("content", "cause"), [(None, "no database"), ("junk" * 99, "damaged")])
def test_doctor_takes_a_bad_database_for_a_database(cli, tmp_path, content, cause):
    db = tmp_path / "t.db"
    if content:
        db.write_text(content)
    found = cli.json("doctor", "--device", CARD.name, "--db", db)
    assert cause in found["problems"][0]["what"]
    assert fixes(found)[-1].endswith(f"--db {db}")


@pytest.mark.parametrize(("triton", "count"), [(None, 0), ("3.0.0", 1)])
def test_doctor_says_when_the_shipped_rows_are_stale(cli, monkeypatch, triton, count):
    table = Table([row(1, toolchain=Toolchain(triton))])
    monkeypatch.setattr("moetune.runtime.doctor.shipped_table", lambda _: table)
    problems = cli.json("doctor", "--device", CARD.name)["problems"]
    assert ["stale: Triton 3.0.0" in problem["what"] for problem in problems] == [True] * count


def test_doctor_does_not_offer_to_revalidate_a_replayed_row(cli, tmp_path):
    db = save(tmp_path / "t.db", row(2, toolchain=Toolchain("3.0.0"), origin=Origin.REPLAYED))
    (fix,) = fixes(cli.json("doctor", "--device", CARD.name, "--db", db))
    assert fix.startswith("moetune tune ")


def test_the_fix_for_a_table_file_keeps_its_other_rows(cli, tmp_path):
    path = tmp_path / "table.json"
    write_table(Table([row(1), row(2, toolchain=Toolchain("3.0.0"))]), path)
    (fix,) = fixes(cli.json("doctor", "--device", CARD.name, "--db", path))
    tune, *rest = fix.split(" && ")
    assert tune.startswith("moetune tune ")
    save(None, row(2))
    for command in rest:
        cli.json(*shlex.split(command)[1:])
    assert read_table(path).for_triton().entries == (row(1), row(2))


def test_only_measured_rows_of_the_shipped_layers_ship(cli, tmp_path):
    ship = ("ship-tables", "--no-tune", "--out", tmp_path / "out", "--db")
    others = row(2, origin=Origin.REPLAYED), row(4, Shape(4, 2, 64, 32))
    assert "no measured" in cli.refused(*ship, save(tmp_path / "a.db", *others))
    cli.json(*ship, save(tmp_path / "a.db", row(1)))
    ((path, count),) = cli.json(*ship, save(tmp_path / "b.db", row(8)))["tables"].items()
    assert count == 2
    assert read_table(path).entries == (row(1), row(8))


def test_ship_tables_tunes_the_named_layers(cli, tmp_path, monkeypatch):
    def tune(request, store, progress):
        assert request.budget_s == 9
        store.save_best(row(1, request.shape))
        return SimpleNamespace(missing={})

    monkeypatch.setattr(devices, "local_device", lambda: CARD)
    monkeypatch.setattr("moetune.tuner.tune.tune", tune)
    monkeypatch.setattr("moetune.cli.ship.print_report", lambda *_: None)
    names = ("reference-128", "mixtral-8x7b-tp2")
    (path,) = cli.json("ship-tables", *names, "--budget", "9s", "--out", tmp_path)["tables"]
    assert {e.key.shape for e in read_table(path).entries} == set(map(shipped.LAYERS.get, names))
    assert "reference-128" in cli.refused("ship-tables", "llama")


@pytest.mark.parametrize("path", sorted(shipped.FOLDER.glob("*.json")), ids=lambda path: path.name)
def test_shipped_rows_were_measured_and_fit_their_device(path):
    table = read_table(path)
    (device,) = table.devices
    assert shipped.shipped_table(device.name).entries == table.entries
    for entry in table.entries:
        assert (entry.origin, entry.latency_us > 0) == (Origin.MEASURED, True)
        get_target("native").check_config(entry.config, device, entry.key.shape)
