"""A card and a target that run on the CPU, inside the real worker processes.

The layer's time is a known function of its config, on a simulated clock. FAKE_GPU holds JSON:
`faults` maps an up_size to what goes wrong with it, `log` names a file of launches,
`timer_log` one of how many graphs were timed, `leak_bytes` is what each launch never frees, and
`drift`, `jitter`, `pause_s`, `started` and `revision` shape the card.
"""

import json
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from moetune.ops import reference
from moetune.spec import Device
from tests.tuner.common import DEFAULT, resident_bytes, true_us

DEVICE = Device("Fake GPU", "sm_90", 8, 2**17, 2**9, 1.0, 10.0)

state = SimpleNamespace(clock_us=0.0, broken=False, replaying=False, leaked=[])


def option(name, default=None):
    return json.loads(os.environ.get("FAKE_GPU", "{}")).get(name, default)


def default_config(shape, tokens):
    return DEFAULT


def check_shape(shape):
    pass


def bind(shape, inputs, config):
    fault = option("faults", {}).get(str(config["up_size"]))
    tokens = len(inputs.hidden)

    def call():
        out = torch.empty_like(inputs.hidden)
        if torch.are_deterministic_algorithms_enabled():  # a checked launch, not a dry run
            _launch(config, tokens, fault, inputs)
        elif fault == "refusal":
            raise TypeError("the launcher broke")
        if fault != "writes_nothing":
            out.copy_(_layer(inputs))
        if fault == "wrong" or (fault == "race" and state.replaying):
            out[-1] *= 1.1
        if fault == "scribble" and torch.are_deterministic_algorithms_enabled():
            inputs.w_down.mul_(2)
        state.clock_us += 0.01 if fault == "too_fast" else true_us(config, tokens)
        return out

    return call


def _layer(x):
    return reference.fused_experts(x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids)


def _launch(config, tokens, fault, inputs):
    state.leaked.append(b"x" * option("leak_bytes", 0))
    if option("log"):
        gpu = os.environ["CUDA_VISIBLE_DEVICES"]
        record = {"pid": os.getpid(), "gpu": gpu, "tokens": tokens, "config": dict(config)}
        with Path(option("log")).open("a") as log:
            record |= {"ids": inputs.topk_ids.tolist(), "resident_bytes": resident_bytes()}
            print(json.dumps(record), file=log)
    time.sleep(option("pause_s", 0))
    state.broken |= fault == "illegal_access"
    if state.broken:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")
    state.broken |= fault == "time_bomb"
    if fault == "abort":
        os.abort()
    if fault == "hang":
        time.sleep(3600)
    if fault == "out_of_memory":
        raise torch.OutOfMemoryError("CUDA out of memory")


class Card:
    device, place, driver = DEVICE, torch.device("cpu"), "1.0"

    def __init__(self):
        self._random, self._slowdown = random.Random(os.getpid()), 1.0

    @staticmethod
    def count():
        return 2

    @staticmethod
    def started():
        return option("started", False)

    def synchronize(self):
        pass

    def capture(self, calls):
        start_us = state.clock_us
        output = [call() for call in calls][-1]

        def replay():
            state.replaying = True
            output.copy_(calls[-1]())
            state.replaying = False

        return SimpleNamespace(output=output, replay=replay, us=state.clock_us - start_us)

    def time_us(self, graphs):
        if option("timer_log"):
            with Path(option("timer_log")).open("a") as log:
                print(len(graphs), file=log)
        times_us = []
        for graph in graphs:
            self._slowdown *= 1 + option("drift", 0)
            jitter = 1 + self._random.gauss(0, option("jitter", 0))
            times_us.append(graph.us * self._slowdown * jitter)
        return times_us

    def warnings(self):
        return option("warnings", [])
