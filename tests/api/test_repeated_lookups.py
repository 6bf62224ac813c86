"""A lookup keeps its verdicts on a row. None may outlive the row, or reach the wrong caller."""

from dataclasses import replace

from moetune.db.backup import back_up, restore
from moetune.db.misses import MissQueue
from moetune.db.store import Store
from tests.api.services import H100, config, document, entry, eventually, key, question, report


def ask(http, **more):
    """Twice, so that the second answer rests on what the first one kept."""
    for _ in range(2):
        answer = http.get("/v1/config", params=question(**more)).raise_for_status().json()
    return answer


def served(http):
    answer = ask(http, triton="3.6.0")
    return answer["match"], answer["config"]["BLOCK_SIZE_M"], answer["stale"]


def post(http, route, *rows):
    http.post(f"/v1/{route}", json=document(*rows)).raise_for_status()


def test_the_answer_follows_a_push_a_rollback_and_a_withdrawal_at_once(http):
    old, new = entry(), entry(16, 4000.0, 32, triton="3.6.1")
    post(http, "results", old)
    assert served(http) == ("exact", 16, False)
    post(http, "results", new)
    assert served(http) == ("exact", 32, True)
    post(http, "rollback", new)
    assert served(http) == ("exact", 16, False)
    post(http, "withdraw", old)
    assert ask(http, target="vllm")["match"] == "default"


def test_the_answer_follows_a_restore_and_a_replaced_database(http, store, tmp_path):
    post(http, "results", entry())
    back_up(store.name, tmp_path / "backup.db")
    post(http, "results", entry(16, 4000.0, 32, triton="3.6.1"))
    assert served(http) == ("exact", 32, True)
    restore(tmp_path / "backup.db", store.name)
    eventually(lambda: served(http) == ("exact", 16, False), 10)

    with Store(tmp_path / "other.db") as other:
        other.offer([entry(block_m=64, triton="3.8.0")])
        back_up(other.name, tmp_path / "other-backup.db")
    for path in tmp_path.glob("service.db*"):
        path.unlink()
    restore(tmp_path / "other-backup.db", tmp_path / "service.db")
    eventually(lambda: served(http) == ("exact", 64, True), 10)


def test_a_row_is_judged_again_when_its_devices_limits_change(http, store):
    large = config(128, BLOCK_SIZE_N=256, num_warps=8, num_stages=4)
    post(http, "results", replace(entry(), config=large))
    assert ask(http)["match"] == "exact"
    store.offer([], devices=[replace(H100, smem_bytes=64 * 1024)])
    eventually(lambda: "is not usable" in ask(http)["reason"], 10)


def test_callers_that_take_turns_get_their_own_verdicts_and_each_stale_one_counts(http, store):
    post(http, "results", entry())
    for _ in range(3):
        assert [ask(http, triton=v)["stale"] for v in ("3.6.0", "3.8.0")] == [False, True]
    queue = MissQueue(store, lambda key: True)
    eventually(lambda: [one.requests for one in queue.revalidations()] == [6], 10)


def test_a_key_that_was_answered_is_a_miss_again_once_its_row_is_withdrawn(http):
    post(http, "results", entry())
    assert ask(http)["match"] == "exact"
    post(http, "withdraw", entry())
    http.post("/v1/misses", json=report(key())).raise_for_status()
    assert http.get("/v1/misses").json()["total"] == 1
