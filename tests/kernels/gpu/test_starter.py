"""The autotuner, and the short way to a kernel that is already built, against a driver that only records."""

import json
import os
import sys

import pytest

from support.kernel_cases import needs_triton
from support.processes import ROOT, run

pytestmark = [needs_triton, pytest.mark.slow]


def test_tuning_and_reusing_builds(tmp_path):
    def report():
        # Use a separate cache, or these made-up timings would later choose a real GPU's settings.
        environment = {"TRITON_INTERPRET": None, "TRITON_CACHE_DIR": tmp_path}
        paths = os.pathsep.join([os.environ["PYTHONPATH"], str(ROOT / "benchmarks")])
        script = ROOT / "tests/support/launch_log.py"
        return json.loads(run(sys.executable, script, PYTHONPATH=paths, **environment).stdout)

    cold, warm = report(), report()
    assert (cold["timed"], warm["timed"]) == ([4, 2], [])
    for each in (cold, warm):
        write = next(launch for launch in each["first"] if launch["name"] == "write_kernel")
        assert (write["warps"], write["grid"]) == (2, [5, 1, 1])
        assert sorted({launch["hash"] for launch in each["first"]}) == each["checked"]
        assert each["again"] == each["first"]
        assert each["unaligned"]["hash"] == write["hash"]
