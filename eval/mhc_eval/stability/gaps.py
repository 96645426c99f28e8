"""The numbers of a comparison. Every gap is taken within a seed, where weights and data order are shared."""

import math
import statistics
from typing import Any

import numpy as np
from scipy import stats

Run = dict[str, Any]  # preset, kind, seed, steps, tokens, flops, diverged, and the rows of metrics.jsonl.
Spread = dict[str, Any]

_FULL_RATE_SHARE = 0.8  # After it the rate falls, and a run's loss drops for that reason alone.


def spread(by_seed: dict[int, float]) -> Spread | None:
    """The mean, with its 95% interval by Student's t."""
    if not by_seed:
        return None
    values = list(by_seed.values())
    mean, std, interval = statistics.fmean(values), None, None
    if len(values) > 1:
        std = statistics.stdev(values)
        margin = float(stats.t.ppf(0.975, len(values) - 1)) * std / math.sqrt(len(values))
        interval = [mean - margin, mean + margin]
    return {"mean": mean, "std": std, "interval_95": interval, "by_seed": {str(k): v for k, v in by_seed.items()}}


def _gap(by_seed: dict[int, float]) -> Spread | None:
    """One seed cannot be told from noise."""
    if (gap := spread(by_seed)) is not None:
        low, high = gap["interval_95"] or (0, 0)
        gap["within_noise"] = low <= 0 <= high
    return gap


def _series(run: Run, key: str) -> dict[int, float]:
    return {row["step"]: row[key] for row in run["rows"] if key in row}


def _final_loss(run: Run) -> float:
    return _series(run, "eval_loss")[run["steps"]]


def _seconds_per_step(run: Run) -> float:
    """The median row's, without the first, in which the kernels compile."""
    speeds = list(_series(run, "tokens_per_second").values())
    return float(run["tokens"] / run["steps"] / statistics.median(speeds[1:] or speeds))


def _gap_at_equal_time(run: Run, baseline: Run) -> float | None:
    """When the faster of the two is at its last step at the full rate. Between evaluations, linear in log steps."""
    budget = _FULL_RATE_SHARE * run["steps"] * min(map(_seconds_per_step, (run, baseline)))
    losses = []
    for each in (run, baseline):
        curve = {step: loss for step, loss in _series(each, "eval_loss").items() if step}
        if (step := budget / _seconds_per_step(each)) < min(curve):
            return None
        losses.append(np.interp(math.log(step), np.log(list(curve)), list(curve.values())))
    return float(losses[0] - losses[1])


def _training_gap(run: Run, baseline: Run) -> dict[int, float]:
    """A row is the mean since the one before, and a run that was stopped has one more. So means are taken anew."""
    curves = [_series(each, "loss") for each in (run, baseline)]
    steps, sums = sorted(curves[0].keys() & curves[1].keys()), []
    for curve in curves:
        totals = dict(zip(curve, np.cumsum(np.diff([0, *curve]) * list(curve.values())), strict=True))
        sums.append(np.diff([0, *(totals[step] for step in steps)]))
    return dict(zip(steps, (sums[0] - sums[1]) / np.diff([0, *steps]), strict=True))


def _over_seeds(curves: list[dict[int, float]]) -> dict[str, Any]:
    """At the steps that all seeds have, or that one had before the others diverged."""
    ends = [(curve, max(curve)) for curve in curves if curve]
    steps = [step for step in sorted(set().union(*curves)) if all(step in curve or step > end for curve, end in ends)]
    values = [[float(curve[step]) for curve in curves if step in curve] for step in steps]
    reductions: dict[str, Any] = {"mean": statistics.fmean, "min": min, "max": max}
    return {"step": steps} | {name: list(map(reduction, values)) for name, reduction in reductions.items()}


def summarize_kind(runs: list[Run], baselines: list[Run]) -> dict[str, Any]:
    """Both lists have one run for each seed, in order. A diverged run is in the curves, and in no final figure."""
    pairs = list(zip(runs, baselines, strict=True))
    finished = {run["seed"]: run for run in runs if not run["diverged"]}
    whole = {run["seed"]: (run, base) for run, base in pairs if not (run["diverged"] or base["diverged"])}
    timed = {seed: gap for seed, pair in whole.items() if (gap := _gap_at_equal_time(*pair)) is not None}
    held_out = [(_series(run, "eval_loss"), _series(base, "eval_loss")) for run, base in pairs]
    shared = [[(step, own[step], base[step]) for step in own if step in base] for own, base in held_out]
    curves = {key: [_series(run, key) for run in runs] for key in ("grad_norm", "gain_forward", "gain_backward")} | {
        "loss_gap": [_training_gap(*pair) for pair in pairs],
        "eval_loss_gap": [{step: own - base for step, own, base in points} for points in shared],
        "eval_loss_ratio": [{step: own / base for step, own, base in points} for points in shared],
    }
    return {
        "flops": runs[0]["flops"],
        "diverged": {str(run["seed"]): run["diverged"] for run in runs if run["diverged"]},
        "eval_loss": spread({seed: _final_loss(run) for seed, run in finished.items()}),
        "gap_at_equal_tokens": _gap(
            {seed: _final_loss(run) - _final_loss(base) for seed, (run, base) in whole.items()}
        ),
        "gap_at_equal_time": _gap(timed),
        "loss_ratio": spread({seed: _final_loss(run) / _final_loss(base) for seed, (run, base) in whole.items()}),
        "seconds_per_step": spread({seed: _seconds_per_step(run) for seed, run in finished.items()}),
        **{
            key: spread({seed: run["rows"][-1][key] for seed, run in finished.items() if key in run["rows"][-1]})
            for key in ("gain_forward", "gain_backward")
        },
        "curves": {key: _over_seeds(each) for key, each in curves.items()},
    }
