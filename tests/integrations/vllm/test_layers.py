"""vLLM's real MoE layers with the plug-in: on a GPU, or else in Triton's interpreter."""

import pytest
import torch

from moetune.db.store import Store
from moetune.kernels.checks import current_device
from moetune.runtime.client import Client
from moetune.spec import Config, Entry, Key, Origin, Shape
from tests.api.services import TOKEN, eventually, serving
from tests.integrations.vllm.probes import Probe, needs_importable_vllm
from tests.targets.engine.tables import row

pytestmark = [needs_importable_vllm, pytest.mark.slow]

GPU = torch.cuda.is_available()
SHAPE = Shape(8, 2, 512, 128) if GPU else Shape(8, 2, 128, 128, "fp16")
RANK = Shape(2, 2, SHAPE.hidden, 128, SHAPE.dtype).in_variant(4)
# Each quantised format's stored row is told by its GROUP_SIZE_M.
MARKS = {
    "fp8_block": 101,
    "fp8_channel": 102,
    "fp8_tensor": 103,
    "int8_channel": 104,
    "int8_channel_a16": 105,
    "int8_g64": 106,
    "int4_g32": 107,
    "int4_g128": 108,
}
# The interpreter rounds to FP8 less well than a GPU does.
FP8_TOLERANCE = 0.1 if GPU else 0.2
TAKEN = {
    **dict.fromkeys(["plain", "fp16", "tp_rank", "ep_rank"], 0.02),
    **dict.fromkeys(["gelu", "clamped", "weights_on_input"], 0.02),
    **dict.fromkeys(["fp8", "fp8_refined", "fp8_ep_rank_clamped"], FP8_TOLERANCE),
}
LEFT = {
    "alpha": "its silu activation has an alpha or a beta",
    "clamped_gelu": "its gelu activation is clamped at 7.0",
    "fp32": "its tokens are torch.float32",
    "lora": "LoRA is on",
    "backend": "--moe-backend triton was asked for",
    "dispatch": "its tokens arrive by the flashinfer_all2allv all-to-all",
    "fp8_32": "its FP8 scales are in blocks of 32 x 32",
    "own_layer": "the model has an expert layer of its own, ModelsOwn",
    "own_method": "moetune has no kernel for the weights of Int4Method",
}


def succeeded(facts):
    assert "failure" not in facts, facts["failure"]
    return facts


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm") / "kernels"
    return Probe("layer_probe.py", folder, MOETUNE_PLUGIN="kernels").result()


@pytest.mark.parametrize("name", TAKEN)
def test_our_kernels_compute_the_layer_in_place(kernels, name):
    facts = succeeded(kernels[name])
    print(name, facts)
    assert facts["experts"] == "MoetuneExperts"
    # vLLM's weight loader branches on this name.
    assert facts["method"] == ("Fp8MoEMethod" if "fp8" in name else "UnquantizedFusedMoEMethod")
    assert facts["weights_in_place"] and facts["output_in_place"]
    errors = facts["errors"] + (facts["errors_to_engine"] if GPU else [])
    assert all(error < TAKEN[name] for error in errors)


@pytest.mark.parametrize("name", LEFT)
def test_a_layer_that_would_differ_stays_with_the_engine(kernels, name):
    assert succeeded(kernels[name])["experts"] != "MoetuneExperts"
    assert f"({LEFT[name]})" in kernels["log"][0]


def test_one_log_line_counts_the_layers(kernels):
    [line] = kernels["log"]
    assert line.startswith(f"moetune: {len(TAKEN)} of {len(TAKEN) + len(LEFT)} MoE layers use")


def test_a_data_parallel_rank_warms_up_once_for_the_tokens_of_all(kernels):
    facts = succeeded(kernels["gathered"])
    assert facts["warmed"] == [[1, 4 * facts["own"]]]


def test_a_layer_that_the_model_changes_later_stops_the_engine(kernels):
    assert "MoetuneError: the model changed an MoE layer" in kernels["changed"]["failure"]


@pytest.mark.parametrize("name", ["plain", "ep_rank", "fp8"])
def test_a_few_tokens_are_routed_by_our_first_kernel(kernels, name):
    facts = succeeded(kernels["routed"][name])
    assert facts["engine_routed"] == 0 and facts["skipped_padding"]
    assert facts["error"] < 0.02


@pytest.mark.parametrize(
    "name", ["tiled", "many_tokens", "weights_on_input", "captured", "replayed", "eplb", "sigmoid"]
)
def test_the_engine_routes_whatever_our_first_kernel_cannot(kernels, name):
    facts = succeeded(kernels["routed"][name])
    assert facts["engine_routed"] == 1
    assert facts["error"] < 0.02


def test_the_engines_switch_gives_the_batch_invariant_layer_and_keeps_its_router(kernels):
    facts = succeeded(kernels["invariant"])
    assert facts["experts"] == "MoetuneExperts" and facts["same_bits"]
    assert facts["engine_routed"] == 1
    assert facts["error"] < 0.02


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """What the layers ran with, and the misses that reached the service."""
    folder, device = tmp_path_factory.mktemp("vllm"), current_device()
    rows = {SHAPE: row(7), RANK: row(9)}
    rows |= {Shape(8, 2, SHAPE.hidden, 128, name): row(mark) for name, mark in MARKS.items()}
    with Store(folder / "service.db") as store:
        store.offer(
            Entry(Key.of(device.name, shape, 16, "vllm"), Config(config), Origin.MEASURED, 1e4)
            for shape, config in rows.items()
        )
    with serving(folder / "service.db", folder) as service:
        # Its copy on disk serves the probe, even if the service is then slow to answer.
        Client(service.url, device, start_timeout_s=60, cache_dir=folder / "cache").close()
        variables = {"MOETUNE_PLUGIN": "tables", "MOETUNE_CACHE_DIR": str(folder / "cache")}
        variables |= {"MOETUNE_SOURCE": service.url, "MOETUNE_TOKEN": TOKEN}
        facts = Probe("layer_probe.py", folder / "tables", **variables).result()
        misses = eventually(lambda: service.http.get("/v1/misses").json()["misses"])
    return facts | {"misses": misses}


def test_the_engines_kernel_runs_a_stored_row_near_its_batch_size(tables):
    exact, near, far = succeeded(tables["plain"])["rows"]
    assert exact == near == row(7)
    assert far["GROUP_SIZE_M"] != 7


def test_an_expert_parallel_rank_has_rows_of_its_own(tables):
    assert succeeded(tables["ep_rank"])["rows"][0] == row(9)


@pytest.mark.parametrize("name", ["other_top_k", "other_activation", "other"])
def test_a_layer_that_shares_only_the_engines_file_name_gets_no_row(tables, name):
    assert succeeded(tables[name])["rows"][0]["GROUP_SIZE_M"] != 7


@pytest.mark.parametrize("name", MARKS)
def test_a_quantised_layer_gets_the_row_of_its_own_format(tables, name):
    needed = {"SPLIT_K": 1} if "_g" in name else {}  # by the kernel for groups
    assert succeeded(tables["formats"][name])["row"] == row(MARKS[name]) | needed


@pytest.mark.parametrize("name", ["int4_g16", "int8_tensor"])
def test_a_format_that_is_not_tuned_keeps_the_engines_row(tables, name):
    assert succeeded(tables["formats"][name])["row"]["GROUP_SIZE_M"] not in MARKS.values()


def test_misses_reach_the_service_by_the_full_key(tables):
    found = {(miss["top_k"], miss["activation"], miss["tokens"]) for miss in tables["misses"]}
    assert {(2, "silu", 300), (4, "silu", 16), (2, "gelu", 16)} <= found
    assert (2, "silu", 16) not in found
    assert {(miss["target"], miss["hidden"]) for miss in tables["misses"]} == {
        ("vllm", SHAPE.hidden)
    }


def test_the_log_says_which_layers_do_not_use_the_triton_kernel(tables):
    [line] = tables["log"]
    assert "4 of 5 MoE layers use rows from http://127.0.0.1" in line
    assert "other (vLLM runs it with OtherExperts, not with its Triton kernel)" in line
