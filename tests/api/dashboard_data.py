"""What the dashboard's service holds in its tests. But for the replayed run, times are made up."""

import json
from dataclasses import replace

from moetune.db.misses import MissQueue
from moetune.formats.importing import Gathered
from moetune.spec import Shape, Status, Toolchain
from moetune.targets.table_owners import load_table_files
from moetune.tuner.tune import TuneRequest, tune
from tests.api.services import H100, H200, ODD_NAME, SWEEP, config, entry, key
from tests.samples import run, trial

IMPORTED_WIDTHS = range(64, 64 * 24, 64)  # with E=8 on an H200
FAILED_SHAPE = Shape(32, 4, 1024, 512)
FAILURES = {Status.COMPILE_ERROR: "ptxas: too many registers", Status.CRASH: ODD_NAME}
WITHDRAWN_SHAPE = Shape(16, 2, 1024, 512)


def fill(store, folder):
    """Returns the reports of two replayed runs of one layer."""
    reports = [tune(TuneRequest(replay=SWEEP, trials=count), store) for count in (1, 12)]
    _import_tables(store, folder)
    _add_a_history(store)
    _add_a_failed_run(store)
    misses = [(key(3**power, shape=FAILED_SHAPE), 1222 + power) for power in range(1, 13)]
    MissQueue(store, lambda _: False).add(misses)
    return reports


def _import_tables(store, folder):
    rows = {str(tokens): dict(config()) for tokens in (1, 64)}
    for ffn in IMPORTED_WIDTHS:
        tag = {"triton_version": "3.1.0"} if ffn <= 512 else {}
        (folder / f"E=8,N={ffn},device_name=NVIDIA_H200.json").write_text(json.dumps(tag | rows))
    fp8 = "E=8,N=128,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"
    (folder / fp8).write_text(json.dumps(rows))
    found = Gathered(load_table_files("vllm"))
    found.add(folder)
    store.offer(found.entries)
    sglang = found.entries[-1]
    store.offer([replace(sglang, key=sglang.key._replace(target="sglang"))])


def _add_a_history(store):
    """On an H200 at T=64: one winner replaced, one rolled back, and a canary beside the best."""
    for latency_us, block_m in ((5000.0, 16), (4000.0, 32), (3000.0, 64)):
        store.save_best(entry(64, latency_us, block_m, H200.name))
    store.rollback([key(64, H200.name)])
    store.save_best(entry(64, 7000.0, 128, H200.name, triton="9.1.0"))
    mistakes = [
        entry(256, 4500.0, 16, H200.name),
        replace(entry(), key=key(16, H200.name, WITHDRAWN_SHAPE), toolchain=Toolchain()),
    ]
    store.offer(mistakes)
    store.withdraw(mistakes)


def _add_a_failed_run(store):
    failed = replace(run("all-failed", FAILED_SHAPE, H100), finished_at=1e9 + 1)
    trials = [
        trial(number, failed.id, status=status, latency_us=None, detail=detail)
        for number, (status, detail) in enumerate(FAILURES.items())
    ]
    older = [run(f"empty-{index}", WITHDRAWN_SHAPE, H100, 1e8 + index) for index in range(9)]
    store.offer([], runs=[failed, *older], trials=trials)
