from pathlib import Path

import pytest

import moetune
from moetune.errors import IllegalConfigError
from moetune.formats.sweep import read_sweep
from moetune.spec import Status
from moetune.spec.devices import find_device
from moetune.targets.vllm import rules

SWEEPS = sorted(Path(moetune.__file__).parent.glob("data/sweeps/*.csv.gz"))


@pytest.fixture(scope="module", params=SWEEPS, ids=lambda path: path.name)
def sweep(request):
    return read_sweep(request.param)


def is_legal(config, device, shape):
    try:
        rules.check_config(config, device, shape)
    except IllegalConfigError:
        return False
    return True


def test_pruning_keeps_the_fastest_recorded_configs_and_no_failure(sweep):
    for tokens, measured in sweep.measurements.items():
        space = set(rules.search_space(find_device(sweep.device), sweep.shape, tokens)["tile"])
        latencies = sweep.latencies_us(tokens)
        retimed = {config: m.retimed_us for config, m in measured.items() if m.retimed_us}
        for times in (latencies, retimed):
            assert set(sorted(times, key=times.get)[:5]) <= space
        assert {measured[config].status for config in space & set(measured)} == {Status.OK}


def test_a_recorded_config_is_legal_if_it_ran_and_illegal_if_memory_refused_it(sweep):
    device = find_device(sweep.device)
    for config, found in sweep.measurements[sweep.tokens[0]].items():
        # These were left out of the sweeps for their accumulators, whatever their memory.
        untried = config["BLOCK_SIZE_M"] == config["BLOCK_SIZE_N"] == 256
        if found.status == Status.OK:
            assert is_legal(config, device, sweep.shape)
        elif found.status == Status.OUT_OF_RESOURCES and not untried:
            assert not is_legal(config, device, sweep.shape)
