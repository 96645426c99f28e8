"""What Triton's compiler makes of the gated residual's kernels, for real GPUs."""

import json
import sys

import pytest
import torch

from support.gated_cases import TOLERANCES
from support.kernel_cases import needs_triton
from support.processes import ROOT, run

pytestmark = [needs_triton, pytest.mark.slow]

KERNELS = 10
# sm80 is held to sm86's smaller limit.
SHARED_MEMORY = {"sm80": 99 << 10, "sm90": 227 << 10, "sm100": 227 << 10, "gfx942": 64 << 10}
OF_THE_STREAMS = ("gated_norm", "gated_mix", "gated_write", "gated_down")


def report_of(target, *shapes):
    script = ROOT / "tests/support/gated_builds.py"
    return json.loads(run(sys.executable, script, target, *shapes, TRITON_INTERPRET=None).stdout)


def built(target, *shapes):
    report = report_of(target, *shapes)
    kernels = [kernel for each in report.values() for kernel in each]
    assert len({kernel["name"] for kernel in kernels}) == KERNELS
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[target], kernel
        assert not kernel["atomics"], kernel
        assert not kernel.get("spilled"), kernel
    return report


@pytest.mark.parametrize(
    ("target", "shape"),
    [
        ("sm80", "3,8,7168,896,float32,float32"),
        ("sm100", "3,4,2560,320,bfloat16,float32"),
        ("gfx942", "3,3,7167,100,float16,float32"),
    ],
)
def test_compiles_within_shared_memory_and_registers(target, shape):
    assert list(built(target, shape)) == [shape]


def test_accesses_are_wide_and_a_new_token_count_compiles_nothing():
    few, *others = built("sm90", *(f"{tokens},4,7168,896,bfloat16,bfloat16" for tokens in (1, 37, 75000))).values()
    assert all({kernel["hash"] for kernel in each} <= {kernel["hash"] for kernel in few} for each in others)
    for kernel in few:
        assert set(kernel["offsets"]) <= {"i64"}, kernel
        assert kernel["tensor_cores"] == (kernel["name"] in ("gated_down_kernel", "gated_up_kernel")), kernel
        if kernel["name"].startswith(OF_THE_STREAMS):
            assert set(kernel["access_bits"]) == {128}, kernel


@pytest.mark.parametrize(
    "shape", ["5,4,40,70,bfloat16,float32", "3,3,140,17,float32,float32", "3,2,37,5,float16,float16,modules"]
)
def test_the_compiled_code_matches_float64(shape):
    errors, tolerance = report_of("ttsem", shape)[shape], TOLERANCES[getattr(torch, shape.split(",")[4])]
    assert all(error <= tolerance for error in errors.values()), errors
