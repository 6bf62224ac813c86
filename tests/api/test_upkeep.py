"""The commands against a service's URL, and a service whose database changes under it."""

import json
from dataclasses import replace

import pytest
from starlette.responses import RedirectResponse

from moetune.db.backup import back_up, restore
from moetune.db.store import Store
from moetune.fleet.push import check_push
from moetune.fleet.service import RefusedError
from moetune.runtime.resolver import Resolver
from moetune.spec import Toolchain, UnorderedShape
from moetune.table.shipped import shipped_table
from tests.api.services import (
    H100,
    SHAPE,
    SWEEP,
    TOKEN,
    config,
    document,
    entry,
    eventually,
    question,
    report,
)
from tests.samples import FLAGS, run

LAYER = [*FLAGS, "--device", H100.name]


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("MOETUNE_TOKEN", TOKEN)


def push(http, *rows):
    return http.post("/v1/results", json=document(*rows))


def ask(http, **more):
    return http.get("/v1/config", params=question(**more)).json()


def test_reading_commands_say_of_a_url_what_they_say_of_its_database(
    cli, http, url, store, monkeypatch
):
    store.start_run(run())
    for row in (entry(), entry(16, 4000.0, 32), entry(16, 9000.0, 64, triton="3.8.0")):
        push(http, row)
    monkeypatch.delenv("MOETUNE_TOKEN")
    for command in (
        ["list"],
        ["list", "--history", "--experts", 128],
        ["list", "--runs"],
        ["list", "--triton", "3.8"],
        ["lookup", *FLAGS, "--tokens", 20, "--triton", "3.8.0"],
        ["diff"],
        ["export", "--out", "-", "--triton", "3.6"],
    ):
        assert cli.json(*command, "--db", url) == cli.json(*command, "--db", store.name), command
    assert len(cli.json("diff", f"{url}?snapshot=2", url)["added"]) == 1
    assert "no snapshot 99" in cli.refused("list", "--db", f"{url}?snapshot=99")
    assert "unknown device" in cli.refused("list", "--device", "Voodoo", "--db", url)
    assert "MOETUNE_TOKEN" in cli.refused("withdraw", "--all", "--db", url)
    assert "needs a database" in cli.refused("backup", "unwritten.db", "--db", url)


def test_rollback_withdraw_and_allow_through_the_service(cli, http, url):
    rows = entry(), entry(16, 4000.0, 32)
    for row in rows:
        push(http, row)
    [change] = cli.json("rollback", *LAYER, "--db", url)["rolled_back"]
    assert change["new"]["config"] == ask(http)["config"] == config(16)
    assert len(cli.json("withdraw", *LAYER, "--db", url)["withdrawn"]) == 1
    assert [push(http, replace(row, created_at=1.71e9)).json()["kept"] for row in rows] == [1, 1]
    assert ask(http, target="vllm")["match"] == "default"
    past = cli.json("list", "--history", "--db", url)["entries"]
    assert {(row["fate"], row["barred"]) for row in past} == {
        ("withdrawn", True),
        ("rolled back", True),
    }
    assert len(cli.json("allow", *LAYER, "--db", url)["allowed"]) == 2
    assert ask(http)["config"] == config(32)


def test_the_command_the_service_and_the_ops_agree_on_shipped_rows(cli, http, url, store, tmp_path):
    def answers(shape=SHAPE):
        flags, more = ["--unordered"] * shape.unordered, {"variant": shape.variant}
        printed = cli.json(
            "lookup", *LAYER, "--top-k", 8, "--tokens", 16, *flags, "--db", store.name
        )
        assert printed == ask(http, top_k=8, **more)
        cli.json("export", "--out", file := tmp_path / "table.json", "--db", store.name)
        for source in (store.name, str(file)):
            found = Resolver.read_once(source, H100).resolve(H100, shape, 16)
            assert (found.match, found.reason) == (printed["match"], printed["reason"])
            assert found.miss is not None
        return printed

    [row] = [
        r
        for r in shipped_table(H100.name).entries
        if r.key[1:7] == (128, 16, 2048, 1024, 8, "bf16")
    ]
    first = answers()
    assert (first["match"], first["shipped"], first["latency_us"]) == (
        "exact",
        True,
        row.latency_us,
    )
    assert answers(UnorderedShape.like(SHAPE))["variant"] == "unordered"
    assert http.post("/v1/misses", json=report(row.key)).json()["queued"] == 1

    chosen = [*LAYER, "--tokens", 16, "--db", url]
    assert "--shipped" in cli.refused("withdraw", *chosen)
    cli.json("withdraw", "--shipped", *chosen)
    assert answers()["match"] == "nearest"
    assert cli.json("allow", *chosen)["promoted"] == 0
    assert (answers(), store.table().entries) == (first, ())


def test_a_stale_answer_asks_for_a_revalidation(http):
    push(http, entry())
    assert ask(http, triton="3.8.0")["stale"]
    [asked] = eventually(lambda: http.get("/v1/misses").json()["revalidations"], 20)
    assert (asked["tokens"], asked["toolchain"]["triton"]) == (16, "3.8.0")


def test_revalidate_pushes_and_then_has_nothing_to_do(cli, url, store, tmp_path):
    cli.json("tune", "--replay", SWEEP, "--tokens", 16, "--trials", 4, "--db", tmp_path / "a.db")
    with Store(tmp_path / "a.db") as tuned, Store() as local:
        [row] = tuned.table().entries
        local.offer([replace(row, toolchain=Toolchain("3.0.0"))])
    done = cli.json("revalidate", "--replay", SWEEP, "--push", url)
    assert (done["revalidated"], done["pushed"][0]["added"]) == (1, 1)
    assert [new.toolchain for new in store.table().entries] == [row.toolchain]
    assert cli.json("revalidate", "--replay", SWEEP, "--push", url)["pushed"] == []


def test_a_service_refuses_without_its_database_and_follows_a_restore(http, store, tmp_path):
    push(http, entry())
    back_up(store.name, backup := tmp_path / "backup.db")
    pin = {"snapshot": push(http, entry(64)).json()["snapshot"]}
    assert len(http.get("/v1/table", params=pin).json()["entries"]) == 2
    for is_deleted in (False, True):
        if is_deleted:
            for path in tmp_path.glob("service.db*"):
                path.unlink()
            assert push(http, entry(1)).status_code == 503
            eventually(lambda: "was deleted" in http.get("/healthz").text, 20)
            assert (http.get("/healthz").status_code, ask(http)["match"]) == (503, "exact")
        restore(backup, store.name)
        eventually(lambda: http.get("/healthz").json()["snapshot"] == 1, 20)
        assert push(http, entry(256)).json()["added"] == 1
        assert [row["tokens"] for row in http.get("/v1/table").json()["entries"]] == [16, 256]
        assert http.get("/v1/table", params=pin).status_code == 404
    with Store(store.name) as again:
        assert again.table().entries == (entry(), entry(256))


def test_a_redirect_is_named(start, url):
    moved = start(RedirectResponse(f"{url}/v1/results", 301), lifespan="off")
    with pytest.raises(RefusedError, match=f"redirects to {url}: "):
        check_push(moved, TOKEN)


def test_a_row_written_by_hand_replaces_that_of_every_release(cli, tmp_path):
    with Store() as store:
        store.offer([entry(), entry(triton="3.8.0")])
        table = document(entry(16, None, 64, triton=None))
        table["entries"][0]["origin"] = "imported"
        (path := tmp_path / "mine.json").write_text(json.dumps(table))
        cli.json("import", path, "--replace")
        assert {row.config for row in store.table().entries} == {config(64)}
        cli.json("withdraw", "--all")
        assert "until `moetune allow`" in cli("import", path, "--replace").err
        assert store.table().entries == ()
