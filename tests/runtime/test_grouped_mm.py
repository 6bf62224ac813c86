"""Which config `moetune.grouped_mm` launches, and that its answer is right."""

import pytest
import torch

import moetune
from moetune.errors import InputError
from moetune.formats.tables import write_table
from moetune.kernels import checks, grouped_mm
from moetune.runtime import active, shipped
from moetune.spec import GemmShape
from moetune.table import Table
from moetune.targets.native.config import GemmConfig
from moetune.targets.native.defaults import default_gemm
from moetune.weights import FP16, FP32
from tests.runtime.layers import PLACE
from tests.samples import gemm, gemm_config

G, N, K = 4, 32, 64


def row(rows, stages, layout="GNK", **changes):
    shape = GemmShape.of(G, N, K, "fp16", layout)
    return gemm(rows, stages, shape=shape, device=checks.current_device(), **changes)


def stored(stages):
    return GemmConfig(**gemm_config(stages))


def default(rows, weights=FP16):
    return default_gemm(checks.current_device(), G, rows, N, K, weights)


@pytest.fixture
def source(tmp_path, monkeypatch):
    def write(*entries):
        write_table(Table(entries), tmp_path / "t.json")
        monkeypatch.setenv("MOETUNE_SOURCE", str(tmp_path / "t.json"))
        return tmp_path / "t.json"

    return write


@pytest.fixture
def multiply(monkeypatch):
    """Runs the op on groups of these sizes, checks it, and gives the config that was launched."""
    configs, launch = [], grouped_mm.grouped_mm

    def record(*args):
        configs.append(args[3])
        return launch(*args)

    def run(sizes, layout="GNK", dtype=torch.float16, batched=False):
        torch.manual_seed(0)
        a = torch.randn(sum(sizes), K, device=PLACE, dtype=dtype)
        b = torch.randn(G, K, N, device=PLACE, dtype=dtype) / 8
        b = b.mT.contiguous().mT if layout == "GNK" else b
        offs = torch.tensor(sizes, device=PLACE).cumsum(0).int()
        out = moetune.grouped_mm(*((a.view(G, -1, K), b) if batched else (a, b, offs)))
        expected = torch.cat(
            [x.double() @ w.double() for x, w in zip(a.split(sizes), b, strict=True)]
        )
        torch.testing.assert_close(out.view(-1, N).double(), expected, atol=1e-2, rtol=1e-2)
        return configs.pop()

    monkeypatch.setattr(grouped_mm, "grouped_mm", record)
    return run


def test_each_layout_takes_its_own_row(source, multiply):
    source(row(32, 2), row(32, 4, "GKN"), row(20, 3, config=gemm_config(block_m=17)))
    assert multiply([8] * G, batched=True) == stored(2)
    assert multiply([8] * G, "GKN", batched=True) == stored(4)
    assert multiply([1, 0, 17, 2]) == stored(2)
    assert multiply([1, 0, 0, 2], "GKN") == default(3)
    assert multiply([8] * G, dtype=torch.float32) == default(32, FP32)


def test_the_snapshot_and_then_the_shipped_table_stand_in(source, multiply, monkeypatch):
    monkeypatch.setattr(shipped, "LAYERS", {"tiny": row(1, 2).key.shape})
    path = source(row(8, 2))
    monkeypatch.setattr("moetune.table.shipped.FOLDER", path.parent)
    list(shipped.write_shipped(Table([row(8, 3), row(64, 4)]), path.parent))
    shipped.shipped_table.cache_clear()
    try:
        moetune.configure(path)
        path.write_text("damaged")
        moetune.configure(path)
        assert [multiply([2] * G), multiply([16] * G)] == [stored(2), stored(4)]
    finally:
        shipped.shipped_table.cache_clear()


def test_a_capture_reads_nothing_and_a_warm_call_looks_nothing_up(source, monkeypatch):
    source(row(8, 2))
    b = torch.empty(G, N, K, device=PLACE, dtype=torch.float16).mT

    def resolve(capturing):
        monkeypatch.setattr(active, "_capturing", lambda tensor: capturing)
        return GemmConfig(**active.current().gemm_config_for(b, 8))

    assert [resolve(True), resolve(False)] == [default(8), stored(2)]
    monkeypatch.setattr(active.current(), "resolver", None)
    assert resolve(False) == stored(2)
    active.current()._forget()
    assert resolve(True) == stored(2)
    monkeypatch.undo()


@pytest.mark.parametrize(("m", "n", "k"), [(0, N, K), (2, 0, K), (2, N, 0)])
def test_empty_sizes(m, n, k):
    a, b = (torch.ones(G, *size, device=PLACE, dtype=torch.float16) for size in ((m, k), (k, n)))
    assert torch.equal(moetune.grouped_mm(a, b), a.new_zeros(G, m, n))


def test_bad_weights_are_named():
    a = torch.ones(G, 2, K, device=PLACE, dtype=torch.float16)
    with pytest.raises(InputError, match="b must be"):
        moetune.grouped_mm(a, a.mT.int())
    with pytest.raises(InputError, match="number of groups"):
        moetune.grouped_mm(a, a[:1].mT.expand(5000, -1, -1))
