"""The numbers of a comparison. Every gap is taken within a seed, where weights and data order are shared."""

import math
import statistics
from typing import Any

import numpy as np
from scipy import stats

Run = dict[str, Any]  # One of `Study.results`: what the run was, whether it diverged, and the rows of metrics.jsonl.
Spread = dict[str, Any]
Ladder = dict[int, list[Run]]  # Maps each run length in steps, in rising order, to one run for each seed.

_LOGGED_CURVES = ("loss", "eval_loss", "grad_norm", "gain_forward", "gain_backward")


def spread(by_seed: dict[int, float]) -> Spread | None:
    """Returns the mean, with its 95% interval by Student's t."""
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
    """Returns the spread of a gap, and whether it is within noise. With one seed it always is."""
    if (gap := spread(by_seed)) is not None:
        low, high = gap["interval_95"] or (0, 0)
        gap["within_noise"] = low <= 0 <= high
    return gap


def series(run: Run, key: str) -> dict[int, float]:
    return {row["step"]: row[key] for row in run["rows"] if key in row}


def final_loss(run: Run) -> float:
    return series(run, "eval_loss")[run["steps"]]


def step_times(run: Run) -> list[float]:
    """Returns the seconds for a step in each logged row. A run that shared its hardware with others has none."""
    speeds = [] if run["shared_hardware"] else list(series(run, "tokens_per_second").values())
    # The first row includes the time to compile the kernels.
    return [run["tokens"] / run["steps"] / each for each in speeds[1:] or speeds]


def with_step_times(runs: list[Run], hardware: str) -> list[Run]:
    """Adds `seconds_per_step` to the runs of one arm. Only those on this `hardware` count.

    A step costs the same at any learning rate and budget, so a seed's runs share one median, or NaN if it has none.
    """
    times: dict[int, list[float]] = {}
    for run in runs:
        times.setdefault(run["seed"], []).extend(step_times(run) if run["hardware"] == hardware else [])
    return [run | {"seconds_per_step": statistics.median(times[run["seed"]] or [math.nan])} for run in runs]


def _gap_at(seconds: float, pair: tuple[Run, Run], curves: list[dict[int, float]]) -> float | None:
    """Returns the gap at that time. Losses are interpolated linearly in log steps, and never extrapolated."""
    losses = []
    for run, curve in zip(pair, curves, strict=True):
        step = round(seconds / run["seconds_per_step"], 6)
        if not min(curve) <= step <= max(curve):
            return None
        losses.append(np.interp(math.log(step), np.log(list(curve)), list(curve.values())))
    return float(losses[0] - losses[1])


def _gap_at_equal_time(pair: tuple[Run, Run], ladders: tuple[Ladder, Ladder]) -> float | None:
    """Returns the gap at equal time, between finished runs of several lengths or else before the decay begins."""
    if any(math.isnan(run["seconds_per_step"]) for run in pair):
        return None
    seed, (faster, slower) = pair[0]["seed"], sorted(run["steps"] * run["seconds_per_step"] for run in pair)
    if len(ladders[0]) == 1:
        curves = [{step: loss for step, loss in series(run, "eval_loss").items() if step} for run in pair]
        before_decay = min(run["full_rate_share"] * run["steps"] * run["seconds_per_step"] for run in pair)
        return _gap_at(before_decay, pair, curves)
    curves = [
        {
            steps: final_loss(run)
            for steps, runs in ladder.items()
            for run in runs
            if run["seed"] == seed and not run["diverged"]
        }
        for ladder in ladders
    ]
    # At the smallest budget the slower kind has no shorter run to interpolate, so the faster kind gets more steps.
    return _gap_at(slower if pair[0]["steps"] == min(ladders[0]) else faster, pair, curves)


def _training_gap(run: Run, baseline: Run) -> dict[int, float]:
    """Returns the gap in training loss by step. A stopped run has an extra row, so the means are taken again."""
    curves = [series(each, "loss") for each in (run, baseline)]
    steps, sums = sorted(curves[0].keys() & curves[1].keys()), []
    for curve in curves:
        totals = dict(zip(curve, np.cumsum(np.diff([0, *curve]) * list(curve.values())), strict=True))
        sums.append(np.diff([0, *(totals[step] for step in steps)]))
    return dict(zip(steps, (sums[0] - sums[1]) / np.diff([0, *steps]), strict=True))


def over_seeds(curves: list[dict[int, float]]) -> dict[str, Any]:
    """Returns the mean, minimum and maximum at each step that all seeds have, leaving out seeds once they diverge."""
    ends = [(curve, max(curve)) for curve in curves if curve]
    steps = [step for step in sorted(set().union(*curves)) if all(step in curve or step > end for curve, end in ends)]
    values = [[float(curve[step]) for curve in curves if step in curve] for step in steps]
    reductions: dict[str, Any] = {"mean": statistics.fmean, "min": min, "max": max}
    return {"step": steps} | {name: list(map(reduction, values)) for name, reduction in reductions.items()}


def summarize_tuning(runs: list[Run]) -> dict[str, Any]:
    """Summarises the learning-rate search of one arm at one budget."""
    rates = sorted({run["learning_rate"] for run in runs})
    by_rate = {rate: [run for run in runs if run["learning_rate"] == rate and run["is_trial"]] for rate in rates}
    trials = [
        {
            "learning_rate": rate,
            "diverged": sum(bool(run["diverged"]) for run in own),
            "eval_loss": spread({run["seed"]: final_loss(run) for run in own if not run["diverged"]}),
        }
        for rate, own in by_rate.items()
    ]
    rate = next(run["learning_rate"] for run in runs if run["is_reported"])
    is_at_edge = runs[0]["is_swept"] and rate in (rates[0], rates[-1])
    return {"learning_rate": rate, "rate_at_edge": is_at_edge, "by_learning_rate": trials}


def summarize_kind(ladder: Ladder, baselines: Ladder, steps: int) -> dict[str, Any]:
    """Summarises one arm at one budget. A diverged run is in the curves only. With no `baselines` there is no gap."""
    runs = ladder[steps]
    pairs = list(zip(runs, baselines[steps], strict=True)) if baselines else []
    finished = {run["seed"]: run for run in runs if not run["diverged"]}
    whole = {run["seed"]: (run, base) for run, base in pairs if not (run["diverged"] or base["diverged"])}
    timed = {seed: _gap_at_equal_time(pair, (ladder, baselines)) for seed, pair in whole.items()}
    times = {seed: run["seconds_per_step"] for seed, run in finished.items()}
    held_out = [(series(run, "eval_loss"), series(base, "eval_loss")) for run, base in pairs]
    shared = [[(step, own[step], base[step]) for step in own if step in base] for own, base in held_out]
    curves = {key: [series(run, key) for run in runs] for key in _LOGGED_CURVES} | {
        # A run from an earlier release has only the norms of the steps that it logged.
        "peak_grad_norm": [series(run, "grad_norm") | series(run, "peak_grad_norm") for run in runs],
        "loss_gap": [_training_gap(*pair) for pair in pairs],
        "eval_loss_gap": [{step: own - base for step, own, base in points} for points in shared],
        "eval_loss_ratio": [{step: own / base for step, own, base in points} for points in shared],
    }
    return {
        **{key: runs[0][key] for key in ("flops", "parameters", "trainable_parameters")},
        "is_plain_pytorch": any(run["is_plain_pytorch"] for run in runs),
        "diverged": {str(run["seed"]): run["diverged"] for run in runs if run["diverged"]},
        "first_eval_loss": spread({run["seed"]: loss for run in runs if (loss := series(run, "eval_loss").get(0))}),
        "eval_loss": spread({seed: final_loss(run) for seed, run in finished.items()}),
        "gap_at_equal_tokens": _gap({seed: final_loss(run) - final_loss(base) for seed, (run, base) in whole.items()}),
        "gap_at_equal_time": _gap({seed: gap for seed, gap in timed.items() if gap is not None}),
        "loss_ratio": spread({seed: final_loss(run) / final_loss(base) for seed, (run, base) in whole.items()}),
        "seconds_per_step": spread({seed: time for seed, time in times.items() if not math.isnan(time)}),
        **{
            key: spread({seed: run["rows"][-1][key] for seed, run in finished.items() if key in run["rows"][-1]})
            for key in ("gain_forward", "gain_backward")
        },
        "curves": {key: over_seeds(each) for key, each in curves.items()},
    }
