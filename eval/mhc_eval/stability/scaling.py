"""Fits the held-out loss against compute, and finds how much more compute a baseline needs for an arm's loss."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from .entries import Entry, budgets_of
from .gaps import Spread, spread

_MIN_POINTS = 3
_EXPONENTS = np.geomspace(1e-3, 2, 60)
# Arms that differ only in these are one design at several sizes. Each size may have its own learning rate.
_SIZE_SETTINGS = {
    *("hidden_size", "num_hidden_layers", "intermediate_size", "moe_intermediate_size", "n_routed_experts"),
    *("num_experts", "num_local_experts", "num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"),
    *("kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "learning_rate"),
}


class Law(NamedTuple):
    """A scaling law: loss = floor + coefficient * flops ** -exponent."""

    floor: float
    coefficient: float
    exponent: float

    def loss_at(self, flops: Any) -> Any:
        return self.floor + self.coefficient * flops**-self.exponent

    def flops_for(self, loss: float) -> float:
        return float((self.coefficient / (loss - self.floor)) ** (1 / self.exponent))


def fit_law(flops: Sequence[float], losses: Sequence[float]) -> Law | None:
    """Returns the least-squares fit with a floor of at least 0, or None if the loss does not fall with compute."""
    unit = min(flops)
    relative = np.array(flops) / unit

    def best_at(exponent: float) -> tuple[Any, float]:
        """At a given exponent the law is linear in its other two numbers."""
        weights, error = optimize.nnls(np.stack([np.ones_like(relative), relative**-exponent], 1), np.array(losses))
        return weights, error

    # A coarse search comes first, since the error can have several minima.
    nearest = int(np.argmin([best_at(each)[1] for each in _EXPONENTS]))
    bounds = _EXPONENTS[max(0, nearest - 1)], _EXPONENTS[min(len(_EXPONENTS) - 1, nearest + 1)]
    exponent = optimize.minimize_scalar(lambda each: best_at(each)[1] ** 2, bounds=bounds, options={"xatol": 1e-12}).x
    floor, coefficient = best_at(exponent)[0]
    law = Law(float(floor), float(coefficient * unit**exponent), float(exponent))
    return law if law.loss_at(unit) - law.loss_at(max(flops)) > 1e-6 else None


def compute_multiplier(arm: list[Entry], baseline: list[Entry]) -> Spread | None:
    """Returns the baseline's FLOPs over the arm's, at the lowest loss that both fits reach within their runs.

    Each seed has its own two fits, and the mean and its interval are taken over the logarithms. There is no figure if
    it would need an extrapolation. A seed that diverged anywhere is left out.
    """
    seeds = set.intersection(*(set(entry["eval_loss"]["by_seed"]) for entry in (*arm, *baseline)))
    logarithms, targets = {}, []
    for seed in sorted(seeds, key=int):
        fits = []
        for entries in (arm, baseline):
            flops = [entry["flops"] for entry in entries]
            if not (law := fit_law(flops, [entry["eval_loss"]["by_seed"][seed] for entry in entries])):
                return None
            fits.append((law, law.loss_at(max(flops)), law.loss_at(min(flops))))
        (own, base), lowest, highest = zip(*fits, strict=True)
        if (target := max(lowest)) > min(highest):
            return None
        logarithms[int(seed)] = math.log(base.flops_for(target) / own.flops_for(target))
        targets.append(target)
    if not (found := spread(logarithms)):
        return None
    low, high = found["interval_95"] or (0, 0)
    return {
        "mean": math.exp(found["mean"]),
        "interval_95": found["interval_95"] and [math.exp(low), math.exp(high)],
        "by_seed": {seed: math.exp(value) for seed, value in found["by_seed"].items()},
        "within_noise": low <= 0 <= high,
        "at_loss": statistics.fmean(targets),
    }


def summarize_scaling(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a fit for each way in which the study has at least three amounts of compute on one held-out set."""
    found = []
    for about, series, baseline_names in _series_of(summary):
        usable = {name: points for name, entries in series.items() if len(points := _points(entries)) >= _MIN_POINTS}
        if usable:
            found.append(about | {"kinds": {name: _fit(name, usable, baseline_names) for name in usable}})
    return found


def _series_of(summary: dict[str, Any]) -> Iterator[tuple[dict[str, str], dict[str, list[Entry]], dict[str, str]]]:
    """Yields a title, the entries of each line, and the line to which each arm belongs.

    Budgets and sizes are fitted apart, since a small model that is trained for longer lies on another curve.
    """
    presets, arms = summary["presets"], summary["kinds"]
    for preset, results in presets.items():
        series = {arm: [budget["kinds"][arm] for budget in budgets_of(results)] for arm in arms}
        yield {"along": "budgets", "title": f"{preset}, across token budgets"}, series, {arm: arm for arm in arms}
    designs = _designs(summary["arms"])
    for held_out in summary["held_out_sets"]:
        series = {}
        for results in presets.values():
            for arm, entry in results["kinds"].items():
                if entry["held_out_set"] == held_out:
                    series.setdefault(designs[arm], []).append(entry)
        mark = f" ({held_out})" * (len(summary["held_out_sets"]) > 1)
        yield {"along": "sizes", "title": f"Across model sizes{mark}"}, series, designs


def _designs(arms: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Maps arms that differ only in size to one name: the kind's, with the settings that tell its designs apart."""
    rest = {arm: {key: own[key] for key in own if key not in _SIZE_SETTINGS} for arm, own in arms.items()}
    names = {}
    for arm, own in rest.items():
        of_kind = [each for each in rest.values() if each["hc_kind"] == own["hc_kind"]]
        telling = [f"{key}={value}" for key, value in own.items() if any(each.get(key) != value for each in of_kind)]
        names[arm] = "+".join([own["hc_kind"], *telling]) if of_kind.count(own) > 1 else arm
    return names


def _points(entries: list[Entry]) -> list[Entry]:
    """Keeps the best entry at each amount of compute, and none whose seeds have all diverged."""
    finished = sorted((each for each in entries if each["eval_loss"]), key=lambda each: -each["eval_loss"]["mean"])
    by_flops = {entry["flops"]: entry for entry in finished}
    return [by_flops[flops] for flops in sorted(by_flops)]


def _fit(name: str, series: dict[str, list[Entry]], line_of: dict[str, str]) -> dict[str, Any]:
    entries = series[name]
    law = fit_law([entry["flops"] for entry in entries], [entry["eval_loss"]["mean"] for entry in entries])
    baselines = {line_of.get(entry["baseline"]) for entry in entries}
    baseline = baselines.pop() if len(baselines) == 1 else None
    has_baseline = baseline is not None and baseline != name and baseline in series
    return {
        "points": [{key: entry[key] for key in ("flops", "eval_loss")} for entry in entries],
        "law": law and law._asdict(),
        "baseline": baseline if has_baseline else None,
        "compute_multiplier": compute_multiplier(entries, series[str(baseline)]) if has_baseline else None,
    }
