"""Each run of a study is a run of its own in TensorBoard and W&B."""

import signal

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mhc_cli.main import main
from mhc_training.loop.trainer import RecipeTrainer
from support.runs import rows
from support.studies import compare_command

pytestmark = pytest.mark.usefixtures("quick_reports")
PAIR = "--kinds", "residual,mhc", "--seeds", 1
RUNS = ["tiny-residual-seed0", "tiny-mhc-seed0"]


@pytest.mark.parametrize("root", [None, "boards"])
def test_tensorboard(tmp_path, monkeypatch, root):
    monkeypatch.delenv("TENSORBOARD_LOGGING_DIR", raising=False)
    if root:
        monkeypatch.setenv("TENSORBOARD_LOGGING_DIR", str(tmp_path / root))
    assert main(compare_command(tmp_path, *PAIR, "--report-to", "tensorboard", max_steps=2)) == 0
    for name in RUNS:
        events = EventAccumulator(str(tmp_path / ("boards/study" if root else "study/tensorboard") / name)).Reload()
        expected = [row["eval_loss"] for row in rows(tmp_path / "study/runs" / name)]
        assert [event.value for event in events.Scalars("eval/loss")] == pytest.approx(expected)


@pytest.mark.slow
def test_wandb_runs_are_named_and_grouped_and_resume(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    import wandb

    seen, step = [], RecipeTrainer.training_step

    def watched(*args):
        seen.append(
            (wandb.run.group, wandb.run.name, wandb.run.config["arm"], wandb.run.config["hc_kind"], wandb.run.id)
        )
        if len(seen) == 6:
            signal.raise_signal(signal.SIGTERM)
        return step(*args)

    monkeypatch.setattr(RecipeTrainer, "training_step", watched)
    command = compare_command(tmp_path, *PAIR, "--report-to", "wandb")
    try:
        assert [main(command), main(command)] == [128 + signal.SIGTERM, 0]
        assert wandb.run is None
    finally:
        wandb.teardown()
    runs = list(dict.fromkeys(seen))
    assert [run[:4] for run in runs] == [("study", RUNS[0], "residual", "residual"), ("study", RUNS[1], "mhc", "mhc")]
    assert runs[0][-1] != runs[1][-1]
