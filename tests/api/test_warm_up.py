import httpx

from moetune.api import warm_up
from moetune.api.app import create_app
from moetune.table import Table
from moetune.targets import get_target
from tests.api.services import config, entry, question


def test_each_config_is_judged_once_and_only_so_many_are(monkeypatch):
    judged = []
    monkeypatch.setattr(get_target("vllm"), "check_config", lambda one, *_: judged.append(one))
    table = Table(entry(tokens, block_m=16 << tokens % 3) for tokens in range(1, 30))
    warm_up.warm_up(table)
    assert sorted(one["BLOCK_SIZE_M"] for one in judged) == [16, 32, 64]
    judged.clear()
    monkeypatch.setattr(warm_up, "MAX_CONFIGS", 2)
    warm_up.warm_up(table)
    assert len(judged) == 2


def test_a_row_on_which_its_target_fails_does_not_stop_the_service(store, start, monkeypatch):
    def check_config(one, device, shape):
        if one == config(32):
            raise RuntimeError("a fault in the target")

    store.offer([entry(16), entry(512, block_m=32)])
    monkeypatch.setattr(get_target("vllm"), "check_config", check_config)
    answer = httpx.get(f"{start(create_app(store))}/v1/config", params=question(16))
    assert answer.json()["config"] == config(16)
