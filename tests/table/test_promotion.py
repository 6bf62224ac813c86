from dataclasses import replace

import pytest

from moetune.spec import Origin
from moetune.table.promotion import supersedes, wins
from tests.samples import TOOLS, entry, imported, tile

NEW_KERNEL = replace(TOOLS, kernel_revision="newer")


def test_a_win_must_exceed_the_noise():
    assert [wins(us, 100.0, 1.0) for us in (98.9, 99.0, 100.0, 102.0)] == [True] + [False] * 3


@pytest.mark.parametrize(
    ("better", "worse"),
    [
        (entry(512, 32, 98.0), entry()),
        (entry(us=200.0), entry(512, 32, origin=Origin.REPLAYED)),
        (entry(origin=Origin.REPLAYED), imported(created_at=1.5e9)),
        (imported(512, 32, created_at=1.5e9), imported()),
        (entry(512, 32, 110.0, toolchain=replace(TOOLS, triton="3.10.0")), entry(created_at=1.5e9)),
        (entry(512, 32, 110.0, toolchain=NEW_KERNEL, created_at=1.5e9), entry()),
        (entry(us=110.0, toolchain=replace(TOOLS, driver="590"), created_at=1.5e9), entry()),
        (entry(512, 32, 110.0, incumbent=tile(), incumbent_us=120.0, created_at=1.5e9), entry()),
    ],
    ids=["faster", "measured", "replayed", "later", "triton", "kernel", "re-timed", "head-to-head"],
)  # fmt: skip
def test_the_same_result_wins_in_either_order(better, worse):
    assert supersedes(better, worse)
    assert not supersedes(worse, better)


def test_a_tie_keeps_the_incumbent():
    assert not supersedes(entry(512, 32, 99.5), entry())
    assert not supersedes(entry(512, 32, 97.0, noise_us=5.0), entry())
    assert not supersedes(entry(512, 32, 90.0, incumbent=tile(), incumbent_us=90.5), entry())
