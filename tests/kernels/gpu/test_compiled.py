"""The compiler's own output, run with no GPU."""

import json
import sys

import pytest
import torch

from support.kernel_cases import TOLERANCE, needs_triton
from support.processes import ROOT, run

pytestmark = [needs_triton, pytest.mark.slow]


def errors_of(shape):
    script = ROOT / "tests/support/compiled_kernels.py"
    return json.loads(run(sys.executable, script, shape, TRITON_INTERPRET=None, PYTHONPATH=ROOT / "tests").stdout)[
        shape
    ]


@pytest.mark.parametrize(
    "shape",
    [
        "19,4,320,bfloat16,mhc",
        "5,4,100,float32,mhc",
        *(f"5,3,40,float16,{kind}" for kind in ("hc", "lite", "identity", "single_pass")),
        "5,4,40,float16,kronecker",
    ],
)
def test_two_steps_match_float64(shape):
    tolerance = 2 * TOLERANCE[getattr(torch, shape.split(",")[3])]  # The errors of two connections add up.
    for variant, by_result in errors_of(shape).items():
        assert all(error < tolerance for error in by_result.values()), (variant, by_result)


@pytest.mark.parametrize("shape", ["19,4,320,bfloat16", "5,4,100,float32", "5,5,40,float16"])
def test_one_connection_matches_float64(shape):
    errors, dtype = errors_of(shape), getattr(torch, shape.rpartition(",")[2])
    del errors["own"]["d_scale"]  # Torch computes this sum, not our kernels.
    for variant, by_result in errors.items():
        assert all(error < TOLERANCE[dtype] for error in by_result.values()), (variant, by_result)
    # A matmul that dropped the low bf16 part of an operand would be off by 2e-3.
    assert all(errors["products"][name] < 1e-4 for name in ("d_fn", "d_base", "d_scale")), errors["products"]


def test_the_cross_entropy_matches_float64():
    errors = errors_of("3,1,5001,bfloat16,loss")
    assert errors["log_sums"] < 1e-6
    assert errors["d_logits"] < TOLERANCE[torch.bfloat16]
