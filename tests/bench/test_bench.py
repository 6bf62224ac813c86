"""The benchmarks on tiny cases. Without a GPU, a stand-in card runs the calls and invents times."""

import itertools
import json
import sys
import types
from contextlib import contextmanager

import pytest
import torch

from moetune.bench import cases, contest, gpt_oss, torch_peers
from moetune.db.store import Store
from moetune.errors import MoetuneError
from moetune.kernels import checks, grouped_mm
from moetune.ops import get_op
from moetune.spec import Config, GemmShape, Shape, devices
from moetune.tuner.workers import cuda
from moetune.weights import MXFP4, weight_format
from tests.runtime.layers import SHAPE, config, entry
from tests.samples import gemm, gemm_config

LAYER = ("--shape", "4,2,64,32,fp16", "--tokens", "8")


class StandInCard:
    """The n-th graph that it captured takes 100 n microseconds."""

    device, place, driver = checks.INTERPRETER, torch.device("cpu"), None

    def __init__(self):
        self._numbers, self.turns = itertools.count(1), []

    def capture(self, calls):
        number, outputs = next(self._numbers), [call() for call in calls]
        return cuda.Graph(lambda: number, outputs[-1])

    def time_us(self, graphs):
        self.turns.append([graph.replay() for graph in graphs])
        return [100.0 * number for number in self.turns[-1]]

    def warnings(self):
        return []


@pytest.fixture
def bench(cli, monkeypatch, tmp_path):
    if not torch.cuda.is_available():
        monkeypatch.setattr(cuda, "Card", StandInCard)
        monkeypatch.setattr(devices, "local_device", lambda: checks.INTERPRETER)
    monkeypatch.setattr("moetune.tuner.workers.workload._MAX_CALLS", 1)
    monkeypatch.setattr(contest, "_MAX_CALLS", 2)
    monkeypatch.setattr(cases, "DTYPE", "bf16" if torch.cuda.is_available() else "fp16")

    def run(name, *args):
        document = cli.json("bench", name, *args, "--out", tmp_path / "out")
        assert json.loads((tmp_path / "out" / f"{name}.json").read_text()) == document
        assert (tmp_path / "out" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        return document, (tmp_path / "out" / f"{name}.txt").read_text()

    yield run
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.fixture
def vllm_rows(monkeypatch):
    """Stands in for vLLM with torch, and lists the table rows that it was given."""
    if torch.cuda.is_available():
        pytest.skip("the stand-in for vLLM does not capture into graphs")
    rows, module = [], types.ModuleType("vllm_peers")

    def experts(shape, row, inputs):
        rows.append(row)
        return lambda: torch_peers.layer(shape, inputs)

    @contextmanager
    def batch_invariance():
        rows.append("switched on")
        yield
        rows.append("switched off")

    module.experts_class, module.batch_invariance = experts, batch_invariance
    module.experts_function = lambda shape, inputs: lambda: torch_peers.layer(shape, inputs)
    monkeypatch.setitem(sys.modules, "moetune.bench.vllm_peers", module)
    return rows


def test_layer_uses_stored_rows_and_reports_ratios(bench, vllm_rows, tmp_path):
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps")
    row = Config(dict(zip((*names, "num_stages"), (16, 32, 64, 1, 4, 2), strict=True)))
    with Store(tmp_path / "t.db") as store:
        store.offer([entry(8, config()), entry(8, row, target="vllm")], force=True)
    peers = "vllm,vllm-serving,vllm-tuned,torch"
    found, text = bench("layer", *LAYER[:3], "8,40", "--db", tmp_path / "t.db", "--peers", peers)
    tuned, untuned = found["results"]
    assert (tuned["match"], tuned["config"], untuned["match"]) == ("exact", config(), "default")
    assert vllm_rows == [None, row, None]
    assert tuned["speedup"] == {"vllm": 2, "vllm-serving": 3, "vllm-tuned": 4, "torch": 5}
    assert "--target vllm" in untuned["skipped"]["vllm-tuned"]
    expected = {"geomean": (2 * 7 / 6) ** 0.5, "worst": 7 / 6, "rows": 2}
    assert found["speedup"]["vllm"] == pytest.approx(expected)
    assert tuned["TFLOPS"] == pytest.approx(2 * 16 * 64 * 96 / 100e6)
    assert "vllm-tuned was not timed on 1 rows" in text
    assert "flashinfer was not run" in text


def test_the_batch_invariant_layer_is_timed_beside_vllm_with_its_switch_on(
    bench, vllm_rows, cli, tmp_path
):
    with Store(tmp_path / "t.db") as store:
        store.offer([entry(8, config(stages=1, block_m=1))], force=True)
    found, _ = bench("layer", *LAYER, "--batch-invariant", "--db", tmp_path / "t.db")
    [row] = found["results"]
    assert row["speedup"] == {"moetune-usual": 2, "vllm-invariant": 3}
    assert row["config"]["up_block_m"] == 1 < row["invariant_config"]["up_block_m"]
    assert vllm_rows == ["switched on", None, "switched off"]
    assert cli("bench", "layer", "--batch-invariant", "--unordered").code == 2


@pytest.mark.parametrize("stored", [config(), config(stages=1, block_m=1)], ids=["tiled", "direct"])
def test_breakdown_has_every_stage(bench, tmp_path, stored):
    with Store(tmp_path / "t.db") as store:
        store.offer([entry(8, stored)], force=True)
    found, text = bench("breakdown", *LAYER, "--peers", "none", "--db", tmp_path / "t.db")
    assert found["results"][0]["match"] == "exact"
    fused, staged = found["results"][0]["stages"].values()
    assert list(fused) == ["FusedTopK", "Sched", "GEMM up", "GEMM down", "Unpermute"]
    assert list(staged) == [
        "FusedTopK", "Permute", "Sched", "GEMM up", "SiluAndMul", "GEMM down", "Unpermute",
    ]  # fmt: skip
    assert sum(stage["percent"] for stage in staged.values()) == pytest.approx(100)
    assert "SiluAndMul" in text


def test_permute(bench, monkeypatch):
    monkeypatch.setattr(cases, "PERMUTES", [(1, 64, 4, 2), (9, 64, 4, 2)])
    found, _ = bench("permute", "--peers", "torch")
    assert [row["error"] for row in found["results"]] == [{"moetune": 0, "torch": 0}] * 2


def test_block_m_counts_the_padding(bench, monkeypatch):
    every_expert = Shape(2, 2, 64, 64, "fp16")
    monkeypatch.setattr(cases, "PADDED_GEMMS", [(every_expert, 20, "uniform")])
    found, text = bench("block-m")
    assert [one["padding_percent"] for one in found["results"][0]["padded"]] == [60, 60, 220, 540]
    assert "useful TFLOPS" in text
    monkeypatch.setattr(cases, "PADDED_GEMMS", [(SHAPE, 20, "exponential")])
    assert (
        max(bench("block-m")[0]["results"][0]["error"].values()) < weight_format("fp16").tolerance
    )


@pytest.mark.parametrize("switch", ["down_compact", "down_merged", "down_held", "down_scatter"])
def test_block_m_takes_a_row_with_a_switch_that_only_layers_have(
    bench, monkeypatch, tmp_path, switch
):
    monkeypatch.setattr(cases, "PADDED_GEMMS", [(SHAPE, 8, "uniform")])
    with Store(tmp_path / "t.db") as store:
        store.offer([entry(8, config() | {switch: 1})], force=True)
    [row] = bench("block-m", "--db", tmp_path / "t.db")[0]["results"]
    assert row["match"] == "exact"
    assert row["error"]["moetune"] < SHAPE.weights.tolerance


def test_the_unordered_layer_runs_beside_the_ordered_one(bench):
    flags = "--shape", f"4,3,64,32,{cases.DTYPE}", "--tokens", 5, "--peers", "none"
    [row] = bench("layer", *flags, "--unordered")[0]["results"]
    assert list(row["latency_us"]) == ["moetune", "moetune-unordered"]


def test_an_expert_parallel_rank_counts_its_own_routes(bench):
    flags = "--shape", f"2,2,64,32,{cases.DTYPE}", "--ep", 4, "--tokens", 16, "--peers", "torch"
    [row] = bench("layer", *flags)[0]["results"]
    assert (row["E"], row["ep"], row["skipped"]) == (2, 4, {"torch": "it takes no expert map"})
    routes = row["TFLOPS"] * 1e6 * row["latency_us"]["moetune"] / (2 * 64 * 96)
    assert 2 <= routes <= 16  # about a quarter of the 32


def test_gpt_oss_layer_has_biases_and_a_clamp_and_keeps_the_profiles_routes(bench, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(MXFP4, "token_dtype", "float16")
    monkeypatch.setattr(cases, "GPT_OSS_120B", Shape(4, 2, 64, 32, "mxfp4"))
    seen, workload_like = [], gpt_oss.workload_like

    def record(shape, plain):
        seen.extend([plain.calls[-1], workload_like(shape, plain)])
        return seen[-1]

    monkeypatch.setattr(gpt_oss, "workload_like", record)
    [row] = bench("layer", "--gpt-oss", "--tokens", 6, "--peers", "none")[0]["results"]
    assert (row["E"], row["activation"], row["top_k_timed"]) == (4, "swiglu_oai", True)
    plain, work = seen
    x = work.calls[-1]
    best, ids = x.logits.float().topk(2)
    assert torch.equal(ids.sort().values, plain.topk_ids.long().sort().values)
    w_up = MXFP4.dequantize(x.w_up, x.w_up_scale)[ids]
    w_down = MXFP4.dequantize(x.w_down, x.w_down_scale)[ids]
    gate, up = (torch.einsum("tknh,th->tkn", w_up, x.hidden.float()) + x.up_bias[ids]).chunk(2, -1)
    gate = gate.clamp(max=7)
    inner = gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)
    results = torch.einsum("tkhf,tkf->tkh", w_down, inner) + x.down_bias[ids]
    expected = (best.softmax(-1)[..., None] * results).sum(1)
    torch.testing.assert_close(work.expected, expected, atol=1e-3, rtol=1e-3)


def test_each_quantised_peer_runs_or_fails_on_its_own(bench, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the stand-in for vLLM does not capture into graphs")
    built = []

    class EngineLayer:
        kernel = "StandIn"

        def __init__(self, backend, shape, inputs):
            if backend == "cutlass":
                raise RuntimeError("no such kernel")
            built.append(backend)
            self.bind = lambda x: lambda: get_op(shape.op).reference(shape, x) * 1.01

    monkeypatch.setattr(weight_format("fp8_channel"), "token_dtype", "float16")
    module = types.SimpleNamespace(EngineLayer=EngineLayer)
    monkeypatch.setitem(sys.modules, "moetune.bench.vllm_layers", module)
    flags = "--shape", "2,1,64,32,fp8_channel", "--tokens", "1,2"
    found, text = bench("layer", *flags, "--peers", "vllm-cutlass,vllm-triton,humming")
    assert built == ["triton"]  # once for both token counts
    for row in found["results"]:
        assert list(row["speedup"]) == ["vllm-triton"]
        assert row["error"]["vllm-triton"] == pytest.approx(0.01, rel=1e-3)
        assert row["vllm_kernels"] == {"vllm-triton": "StandIn"}
    assert "vllm-cutlass was not timed on 2 rows: RuntimeError: no such kernel" in text
    assert "humming was not timed on 2 rows: it is set up for int4_g32" in text


def test_grouped_mm_in_both_layouts(bench, monkeypatch):
    monkeypatch.setattr(cases, "GROUPED_GEMMS", [(2, 16, 32, 64)])
    found, _ = bench("grouped-mm", "--peers", "torch")
    ran = [(row["B"], *row["latency_us"]) for row in found["results"]]
    assert ran == [("GNK", "moetune", "torch"), ("GKN", "moetune", "torch")]


def test_grouped_mm_uses_stored_rows_and_reports_what_ran(bench, monkeypatch, tmp_path):
    monkeypatch.setattr(cases, "GROUPED_GEMMS", [(2, 16, 32, 64), (2, 256, 128, 64)])
    launched, launch = [], grouped_mm.launch_whole

    def record(problem, config, *args):
        launched.append(vars(config))
        launch(problem, config, *args)

    monkeypatch.setattr(grouped_mm, "launch_whole", record)
    device = checks.current_device()
    hopper = gemm_config(
        3, block_m=128, block_n=128, block_k=64, tma=1, persistent=1, specialized=1
    )
    with Store(tmp_path / "t.db") as store:
        for rows, n, stored in ((32, 32, gemm_config()), (512, 128, hopper)):
            shape = GemmShape.of(2, n, 64, cases.DTYPE, "GKN")
            store.save_best(gemm(rows, shape=shape, device=device, config=stored))
    found, text = bench("grouped-mm", "--peers", "none", "--db", tmp_path / "t.db")
    rows = found["results"]
    assert [row["match"] for row in rows[:3]] == ["default", "default", "exact, stale"]
    assert rows[2]["resolved"] == gemm_config()
    ran = [
        [config for config, _ in itertools.groupby(c)]
        for c in (launched, [r["config"] for r in rows])
    ]
    assert ran[0] == ran[1]
    assert "match" in text


def test_a_missing_peer_is_named(bench, monkeypatch):
    monkeypatch.delitem(sys.modules, "moetune.bench.flashinfer_peer", raising=False)
    for module in ("flashinfer", "tileops", "tileops.moe"):
        monkeypatch.setitem(sys.modules, module, None)
    found, text = bench("layer", *LAYER, "--peers", "flashinfer,tileops")
    assert found["speedup"] == {}
    assert "flashinfer was not run: not installed" in text
    assert "tileops was not run: not installed" in text


def test_wrong_output_is_never_timed_and_turns_are_shuffled():
    def compete(card, **outputs):
        contenders = {name: lambda _, n=n: lambda: 1 / n for name, n in outputs.items()}
        return contest.compete(card, contenders, [None], lambda out: abs(out - 1), 0.1)

    card = StandInCard()
    outcome = compete(card, moetune=1, right=1, wrong=2, broken=0)
    assert list(outcome.latency_us) == ["moetune", "right"]
    assert "off by 0.5" in outcome.skipped["wrong"]
    assert "ZeroDivisionError" in outcome.skipped["broken"]
    assert {tuple(turn) for turn in card.turns[1:]} == {(1, 2), (2, 1)}
    with pytest.raises(MoetuneError, match="moetune was not timed"):
        compete(card, moetune=2)


def test_output_that_goes_wrong_during_the_timing_ends_the_run():
    errors = iter([0.0, 1.0])
    with pytest.raises(MoetuneError, match="wrong after"):
        contest.compete(
            StandInCard(), {"moetune": lambda _: int}, [None], lambda _: next(errors), 0.1
        )


@pytest.mark.gpu
@pytest.mark.usefixtures("bench")
def test_a_graph_keeps_the_tensors_that_only_its_calls_hold():
    card = cuda.Card()
    call = torch.full((1024,), 3.0, device="cuda").clone
    graph = card.capture([call])
    del call
    successors = [torch.zeros(1024, device="cuda") for _ in range(8)]
    graph.replay()
    assert graph.output.tolist() == [3.0] * len(successors[0])


def test_bad_input(bench, cli, tmp_path):
    out = ("--out", tmp_path / "out")
    assert "the peers are" in cli.refused("bench", "layer", *LAYER, "--peers", "cublas", *out)
    assert "token count" in cli.refused("bench", "layer", "--tokens", "0", *out)
    assert "absent.db" in cli.refused("bench", "layer", "--db", tmp_path / "absent.db", *out)
    assert "silu" in cli.refused("bench", "breakdown", "--shape", "4,2,64,32,fp16,gelu", *out)
    assert "--ep" in cli.refused("bench", "layer", *LAYER, "--ep", "0", *out)
    assert "MXFP4" in cli.refused("bench", "layer", *LAYER, "--gpt-oss", *out)
    gelu = "--shape", "4,2,64,32,mxfp4,gelu"
    assert "own gate" in cli.refused("bench", "layer", *gelu, "--gpt-oss", *out)
    assert "no --ep" in cli.refused("bench", "breakdown", *LAYER, "--ep", "2", *out)
    assert not (tmp_path / "out").exists()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_no_gpu(cli):
    assert "needs a GPU" in cli.refused("bench", "layer")
