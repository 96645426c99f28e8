"""The Triton kernels of attention residuals, compiled ahead of time for real GPUs, and run with no GPU."""

import json
import os
import sys

import pytest
import torch

from support.kernel_cases import TOLERANCE, needs_triton
from support.processes import ROOT, run

pytestmark = [needs_triton, pytest.mark.slow]

# sm80 is held to sm86's smaller limit.
SHARED_MEMORY = {"sm80": 99 << 10, "sm90": 227 << 10, "sm100": 227 << 10, "gfx942": 64 << 10}


def report_of(script, *arguments, **environment):
    command = sys.executable, ROOT / "tests/support" / script, *arguments
    paths = os.pathsep.join([str(ROOT / "benchmarks"), os.environ["PYTHONPATH"]])
    return json.loads(run(*command, TRITON_INTERPRET=None, PYTHONPATH=paths, **environment).stdout)


@pytest.mark.parametrize(
    ("target", "shapes"),
    [
        ("sm80", ["7168,float32,1", "4608,bfloat16,3,inkling"]),
        ("sm100", ["7168,bfloat16,1", "1280,float16,3,inkling"]),
        ("gfx942", ["7168,bfloat16,1"]),
    ],
    ids=["sm80", "sm100", "gfx942"],
)
def test_three_builds_serve_any_number_of_tokens_and_sources(target, shapes):
    report = report_of("attention_builds.py", target, *shapes)
    assert list(report) == shapes
    for kernels in report.values():
        assert len(kernels) == 3
        for kernel in kernels:
            assert kernel["shared"] <= SHARED_MEMORY[target], kernel
            assert not kernel["atomics"], kernel
            assert not kernel.get("spilled"), kernel


def test_every_setting_that_the_autotuner_may_choose():
    shapes = "7168,bfloat16,1", "256,bfloat16,3"
    report = report_of("attention_builds.py", "sm90", "--tuned", *shapes)
    for forward, other_forward, backward, other_backward, _ in report.values():
        for kernel in (forward, other_forward, backward, other_backward):
            assert not kernel["spilled"], kernel
            assert set(kernel["access_bits"]) == {128}, kernel
    assert {offset for kernel in report[shapes[-1]] for offset in kernel["offsets"]} == {"i64"}


def test_the_compiled_code_matches_float64():
    report = report_of("compiled_attention.py")
    assert len(report) == 3
    for dtype, errors in report.items():
        assert max(errors.values()) < TOLERANCE[getattr(torch, dtype)], errors
        # No 16-bit rounding precedes the queries' gradient.
        assert errors["gradient of queries"] < TOLERANCE[torch.float32], errors


def test_the_tuner_and_the_short_way_to_a_build_take_lists_of_sources(tmp_path):
    report = report_of("attention_launch_log.py", TRITON_CACHE_DIR=tmp_path)
    assert report["timed"] == ["attend_kernel"] * 2 + ["attend_backward_kernel"] * 2
    assert len(report["first"]) == 3
    assert report["first"] == report["again"] == report["unaligned"]
