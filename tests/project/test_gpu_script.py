import sys

import pytest

from support.kernel_cases import needs_triton
from support.processes import ROOT, run

pytestmark = [needs_triton, pytest.mark.slow]
PARTS = ["check", "sublayer", "attention", "gated", "decode", "stack", "families", "step", "sweep"]


def test_every_part_runs_in_the_interpreter(tmp_path):
    output = run(sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", *PARTS, cwd=tmp_path).stdout
    for row in (
        "| ours |",
        "| ours, fused |",
        "| Transformers, compiled |",
        "| mhc |",
        "| triton |",
        "| write_kernel |",
        "| ok |",
        "| attention residuals, 3 x 20",
        "| its GEMMs alone |",
    ):
        assert row in output
    assert output.count("Skipped the CUDA graphs") == 2
    assert "passed" not in output


def test_the_kernel_parts_need_only_torch_and_triton(tmp_path):
    absent = ["transformers", "numba", "llvmlite", "accelerate", "liger_kernel", "hyper_connections"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    output = run(sys.executable, ROOT / "benchmarks/gpu.py", "--tiny", "sublayer", "step", PYTHONPATH=tmp_path).stdout
    assert "| ours |" in output
    assert [line.startswith("Skipped") for line in output.splitlines()[-6:]] == [False] + 5 * [True]
