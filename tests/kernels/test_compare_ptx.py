"""What benchmarks/compare_ptx.py takes for the same code decides which rows stay fresh."""

import runpy

import pytest

from tests.kernels.offline import ROOT

normalised = runpy.run_path(str(ROOT / "benchmarks" / "compare_ptx.py"))["normalised"]

LOAD = "mov.u32 %r1, 0;\nmov.u32 %r2, 0;\nld.global.v2.f32 {%r1, %r2}, [%rd1];"
ADD = "add.f32 %r3, %r1, %r2;"
MULTIPLY = "mul.f32 %r4, %r1, %r1;"
BARRIER = "bar.sync 0;"
STORE = "st.global.v2.f32 [%rd1], {%r3, %r4};"
CODE = "\n".join([LOAD, ADD, MULTIPLY, BARRIER, STORE])


def test_comments_register_numbers_and_the_order_of_arithmetic_do_not_count():
    other = "\n\t".join(["// a comment", LOAD, MULTIPLY, ADD, BARRIER, STORE])
    assert normalised(other.replace("%r", "%r7").replace("%r7d", "%rd")) == normalised(CODE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("add.f32", "sub.f32"),
        ("%r4, %r1, %r1", "%r4, %r1, %r2"),
        ("{%r3, %r4}", "{%r4, %r3}"),
        (f"{MULTIPLY}\n{BARRIER}", f"{BARRIER}\n{MULTIPLY}"),
        (BARRIER, ""),
    ],
)
def test_other_values_and_moves_across_a_barrier_count(old, new):
    assert normalised(CODE.replace(old, new)) != normalised(CODE)
