"""The wheel, used from outside the checkout as the README says, and the code in the docs."""

import json
import sys

import pytest

from support.processes import ROOT, python_blocks, run, run_python


def test_the_wheel_trains_and_the_readmes_example_loads_the_result(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-t", site, ROOT)
    # Triton is absent, as it is off Linux.
    (site / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    outside = {"cwd": tmp_path, "PYTHONPATH": site}

    result = run(
        site / "bin/mhc", "train", "--preset", "tiny", "--max-steps", 2, "--output-dir", "runs/tiny", **outside
    )
    assert "backend: cpu" in result.stderr
    assert "2/2" in result.stderr
    rows = [json.loads(line) for line in (tmp_path / "runs/tiny/metrics.jsonl").read_text().splitlines()]
    assert f"Held-out loss: {rows[-1]['eval_loss']:.3f}" in result.stderr

    packages = sorted(path.parent.name for path in ROOT.glob("[!.]*/**/py.typed"))
    locate = f"for name in {packages}: print(__import__(name).__file__)"
    output = run_python(
        "\n".join(
            [*python_blocks("README.md"), *python_blocks("docs/evaluation.md"), locate, "assert model.config.use_cache"]
        ),
        **outside,
    ).stdout
    assert output.startswith("The state of our Union")
    assert "'bits_per_byte'" in output
    assert len(list(site.glob("mhc_eval/tasks/*.yaml"))) == 9
    assert output.count(str(site)) == len(packages) > 0


@pytest.mark.parametrize("page", ["docs/model.md", "docs/kernels.md"])
def test_the_docs_code_runs(page):
    blocks = python_blocks(page)
    assert blocks
    exec("\n".join(blocks), {})
