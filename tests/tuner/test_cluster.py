"""`tune --ray` on a real cluster of several nodes, all on this machine's loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from unittest import mock

import pytest

from moetune.errors import InputError, NoGpuError
from moetune.tuner.cluster import _run_task, join_cluster, place
from moetune.tuner.request import TuneRequest
from tests.tuner.common import SHAPE, SWEEPS

# Unless this is 0, Ray leaves the loopback, and finds its address by way of a public one.
OUTWARD = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
MIXED = {"GPU": 4, "CPU": 8, "accelerator_type:H20": 1, "accelerator_type:H200": 1}


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, as it holds sockets
        monkeypatch.setenv("RAY_TMPDIR", folder)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.setenv(OUTWARD, "0")
        utils = pytest.importorskip("ray.cluster_utils")
        monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        quick = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        head = {"num_cpus": 0, "no_monitor": True, "_system_config": quick}

        # The API server asks cloud metadata services where it runs, even with usage stats off.
        def no_api_server(node, **_):
            node._webui_url = ""

        with mock.patch("ray._private.node.Node.start_api_server", no_api_server):
            started = utils.Cluster(True, head_node_args=head, enable_token_auth=False)
        try:
            yield started
        finally:
            started.shutdown()


@pytest.mark.slow
def test_a_node_killed_in_mid_run_still_gives_the_whole_table(cluster, cli, store, tmp_path):
    doomed, h100, h200 = (
        cluster.add_node(num_gpus=1, resources={f"accelerator_type:{name}": 1})
        for name in ("H100", "H100", "H200")
    )
    flags = [word for path in SWEEPS for word in ("--replay", str(path))] + ["--trials", "20"]
    command = ["tune", "--ray", cluster.address, *flags, "--db", tmp_path / "tuner.db", "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "moetune", *command], stdout=subprocess.PIPE
    ) as run:
        try:
            deadline = time.monotonic() + 120
            while not is_working(cluster, doomed):
                assert run.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.05)
            cluster.remove_node(doomed, allow_graceful=False)
            document = json.loads(run.communicate(timeout=240)[0])
        finally:
            run.kill()
    assert run.returncode == 0
    assert len(document["results"]) == len(store.table().entries) == 15
    nodes = [(r.device.name.split()[1], r.settings["ray_node"]) for r in store.runs()]
    assert sorted(nodes) == [("H100", h100.node_id)] * 2 + [("H200", h200.node_id)]
    for run in store.runs():
        assert run.finished_at is not None
        assert sum(not trial.final for trial in store.trials(run.id)) == 5 * 20
    alone = cli.json("tune", "--replay", SWEEPS[2], "--trials", 20)["results"]
    assert document["runs"][2]["results"] == alone


def is_working(cluster, node):
    free = cluster.global_state.available_resources_per_node().get(node.node_id)
    return free is not None and not free.get("CPU")


def test_a_layer_goes_to_every_gpu_type_or_the_chosen_ones():
    def types(*chosen):
        return [set(task.resources) for task in place([TuneRequest(SHAPE)], chosen, MIXED)]

    assert types() == [{"GPU", "accelerator_type:H20"}, {"GPU", "accelerator_type:H200"}]
    assert types("h200") == [{"GPU", "accelerator_type:H200"}]
    with pytest.raises(InputError, match="no B200"):
        types("B200")
    with pytest.raises(NoGpuError):
        place([TuneRequest(SHAPE)], (), {"CPU": 8})


def test_a_sweep_goes_to_its_own_type_or_anywhere():
    tasks = place([TuneRequest(replay=path) for path in SWEEPS[1:]], (), MIXED)
    assert [set(task.resources) for task in tasks] == [{"CPU"}, {"CPU", "accelerator_type:H200"}]


def test_a_node_loads_a_target_that_was_named_by_its_module():
    request = TuneRequest(replay=SWEEPS[0], trials=1)
    [task] = place([request], (), MIXED, "absent_on_this_node:TARGET")
    with pytest.raises(InputError, match="absent_on_this_node:TARGET cannot be loaded"):
        _run_task(task, SWEEPS[0].read_bytes(), [])


def test_a_wrong_address_is_one_message(cli):
    pytest.importorskip("ray")
    assert "HOST:PORT" in cli.refused("tune", "--replay", SWEEPS[0], "--ray", "nowhere")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = cli("tune", "--replay", SWEEPS[0], "--ray", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert (done.code, "no Ray cluster answers" in done.err) == (1, True)


def test_a_loopback_address_keeps_ray_on_the_loopback():
    pytest.importorskip("ray")
    seen = []

    def import_ray():
        seen.append(os.environ.get(OUTWARD))
        return mock.Mock()

    with (
        socket.create_server(("127.0.0.1", 0)) as head,
        mock.patch.dict(os.environ),
        mock.patch("moetune.tuner.cluster._ray", import_ray),
    ):
        os.environ.pop(OUTWARD, None)
        with join_cluster(f"127.0.0.1:{head.getsockname()[1]}"):
            assert seen == ["0"]
