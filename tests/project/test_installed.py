"""The wheel, used from outside the checkout, and the code in the docs."""

import json
import sys

import pytest

from support.processes import ROOT, python_blocks, run, run_python
from support.stock_models import saved, stock


@pytest.mark.slow
def test_the_wheel_trains_and_the_docs_examples_load_the_result(tmp_path):
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "-t", site, ROOT)
    # Triton is absent, as it is off Linux.
    (site / "sitecustomize.py").write_text("import sys; sys.modules['triton'] = None")
    outside = {"cwd": tmp_path, "PYTHONPATH": site}

    result = run(
        site / "bin/mhc", "train", "--preset", "tiny", "--max-steps", 2, "--output-dir", "runs/tiny", **outside
    )
    assert "backend: cpu" in result.stderr
    assert "Step 2 of 2" in result.stderr
    rows = [json.loads(line) for line in (tmp_path / "runs/tiny/metrics.jsonl").read_text().splitlines()]
    assert f"Held-out loss: {rows[-1]['eval_loss']:.3f}" in result.stderr
    sample = run(site / "bin/mhc", "generate", "runs/tiny", "--prompt", "The state of our Union", **outside)
    assert sample.stdout.startswith("The state of our Union")

    packages = sorted(path.parent.name for path in ROOT.glob("[!.]*/**/py.typed"))
    locate = f"for name in {packages}: print(__import__(name).__file__)"
    pages = "docs/evaluation.md", "docs/stability.md", "docs/hub.md"
    output = run_python(
        "\n".join(
            [*(block for page in pages for block in python_blocks(page)), locate, "assert model.config.use_cache"]
        ),
        **outside,
    ).stdout
    assert "'bits_per_byte'" in output
    assert "The gain is bounded" in output
    assert (site / "mhc_hub/card.md").is_file()
    assert (site / "mhc_eval/reports/page.html").is_file()
    tasks = "mhc_eval/tasks/*.yaml"
    assert {path.name for path in site.glob(tasks)} == {path.name for path in (ROOT / "eval").glob(tasks)} != set()
    assert output.count(str(site)) == len(packages) > 0


@pytest.mark.usefixtures("only_built_in_kinds")
@pytest.mark.parametrize("page", ["docs/model.md", "docs/kernels.md", "docs/pretrained.md", "docs/integrations.md"])
def test_the_docs_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Where small models stand under the names that the docs use.
    saved(stock("llama"), tmp_path / "HuggingFaceTB/SmolLM2-135M")
    for version in "34":
        saved(stock(f"deepseek_v{version}"), tmp_path / f"path/to/deepseek-v{version}")
    blocks = python_blocks(page)
    assert blocks
    exec("\n".join(blocks), {})
