"""The Triton kernels, compiled ahead of time for real GPUs."""

import json
import sys

import pytest

from support.kernel_cases import needs_triton
from support.processes import ROOT, run

pytestmark = [needs_triton, pytest.mark.slow]

# One thread block may use this many bytes.
SHARED_MEMORY = {"sm80": 163 << 10, "sm86": 99 << 10, "sm90": 227 << 10, "sm100": 227 << 10, "gfx942": 64 << 10}
APART_FROM_THE_STREAMS = ("gate_gradient_kernel", "sum_partials_kernel", "cross_entropy_kernel")


def build(target, *shapes):
    script = ROOT / "tests/support/triton_builds.py"
    report = json.loads(run(sys.executable, script, target, *shapes, TRITON_INTERPRET=None).stdout)
    for kernels in report.values():
        assert len({kernel["name"] for kernel in kernels}) == 11
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_MEMORY[target], kernel
            assert not kernel["atomics"], kernel
    return report


@pytest.mark.parametrize(
    ("target", "shapes"),
    [
        ("sm80", ["4,1280,bfloat16,64,hc", "4,1280,bfloat16,64,single_pass"]),
        ("sm86", ["4,1280,bfloat16,64", "8,128,float32,64"]),
        ("sm100", ["4,2560,bfloat16,64", "2,100,float16,64,lite"]),
        ("gfx942", ["4,7168,bfloat16,64", "3,100,float32,64,xing"]),
    ],
    ids=["sm80", "sm86", "sm100", "gfx942"],
)
def test_compiles_within_shared_memory(target, shapes):
    assert list(build(target, *shapes)) == shapes


def assert_efficient(kernels):
    for kernel in kernels:
        assert kernel["spilled"] <= (160 if kernel["writes_back_too"] else 0), kernel
        if kernel["name"] not in APART_FROM_THE_STREAMS:
            assert set(kernel["access_bits"]) == {128}, kernel
            assert set(kernel["offsets"]) == {"i64"}, kernel
        if kernel["name"] in ("project_kernel", "stream_gradient_kernel"):
            assert kernel["tensor_cores"], kernel


def test_every_setting_that_the_autotuner_may_choose():
    (kernels,) = build("sm90", "--tuned", "4,1280,bfloat16,4096").values()
    assert len({kernel["hash"] for kernel in kernels}) == 37
    assert_efficient(kernels)


def test_a_new_token_count_compiles_nothing():
    report = build("sm90", *(f"4,7168,bfloat16,{tokens}" for tokens in (75000, 1, 3, 37, 64, 127)))
    assert_efficient(report["4,7168,bfloat16,75000"])
    assert len({tuple(kernel["hash"] for kernel in kernels) for kernels in report.values()}) == 1
