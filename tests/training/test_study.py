"""`mhc compare`."""

import json
import signal

import pytest
import torch

from mhc_cli.main import main
from mhc_training.loop.trainer import RecipeTrainer
from support.processes import ROOT
from support.runs import rows, snapshot, train_command


def compare_command(folder, *flags, **settings):
    command = train_command(folder, "study", **{"max_steps": 4, "num_hidden_layers": 2} | settings)
    return ["compare", *command[1:], *map(str, flags)]


def summary_of(folder):
    return json.loads((folder / "study/summary.json").read_text())


def test_kinds_see_the_same_data_and_a_stopped_study_resumes(tmp_path, monkeypatch, capsys, refusal):
    batches, step = [], RecipeTrainer.training_step

    def watched(trainer, model, inputs, *args):
        batches.append(inputs["input_ids"])
        if len(batches) == 6:
            signal.raise_signal(signal.SIGTERM)
        return step(trainer, model, inputs, *args)

    monkeypatch.setattr(RecipeTrainer, "training_step", watched)
    command, runs = compare_command(tmp_path, "--seeds", 2), tmp_path / "study/runs"
    assert main(command) == 128 + signal.SIGTERM
    first_run = snapshot(runs / "tiny-residual-seed0")
    assert main(["compare", "--output-dir", str(tmp_path / "study")]) == 0
    assert snapshot(runs / "tiny-residual-seed0") == first_run

    by_run = torch.stack(batches).unflatten(0, (2, 3, 4))  # No step ran twice.
    assert (by_run == by_run[:, :1]).all()
    assert not torch.equal(by_run[0], by_run[1])
    residual, hc, mhc = (rows(runs / f"tiny-{kind}-seed1") for kind in ("residual", "hc", "mhc"))
    assert [hc[0]["loss"], mhc[0]["loss"]] == pytest.approx([residual[0]["loss"]] * 2, abs=1e-4)
    assert (residual[-1]["gain_forward"], mhc[-1]["gain_forward"]) == (1, pytest.approx(1, abs=1e-4))
    assert hc[-1]["gain_forward"] > 1.01

    entry = summary_of(tmp_path)["presets"]["tiny"]["kinds"]["mhc"]
    assert entry["gap_at_equal_tokens"]["by_seed"]["1"] == mhc[-1]["eval_loss"] - residual[-1]["eval_loss"]
    assert "tiny, mhc against residual" in capsys.readouterr().out
    assert (tmp_path / "study/report.html").read_text().count("<img") == len(list(runs.parent.glob("*.png"))) == 6
    assert "has max_steps = 4, not 5" in refusal(*command, "--max-steps", 5)


@pytest.mark.usefixtures("only_built_in_kinds")
def test_a_plugins_kind_that_diverges_is_a_result(tmp_path, capsys):
    plugin = tmp_path / "wild.py"
    source = (ROOT / "examples/orthogonal.py").read_text()
    plugin.write_text(source.replace("matrix_exp(logits - logits.mT)", "matrix_exp(logits + 1e3)"))
    assert main(["--plugin", str(plugin), *compare_command(tmp_path, "--kinds", "mhc,orthogonal", "--seeds", 1)]) == 0
    summary = summary_of(tmp_path)
    assert summary["baseline"] == "mhc"
    assert summary["presets"]["tiny"]["kinds"]["orthogonal"]["eval_loss"] is None
    assert "orthogonal, seed 0 is in no final figure. Training diverged" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--kinds", "mhc"], "at least two"),
        (["--kinds", "mhc,nonesuch"], "hc_kind must be one of"),
        (["--presets", "tiny,huge"], "preset must be one of"),
        (["--hc-kind", "hc"], "use --kinds"),
        (["--kinds", "mhc,lite", "--hc-mult", 8], "at most 6"),
    ],
)
def test_mistakes_are_refused_before_any_run(tmp_path, refusal, flags, message):
    assert message in refusal(*compare_command(tmp_path, *flags))
    assert not (tmp_path / "study").exists()
