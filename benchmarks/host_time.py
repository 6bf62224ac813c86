"""Host time of resolving a config, and of an eager `fused_experts` call beside vLLM's.

    python benchmarks/host_time.py [--no-vllm]

Calls are issued in short bursts from an idle GPU, so that none waits for the launch queue. With
TRITON_INTERPRET=1 and no GPU, only the resolution is timed.
"""

import argparse
import time
import timeit
from functools import partial
from statistics import median

import torch

import moetune
from moetune.errors import InputError
from moetune.kernels import checks
from moetune.ops import reference
from moetune.runtime import active
from moetune.spec import Shape
from moetune.tuner.routing import Routing
from moetune.tuner.workers.workload import Workloads

SHAPE = Shape(128, 8, 2048, 1024)
TOKENS = (1, 512, 4096)
ROUNDS, BURST = 31, 10


def resolve_us(place: str) -> float:
    one = torch.empty((), dtype=torch.float16, device=place)
    w_down, ids = one.expand(SHAPE.experts, SHAPE.hidden, SHAPE.ffn), one.expand(1, SHAPE.top_k)

    def resolve() -> object:
        return active.current().config_for(w_down, ids.shape, "silu")

    resolve()
    return median(timeit.repeat(resolve, number=1000, repeat=101)) * 1e3


def host_us(calls: dict) -> dict[str, float]:
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(BURST):
                call()
            samples[name].append((time.perf_counter() - started) * 1e6 / BURST)
    return {name: median(found) for name, found in samples.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-vllm", action="store_true")
    args = parser.parse_args()
    device, place = checks.current_device(), "cuda" if torch.cuda.is_available() else "cpu"
    print(f"{device.name}: resolving a config takes {resolve_us(place):.2f} us")
    if place == "cpu":
        return
    peers = {}
    try:
        if not args.no_vllm:
            from moetune.bench.vllm_peers import experts_function

            peers["vllm"] = experts_function
    except InputError as error:
        print(f"vllm was not run: {error}")
    workloads = Workloads(SHAPE, Routing(), 0, device, torch.device(place))
    for tokens in TOKENS:
        x, expected = workloads[tokens].calls[-1], workloads[tokens].expected
        tensors = x.hidden, x.w_up, x.w_down, x.topk_weights, x.topk_ids
        calls = {"moetune": partial(moetune.fused_experts, *tensors)}
        calls |= {name: bind(SHAPE, x) for name, bind in peers.items()}
        for name, call in calls.items():
            if reference.output_error(call(), expected) > SHAPE.weights.tolerance:
                raise SystemExit(f"the output of {name} is wrong")
        times = ", ".join(f"{name} {us:.0f} us" for name, us in host_us(calls).items())
        print(f"T={tokens}: host time of an eager call: {times}")


if __name__ == "__main__":
    main()
