"""One flat record for each run of a study, whether it tuned a learning rate, diverged or gave a figure."""

import statistics
from typing import Any

from .gaps import Run, final_loss, series, step_times

_FACTS = ("seed", "steps", "tokens", "flops", "parameters", "trainable_parameters", "learning_rate")


def describe_runs(runs: list[Run]) -> list[dict[str, Any]]:
    """Returns a record for each run. One that diverged has no final loss, and the peaks that it logged until then."""
    reported = {(run["preset"], run["kind"], run["steps"], run["seed"]): run for run in runs if run["is_reported"]}
    return [_describe(run, reported.get((run["preset"], run["baseline"], run["steps"], run["seed"]))) for run in runs]


def _describe(run: Run, baseline: Run | None) -> dict[str, Any]:
    loss, gap = None if run["diverged"] else final_loss(run), None
    if loss is not None and run["is_reported"] and baseline and not baseline["diverged"]:
        gap = loss - final_loss(baseline)
    return {
        **{"preset": run["preset"], "arm": run["kind"], "hc_kind": run["settings"]["hc_kind"]},
        **{key: run[key] for key in (*_FACTS, "is_trial", "is_reported")},
        **{"eval_loss": loss, "held_out_set": run["held_out_set"], "baseline": run["baseline"], "gap": gap},
        "peak_gain_forward": _peak(run, "gain_forward"),
        "peak_gain_backward": _peak(run, "gain_backward"),
        "peak_grad_norm": _peak(run, "grad_norm", "peak_grad_norm"),
        "seconds_per_step": statistics.median(times) if (times := step_times(run)) else None,
        **{key: run[key] for key in ("hardware", "shared_hardware", "diverged")},
        "folder": f"runs/{run['folder'].name}",
    }


def peak_gain(record: dict[str, Any]) -> float | None:
    """Returns the larger of a run's two peak gains, if its kind has any."""
    return max(filter(None, (record["peak_gain_forward"], record["peak_gain_backward"])), default=None)


def _peak(run: Run, *keys: str) -> float | None:
    return max((value for key in keys for value in series(run, key).values()), default=None)
