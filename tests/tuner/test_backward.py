"""The backward pass as an op: its rules, its output check, and a row from tuning to training."""

from itertools import product

import pytest
import torch

import moetune
from moetune.db.store import Store
from moetune.kernels.checks import INTERPRETER
from moetune.runtime import active, training
from moetune.spec import BackwardShape, Key, Shape
from moetune.spec.devices import CATALOGUE, find_device
from moetune.table.vocabulary import FIRST_RELEASE
from moetune.targets import get_target
from moetune.targets.native import binding
from moetune.tuner.routing import Routing
from moetune.tuner.search import Search
from moetune.tuner.workers.workload import Workloads
from tests.runtime.layers import SHAPE, Layer, entry, write
from tests.training.gradients import backward_config

NATIVE = get_target("native")
OP = "--op", "experts_backward"
QWEN = BackwardShape(128, 8, 2048, 768)


@pytest.mark.parametrize("device", CATALOGUE, ids=lambda device: device.name)
def test_every_default_and_choice_is_legal(device):
    shapes = QWEN, BackwardShape(5, 3, 63, 33, "fp16", "relu2_no_mul", variant="ep4")
    for shape, tokens in product(shapes, (1, 8192)):
        default = NATIVE.default_config(device, shape, tokens)
        whole = NATIVE.complete(shape, default)
        assert NATIVE.brief(shape, whole) == default != whole
        for choices in NATIVE.search_space(device, shape, tokens).values():
            assert whole | choices[0] == whole
            for choice in choices:
                NATIVE.check_config(whole | choice, device, shape)


def test_the_default_sampler_proposes_a_change_of_every_part():
    device = find_device("NVIDIA H100 80GB HBM3")
    base = NATIVE.complete(QWEN, NATIVE.default_config(device, QWEN, 8192))
    search = Search(NATIVE, device, QWEN, 8192, base, NATIVE.search_space(device, QWEN, 8192))
    changed = {name for config in search.propose(60) for name in base if config[name] != base[name]}
    assert {name.partition("_")[0] for name in changed} == {"dact", "dx", "dup", "ddown"}


def test_its_key_is_the_layers_but_for_the_op_and_no_released_client_is_sent_it():
    layer = Shape(16, 8, 4096, 1536).in_variant(8)
    key = Key.of("H100", BackwardShape.like(layer), 4096)
    assert key == Key.of("H100", layer, 4096)._replace(op="experts_backward")
    assert (key.shape, key.shape.ep_size) == (BackwardShape.like(layer), 8)
    assert not FIRST_RELEASE.knows(key._replace(variant=""))


@pytest.mark.skipif(torch.cuda.is_available(), reason="runs on CPU tensors")
@pytest.mark.parametrize("variant", ["", "ep2"])
def test_the_output_check_sees_each_gradient(variant, monkeypatch):
    shape = BackwardShape(3, 2, 24, 16, "fp16", variant=variant)
    work = Workloads(shape, Routing(), 0, INTERPRETER, torch.device("cpu"))[5]
    inputs, config = work.calls[-1], NATIVE.default_config(INTERPRETER, shape, 5)
    whole, gradients = inputs.new_gradients(torch.float16)
    whole.copy_(binding.bind(shape, inputs, config)())
    assert (work.why_wrong(whole), work.is_intact()) == (None, True)
    for gradient in gradients:
        gradient.neg_()
        assert "off by" in work.why_wrong(whole)
        gradient.neg_()


def test_training_runs_the_stored_row(tmp_path, monkeypatch):
    stored, used, run = backward_config("pointer"), [], training.backward
    monkeypatch.setattr(training, "backward", lambda *args: used.append(args[-1]) or run(*args))
    moetune.configure(write(tmp_path / "t.json", entry(2, stored, BackwardShape.like(SHAPE))))
    try:
        x = Layer.random(2)
        moetune.fused_experts(x.hidden.requires_grad_(), *x.args[1:]).sum().backward()
        assert x.explain().match != "exact"  # the forward pass takes no such row
    finally:
        active.replace(None)
    assert used == [stored]


@pytest.mark.slow
def test_one_command_tunes_and_stores_it(cli, on_host):
    done = cli.json("tune", *OP, "--shape", "2,1,32,16,fp16", "--tokens", 5, "--trials", 3)
    assert [result["statuses"] for result in done["results"]] == [{"ok": 3}]
    with Store() as store:
        [row] = store.table().entries
    shape = BackwardShape(2, 1, 32, 16, "fp16")
    assert (row.key.shape, row.config) == (shape, NATIVE.brief(shape, row.config))
    assert row.toolchain.kernel_revision == NATIVE.revision(shape, row.config)
    found = cli.json("lookup", *shape.as_flags().split(), "--tokens", 5, "--device", row.key.device)
    assert found["match"] == "exact"
    assert "is of experts_backward" in cli.refused("sweep", "--out", "unwritten.csv")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--shape", "2,1,128,128,fp8_block"), "the dtype of experts_backward"),
        (("--shape", "2,1,32,16", "--unordered"), "--unordered does not apply"),
        (("--shape", "2,1,32,16", "--target", "vllm"), "no kernel for experts_backward"),
        ((), "--experts"),
    ],
)
def test_what_it_cannot_tune_is_refused(cli, flags, cause):
    assert cause in cli.refused("tune", *OP, *flags)
