"""Gathers what a finished study's report needs to know about each run."""

import dataclasses
from pathlib import Path
from typing import Any

from ..config.cost.estimates import estimate
from ..config.plan import Plan, Record
from ..run_dir.record import read_record
from .arms import shareable
from .definition import Definition
from .grid import Run
from .outcomes import read_outcome
from .planning import Planner


def gather_results(study: Definition, planner: Planner, runs: dict[Run, Path]) -> list[dict[str, Any]]:
    """Returns a dict for each run.

    It tunes its arm's learning rate (`is_trial`), is reported (`is_reported`), or both.
    """
    outcomes = {run: read_outcome(path, planner.plan(run.variant)) for run, path in runs.items()}
    reported = study.grid.reported({run: outcome.final_loss for run, outcome in outcomes.items()})
    baselines, settings = planner.baselines(), shareable(planner.arm_settings())
    results = []
    for run, (rows, diverged, _) in outcomes.items():
        variant, folder = run.variant, runs[run]
        plan, record = planner.plan(variant), read_record(folder / "run.json")
        steps, own_steps = planner.steps(variant), plan.recipe.max_steps
        # An arm with another batch size is reported at the study's step count with as many tokens.
        if own_steps != steps:
            rows = [row | {"step": row["step"] * steps / own_steps} for row in rows]
        results.append(
            planner.facts(variant)
            | _amounts_read(plan, record)
            | {"baseline": baselines[variant.arm], "settings": settings[variant.arm]}
            | {"seed": run.seed, "folder": folder, "rows": rows, "diverged": diverged}
            | {"is_trial": study.grid.is_trial(run), "is_reported": run in reported}
            | {"hardware": f"{record['processes']} x {record['device']}"}
            | {"shared_hardware": study.run_folders.shared_hardware(folder)}
            | ({"is_plain_pytorch": True} if record.get("is_plain_pytorch") else {})
        )
    return results


def _amounts_read(plan: Plan, record: Record) -> dict[str, float]:
    """Returns the real tokens and FLOPs of a run on conversations, whose mean length only the run has found out."""
    if not (mean_length := record["data"].get("mean_length")):
        return {}
    cost = estimate(dataclasses.replace(plan, mean_length=mean_length))
    return {"tokens": cost.tokens, "flops": cost.flops}
