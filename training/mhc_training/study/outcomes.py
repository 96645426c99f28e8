"""Reads how one of a study's runs ended."""

from pathlib import Path
from typing import NamedTuple

from modeling_mhc.io.output_folder import CONFIG_FILES

from ..config.plan import Plan
from ..loop.guards import runaway_loss
from ..run_dir.folder import RunFolder

DIVERGED = "diverged.txt"


class Outcome(NamedTuple):
    rows: list[dict[str, float]]  # The rows of `metrics.jsonl`.
    diverged: str | None  # Why the run diverged, if it did.
    final_loss: float | None  # The held-out loss, or None if the run diverged.


def is_over(run: Path) -> bool:
    return (run / "run.json").exists() and any((run / name).exists() for name in (*CONFIG_FILES, DIVERGED))


def read_outcome(run: Path, plan: Plan) -> Outcome:
    """Reads a run that is over."""
    folder, steps = RunFolder(run), plan.recipe.max_steps
    rows, advice = folder.rows(), f"Restore it, or move {run} out of the study to train that run again."
    if (note := run / DIVERGED).exists():
        return Outcome(rows, note.read_text(encoding="utf-8"), None)
    if not rows or rows[-1]["step"] != steps or "eval_loss" not in rows[-1]:
        state = "is cut short" if folder.metrics.exists() else "is missing"
        raise ValueError(f"{folder.metrics} {state}: the run finished, but its loss at step {steps} is lost. {advice}")
    cause = runaway_loss(rows, plan.config.vocab_size)
    return Outcome(rows, cause, None if cause else rows[-1]["eval_loss"])
