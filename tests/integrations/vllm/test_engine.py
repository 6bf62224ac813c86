"""Real vLLM engines with and without the plug-in. They share the GPU, and need about 30 GB."""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moetune.bench.seeded_model import QWEN3_30B_A3B, model_config
from moetune.db.store import Store
from moetune.kernels.checks import current_device
from moetune.spec import Config, Entry, Key, Origin, Shape
from moetune.targets import get_target
from tests.api.services import TOKEN, command, eventually, serving
from tests.integrations.vllm.probes import Probe, needs_installed_vllm
from tests.targets.engine.tables import row

pytestmark = [pytest.mark.gpu, needs_installed_vllm]

OURS = {"moetune.integrations.vllm.experts.MoetuneExperts": 2}
TOKENS = {"vocab_size": 256, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
QWEN = QWEN3_30B_A3B | TOKENS
SMALL = QWEN | {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
SMALL_SHAPE = Shape(16, 4, 2048, 256)
GLM = SMALL | {
    "architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe",
    "n_routed_experts": 16,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 0,
}
EAGER = {"enforce_eager": True, "max_num_batched_tokens": 256, "max_model_len": 256}
GRAPHS = {
    "compilation_config": {
        "mode": 0,
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "cudagraph_capture_sizes": [1, 16],
    }
}
SHORT, LONG = [3, 7, 16, 33, 50, 77, 100, 129, 190, 250], [513, 1000, 3001]
# Each model, whether it runs up to the server's usual limit, and the tolerance of its logits.
MODELS = {
    "bf16": (model_config(QWEN, "bf16", 2), True, 0.02),
    "fp8": (model_config(QWEN, "fp8_block", 2), True, 0.1),
    "fp8_refined": (
        model_config(SMALL | {"moe_intermediate_size": 192}, "fp8_block", 2),
        False,
        0.1,
    ),
    "shared_and_scaled": (model_config(GLM, "bf16", 2), False, 0.02),
}


def start(folder, model, options, lengths=SHORT, job=(), **variables):
    job = {"model": model, "options": options, "lengths": lengths, **dict(job)}
    return Probe("engine_probe.py", folder, json.dumps(job), **variables)


def start_pair(folder, model, full_size):
    lengths = SHORT + LONG if full_size else SHORT
    theirs = start(folder / "theirs", model, {"enforce_eager": True}, lengths)
    options, job = GRAPHS if full_size else EAGER, {"every_batch": True}
    return start(folder / "ours", model, options, lengths, job, MOETUNE_PLUGIN="kernels"), theirs


def start_with_stored_row(folder):
    folder.mkdir()
    key = Key.of(current_device().name, SMALL_SHAPE, 100, "vllm")
    with Store(folder / "rows.db") as store:
        store.offer([Entry(key, Config(row(7)), Origin.MEASURED, 1e4)])
    variables = {"MOETUNE_PLUGIN": "tables", "MOETUNE_SOURCE": str(folder / "rows.db")}
    options = EAGER | {"moe_backend": "triton"}
    return start(folder / "engine", model_config(SMALL, "bf16", 2), options, [3, 100], **variables)


def close_the_loop(folder):
    """An engine reports misses, a worker tunes them, and the engine starts again."""
    folder.mkdir()
    model = model_config(SMALL, "bf16", 2)
    with serving(folder / "service.db", folder) as service:
        variables = {"MOETUNE_SOURCE": service.url, "MOETUNE_TOKEN": TOKEN}
        variables |= {"MOETUNE_PLUGIN": "kernels", "MOETUNE_CACHE_DIR": str(folder / "cache")}

        def missed():
            return {miss["tokens"] for miss in service.http.get("/v1/misses").json()["misses"]}

        first = start(folder / "first", model, EAGER, [100], {"linger_s": 6}, **variables)
        before = first.result()
        eventually(lambda: 100 in missed(), 10)
        log, limits = (
            folder / "worker.log",
            ("--target", "native", "--budget", "45s", "--trials", 4),
        )
        with command("worker", service.url, "--once", *limits, log=log) as worker:
            worker.communicate(timeout=300)
        asked = {"device": before["device"], "E": 16, "T": 100, "H": 2048, "F": 256, "top_k": 4}
        answer = service.http.get("/v1/config", params=asked | {"target": "native"}).json()
        assert answer["match"] == "exact", log.read_text()
        after = start(
            folder / "second", model, EAGER, [100], {"explain": 100}, **variables
        ).result()
        return before, answer, after, service.url


@pytest.fixture(scope="module")
def engines(tmp_path_factory):
    """All start at once, since starting takes far longer than the checks."""
    folder = tmp_path_factory.mktemp("engines")
    with ThreadPoolExecutor(1) as thread:
        loop = thread.submit(close_the_loop, folder / "loop")
        pairs = {name: start_pair(folder / name, *MODELS[name][:2]) for name in MODELS}
        tables = start_with_stored_row(folder / "tables")
        yield pairs | {"loop": loop, "tables": tables}
        for probe in [tables, *(probe for pair in pairs.values() for probe in pair)]:
            probe.stop()


def median_error(found, expected, step):
    """Between the logits of prompts that went alike so far. A rounding can change a route."""
    errors = []
    for one, other in zip(found, expected, strict=True):
        if step == 0 or one["token"] == other["token"]:
            logits = torch.tensor([one["steps"][step], other["steps"][step]])
            logits -= logits.mean(1, keepdim=True)
            errors.append(float((logits[0] - logits[1]).norm() / logits[1].norm()))
    return statistics.median(errors)


def assert_logits_match(engines, name, tolerance):
    ours, theirs = (probe.result() for probe in engines[name])
    errors = [median_error(ours["logits"], theirs["logits"], step) for step in (0, 1)]
    stake = median_error(theirs["logits_without_experts"], theirs["logits"], 0)
    print(f"{name}: prefill and decode errors {errors}, {stake:.2f} with no experts")
    print(f"  against {theirs['experts']}; warm-up {ours['warm_up_s']} s")
    assert ours["experts"] == OURS and not OURS.keys() & theirs["experts"].keys()
    assert all(error < tolerance for error in errors)
    assert stake > 0.25  # or a match would mean little


@pytest.mark.parametrize("name", MODELS)
def test_logits_match_those_without_the_plugin(engines, name):
    assert_logits_match(engines, name, MODELS[name][2])


@pytest.mark.parametrize("name", MODELS)
def test_nothing_of_ours_compiles_after_start_up(engines, name):
    ours = engines[name][0].result()
    assert ours["largest_batch"] == (8192 if MODELS[name][1] else 256)
    assert [kernel for kernel in ours["compiled"] if kernel.startswith("moetune")] == []


def test_only_an_engine_with_the_plugin_logs_its_line(engines):
    ours, theirs = engines["bf16"]
    ours.result(), theirs.result()
    line = "2 of 2 MoE layers use moetune's kernels; took model.layers.[0-1].mlp.experts (bf16)"
    assert ours.log.count(line) == 1
    assert "MoE layers use" not in theirs.log


def test_the_engines_own_kernel_runs_a_stored_row(engines):
    configs = engines["tables"].result()["watched"]["configs"]
    assert configs["100"] == row(7) != configs["3"]
    assert "2 of 2 MoE layers use rows from" in engines["tables"].log


def test_a_restarted_engine_runs_what_a_worker_tuned_for_its_miss(engines):
    before, answer, after, url = engines["loop"].result()
    print("before", before["watched"]["configs"]["100"], "\ntuned", answer["config"])

    def whole(config):
        return get_target("native").complete(SMALL_SHAPE, Config(config))

    assert after["explained"] == ["exact", url]
    assert whole(after["watched"]["configs"]["100"]) == whole(answer["config"])
    assert median_error(after["logits"], before["logits"], 0) < 0.02
