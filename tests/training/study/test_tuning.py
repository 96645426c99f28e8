"""How a study chooses each arm's learning rate."""

import json
import math
import signal
from functools import partial

import pytest

from mhc_cli.main import main
from mhc_training.study.tuning import best_rate, search
from support.faults import signal_at
from support.processes import ranks
from support.reports import make_reports_quick
from support.runs import in_children, rows, snapshot, train_command


@pytest.mark.parametrize(
    ("trials", "best"),
    [
        ({1: [0.3, 0.3], 2: [0.1, 0.2], 4: [0.0, 0.4]}, 2),  # By the mean, and not by the best seed.
        ({1: [0.1, 0.1], 2: [0.2, 0.2], 4: [None, -5]}, 1),  # A lucky survivor does not make a rate the best.
        ({1: [None, None], 2: [None, 0.2], 4: [None, None]}, 2),
        ({4: [None], 2: [None]}, 2),
    ],
)
def test_the_best_rate(trials, best):
    assert best_rate(trials) == best


@pytest.mark.parametrize(
    ("grid", "optimum", "tried", "best"),
    [
        ([2, 4, 8], 4, [2, 4, 8], 4),
        ([4, 8], 4, [4, 8, 2], 4),
        ([8, 4], 16, [8, 4, 16, 32], 16),
        ([1, 3, 30], 300, [1, 3, 30, 300, 3000], 300),  # By the grid's own step at that end.
        ([4], 8, [4, 2, 8, 16], 8),
        ([1, 2], 1e9, [1, 2, 4, 8, 16, 32], 32),
    ],
)
def test_the_grid_widens_until_the_best_rate_is_inside(grid, optimum, tried, best):
    assert search(grid, lambda rate: [abs(math.log(rate / optimum))]) == (tried, best)


def test_the_grid_goes_down_while_everything_diverges():
    assert search([4, 8], lambda rate: [None if rate > 1 else 1 / rate]) == ([4, 8, 2, 1, 0.5], 1)


def test_no_rate_is_chosen_before_every_trial_is_over():
    assert search([4, 8], lambda rate: [rate] * (rate != 2)) == ([4, 8, 2], None)


def command(folder, name="study"):
    flags = train_command(folder, name, max_steps=3, num_hidden_layers=1, learning_rate=0.1)[1:]
    return ["compare", *flags, "--kinds", "residual,mhc", "--seeds", "1", "--tuning-seeds", "1"]


@pytest.mark.usefixtures("quick_reports")
def test_rates_are_chosen_on_other_seeds_across_a_kill(tmp_path, capsys, refusal):
    assert "--tuning-seeds, not both" in refusal(*command(tmp_path), "--vary", "learning_rate=1,2")
    kill = partial(signal_at, signal.SIGKILL, "transformers.Trainer.training_step", call=5)
    assert in_children(command(tmp_path), kill)[0] == [-signal.SIGKILL]
    runs = tmp_path / "study/runs"
    finished = snapshot(runs / "tiny-residual-lr0.1-seed1000")
    assert main(["compare", "--output-dir", str(runs.parent)]) == 0
    assert snapshot(runs / "tiny-residual-lr0.1-seed1000") == finished != {}

    summary = json.loads((runs.parent / "summary.json").read_text())
    assert (summary["seeds"], summary["tuning_seeds"]) == (1, 1)
    for kind, entry in summary["presets"]["tiny"]["kinds"].items():
        trials = {
            float(run.name.split("-")[2][2:]): rows(run)[-1]["eval_loss"] for run in runs.glob(f"*-{kind}-*-seed1000")
        }
        best = min(trials, key=trials.get)
        assert min(trials) < best == entry["learning_rate"] < max(trials)
        assert {each["learning_rate"]: each["eval_loss"]["mean"] for each in entry["by_learning_rate"]} == trials
        (reported,) = runs.glob(f"*-{kind}-*-seed0")
        assert reported.name == f"tiny-{kind}-lr{best}-seed0"
        assert entry["eval_loss"]["by_seed"] == {"0": rows(reported)[-1]["eval_loss"]}
        assert list(entry["seconds_per_step"]["by_seed"]) == ["0"]

    capsys.readouterr()
    assert main([*command(tmp_path), "--seeds", "2", "--dry-run"]) == 0
    assert "Runs:       2 to go" in (printed := capsys.readouterr().out)
    assert f"tiny-mhc-lr{best}-seed1 " in printed
    assert main([*command(tmp_path), "--max-steps", "3,4", "--dry-run"]) == 0
    done = {line.split()[0] for line in capsys.readouterr().out.splitlines() if line.endswith("done")}
    assert done == {run.name for run in runs.iterdir()}  # Those that the search added keep their folders too.


@pytest.mark.slow
def test_processes_agree_on_the_rates(tmp_path):
    quick = partial(make_reports_quick, pytest.MonkeyPatch())
    statuses, log = in_children(command(tmp_path), quick, quick, environments=ranks(2))
    assert not any(statuses), log
    for entry in json.loads((tmp_path / "study/summary.json").read_text())["presets"]["tiny"]["kinds"].values():
        assert len(entry["by_learning_rate"]) >= 3
        assert not entry["rate_at_edge"]
