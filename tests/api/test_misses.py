from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from moetune.db import misses
from moetune.db.misses import MissQueue, UnknownLeaseError
from moetune.db.store import Store
from moetune.spec import Toolchain
from moetune.table import Query, Table
from tests.api.services import H100, H200, SHAPE, document, entry, eventually, key, report

OTHER = replace(SHAPE, experts=64)


class Clock:
    now = 1.7e9

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def queue(location, clock):
    with Store(location) as store:
        yield MissQueue(store, lambda key: False, clock)


def take(queue, worker="w"):
    return queue.lease(H100.name, worker, 60, lambda key: True)


def test_a_lease_is_the_devices_most_requested_layer(queue):
    queue.add([(key(16), 3), (key(1, shape=OTHER), 5), (key(1, H200.name), 99)])
    queue.add([(key(512, "nvidia_h100_80gb_hbm3"), 2), (key(520), 1), (key(16), 1)])
    assert [miss.requests for miss in queue.pending(H100.name)] == [5, 4, 2, 1]
    assert [k.tokens for k in take(queue).keys] == [16, 512]  # 512's result will do for 520
    assert take(queue).keys == [key(1, shape=OTHER)]
    assert take(queue) is None


def test_a_lease_expires_unless_renewed(queue, clock):
    queue.add([(key(), 1)])
    first = take(queue, "first")
    clock.now += 50
    queue.renew(first.id, 60)
    clock.now += 50
    assert take(queue) is None
    clock.now += 11
    assert take(queue, "second").keys == [key()]
    with pytest.raises(UnknownLeaseError):
        queue.renew(first.id, 60)
    queue.release(first.id)
    assert [(m.state, m.worker, m.attempts) for m in queue.pending()] == [("leased", "second", 2)]


def test_failures_wait_ever_longer_and_old_misses_are_forgotten(queue, clock):
    queue.add([(key(), 1)])
    for pause_s in (60, 240, 960):
        queue.release(take(queue).id, "out of memory")
        clock.now += pause_s - 1
        assert take(queue) is None
        assert [(m.state, m.error) for m in queue.pending()] == [("failed", "out of memory")]
        clock.now += 1
    clock.now += misses.FORGET_AFTER_S
    assert (queue.pending(), take(queue)) == ([], None)


def test_racing_workers_never_share_a_miss(queue):
    keys = [key(shape=replace(SHAPE, experts=experts)) for experts in range(8, 28)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: queue.add((one, 1) for one in keys), range(6)))
        assert {miss.requests for miss in queue.pending()} == {6}
        leases = list(pool.map(lambda _: take(queue), range(30)))
    assert sorted(one for lease in leases if lease for one in lease.keys) == keys


def test_a_miss_ends_however_its_result_arrives(http, store):
    def queued():
        return [miss["tokens"] for miss in http.get("/v1/misses").json()["misses"]]

    http.post("/v1/misses", json=report(key(16), key(17), key(20), key(512)))
    http.post("/v1/results", json=document(entry(16)))
    assert queued() == [20, 512]
    store.save_best(entry(512))
    eventually(lambda: queued() == [20])
    assert http.post("/v1/misses", json=report(key(16))).json() == {"queued": 0}


def test_a_full_list_refuses_new_keys_until_there_is_room(http, monkeypatch):
    monkeypatch.setattr(misses, "MAX_MISSES", 2)
    http.post("/v1/misses", json=report(key(1), key(2)))
    full = http.post("/v1/misses", json=report(key(4)))
    assert (full.status_code, full.headers["retry-after"]) == (429, "60")
    assert http.post("/v1/misses", json=report(key(2))).status_code == 200
    http.post("/v1/results", json=document(entry(1)))
    assert http.post("/v1/misses", json=report(key(4))).status_code == 200
    listed = http.get("/v1/misses").json()["misses"]
    assert [(miss["tokens"], miss["count"]) for miss in listed] == [(2, 2), (4, 1)]


def test_reports_are_checked(http):
    miss = {"device": "New GPU", "E": 8, "T": 1, "H": 64, "F": 64, "top_k": 2}
    for changes, words in [
        ({"top_k": 9}, "above the expert count"),
        ({"T": -1}, "misses.0.T"),
        ({"device": " "}, "empty"),
        ({"target": "vllm", "variant": "unordered"}, "has no unordered variant"),
        ({"routing": "ids.npy"}, "routing"),
    ]:
        response = http.post("/v1/misses", json={"misses": [miss | changes]})
        assert (response.status_code, words in response.json()["detail"]) == (422, True), changes
    assert http.post("/v1/misses", json={"misses": [miss]}).json() == {"queued": 1}


def test_a_miss_of_another_op_is_not_queued_as_an_expert_layer(http):
    miss = key()._asdict() | {"op": "grouped_mm"}
    assert http.post("/v1/misses", json={"misses": [miss]}).status_code == 422
    assert http.get("/v1/misses").json()["total"] == 0


def test_one_layers_token_counts_take_little_room_and_each_keeps_a_close_one(queue):
    for first in range(1, 10_001, 1000):
        queue.add((key(tokens), 1) for tokens in range(first, first + 1000))
    queued = queue.pending()
    counts = [miss.key.tokens for miss in queued]
    assert (len(counts) < 120, sum(miss.requests for miss in queued)) == (True, 10_000)
    assert all(any(1 / 1.1 <= t / count <= 1.1 for count in counts) for t in range(1, 10_001))


def test_a_full_device_leaves_room_for_others_up_to_the_overall_limit(queue, monkeypatch):
    monkeypatch.setattr(misses, "MAX_MISSES", 2)
    monkeypatch.setattr(misses, "MAX_QUEUED", 3)
    queue.add_revalidations([(key(tokens), Toolchain("3.8.0"), 1) for tokens in (1, 2)])
    queue.add([(key(1), 1), (key(2), 1)])
    assert queue.add([(key(1, H200.name), 1)]) == 1
    with pytest.raises(misses.QueueFullError, match="all devices"):
        queue.add([(key(2, H200.name), 1)])


def test_a_revalidation_comes_after_misses_and_is_not_repeated_at_once(queue, clock):
    def take_any():
        return queue.lease(H100.name, "w", 60, lambda key: True, lambda key, toolchain: True)

    asked = [(key(), Toolchain("3.8.0"), 9)]
    queue.add_revalidations(asked)
    queue.add([(key(shape=OTHER), 1)])
    assert take_any().toolchain is None
    queue.release(take_any().id, finished=False)
    queue.release(take_any().id)
    assert queue.revalidations() == []
    queue.add_revalidations(asked)
    assert ([one.state for one in queue.revalidations()], take_any()) == (["waiting"], None)
    clock.now += 240
    taken = [take_any(), take_any()]  # the miss's lease has expired by now
    assert [lease.toolchain for lease in taken] == [None, Toolchain("3.8.0")]


def test_a_lookups_stale_answer_is_queued_for_a_caller_that_names_its_triton(queue):
    table = Table([entry()])
    for toolchain in (Toolchain("3.6.0"), Toolchain("3.8.0"), Toolchain("3.8.0"), None):
        queue.note_stale(table.lookup(Query.of(H100.name, SHAPE, 20, "vllm"), toolchain), toolchain)
    [asked] = eventually(queue.revalidations)
    assert (asked.key, asked.toolchain, asked.requests) == (key(16), Toolchain("3.8.0"), 2)


def test_a_revalidation_goes_only_to_a_worker_with_the_askers_toolchain(http):
    http.post("/v1/results", json=document(entry()))
    asker = {"triton": "3.8.0", "kernel_revision": "new"}
    stale = [key(16)._asdict() | {"toolchain": tools} for tools in (asker, {"triton": "3.6.0"})]
    http.post("/v1/misses", json={"misses": [], "stale": stale}).raise_for_status()
    listed = http.get("/v1/misses").json()
    assert (listed["total"], listed["total_revalidations"]) == (0, 1)
    assert 'moetune_revalidations{state="waiting"} 1.0' in http.get("/metrics").text

    def lease(**more):
        return http.post(
            "/v1/leases", json={"device": H100.name, "targets": ["vllm"]} | more
        ).json()

    assert lease()["id"] is None  # as the first release asks
    for other in ({"triton": "3.6.0"}, {"kernel_revision": "old"}, {"triton": None}):
        assert lease(toolchains={"vllm": asker | other})["id"] is None
    assert lease(toolchains={"vllm": asker}, origin="replayed")["id"] is None
    taken = lease(toolchains={"vllm": asker | {"triton": "3.8.1"}})
    assert (taken["misses"], taken["revalidate"]["entries"]) == ([], document(entry())["entries"])
    http.post("/v1/results", json=document(entry(triton="3.8.0")))
    assert http.get("/v1/misses").json()["revalidations"] == []
