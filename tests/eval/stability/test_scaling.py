"""Scaling laws and compute multipliers, from made-up losses with a known law."""

import math
import random

import pytest

from mhc_eval.stability.gaps import spread
from mhc_eval.stability.scaling import compute_multiplier, fit_law, summarize_scaling

FLOPS = [1e18, 1e19, 1e20, 1e21]


def law(flops, multiplier=1.0, floor=1.7, exponent=0.15):
    return floor + 2 * (multiplier * flops / 1e18) ** -exponent


def entries(loss_of, flops=FLOPS, seeds=range(3), baseline="residual"):
    about = {"baseline": baseline, "held_out_set": "set 1"}
    return [about | {"flops": each, "eval_loss": spread({s: loss_of(each, s) for s in seeds})} for each in flops]


BASELINE = entries(lambda flops, seed: law(flops))


@pytest.mark.parametrize(("floor", "exponent"), [(1.7, 0.15), (0.0, 0.05), (3.0, 0.6)])
@pytest.mark.parametrize("count", [3, 4])
def test_the_fit_finds_a_known_law(floor, exponent, count):
    found = fit_law(FLOPS[:count], [law(each, 1, floor, exponent) for each in FLOPS[:count]])
    assert (found.floor, found.exponent) == pytest.approx((floor, exponent), abs=1e-4)
    assert found.loss_at(3e22) == pytest.approx(law(3e22, 1, floor, exponent), abs=1e-5)


@pytest.mark.parametrize("multiplier", [0.5, 1.25, 3.0])
def test_the_multiplier_is_found_whatever_shift_a_seed_gives_both_arms(multiplier):
    arm = entries(lambda flops, seed: law(flops, multiplier) + 0.1 * seed, [1.07 * each for each in FLOPS])
    found = compute_multiplier(arm, entries(lambda flops, seed: law(flops) + 0.1 * seed))
    assert [found["mean"], *found["interval_95"]] == pytest.approx([multiplier] * 3, rel=1e-4)
    assert not found["within_noise"]


def test_with_two_exponents_it_is_taken_at_the_lowest_loss_that_both_reach():
    found = compute_multiplier(entries(lambda flops, seed: law(flops, exponent=0.2)), BASELINE)
    # The baseline ends at 1000^-0.15, which the arm reaches at 1000^0.75.
    assert (found["mean"], found["at_loss"]) == pytest.approx((1000**0.25, law(1e21)), rel=1e-4)


def test_the_interval_is_students_over_the_logarithms():
    found = compute_multiplier(entries(lambda flops, seed: law(flops, 2.0**seed)), BASELINE)
    margin = 4.3027 * math.log(2) / math.sqrt(3)
    assert found["interval_95"] == pytest.approx([2 / math.exp(margin), 2 * math.exp(margin)], rel=1e-3)
    assert found["within_noise"]


def test_the_interval_covers_the_truth_under_noise():
    noise, trials, covered = random.Random(0).gauss, 100, 0
    for _ in range(trials):
        arm, baseline = (entries(lambda flops, _, m=each: law(flops, m) + noise(0, 0.005)) for each in (1.25, 1))
        low, high = compute_multiplier(arm, baseline)["interval_95"]
        covered += low < 1.25 < high
    assert 88 <= covered < trials


@pytest.mark.parametrize(
    "loss_of",
    [lambda flops, seed: 4.0, lambda flops, seed: math.log10(flops), lambda flops, seed: law(flops) + 5],
    ids=["flat", "rising", "no common loss"],
)
def test_no_multiplier_is_made_up(loss_of):
    assert compute_multiplier(entries(loss_of), BASELINE) is None


def test_a_seed_that_diverged_at_one_size_is_left_out():
    arm = entries(lambda flops, seed: law(flops, 2))
    arm[-1:] = entries(lambda flops, seed: law(flops, 2), FLOPS[-1:], seeds=[0, 2])
    assert list(compute_multiplier(arm, BASELINE)["by_seed"]) == ["0", "2"]


def summary_of(presets, arms):
    return {"presets": presets, "kinds": list(arms), "arms": arms, "held_out_sets": {"set 1": "", "set 2": ""}}


KINDS = {"residual": {"hc_kind": "residual"}, "mhc": {"hc_kind": "mhc"}}
PAIRS = [{"residual": a, "mhc": b} for a, b in zip(BASELINE, entries(lambda flops, _: law(flops, 2)), strict=True)]


def multipliers(summary):
    return {
        (fit["along"], name, line["baseline"]): round(line["compute_multiplier"]["mean"], 3)
        for fit in summarize_scaling(summary)
        for name, line in fit["kinds"].items()
        if line["compute_multiplier"]
    }


@pytest.mark.parametrize("count", [2, 3])
def test_three_budgets_or_three_presets_give_a_fit(count):
    *smaller, largest = ({"kinds": each} for each in PAIRS[:count])
    by_budget = summary_of({"tiny": largest | {"smaller_budgets": smaller}}, KINDS)
    by_preset = summary_of({str(i): {"kinds": PAIRS[i], "smaller_budgets": []} for i in range(count)}, KINDS)
    for along, summary in {"budgets": by_budget, "sizes": by_preset}.items():
        assert multipliers(summary) == ({(along, "mhc", "residual"): 2} if count == 3 else {})


def test_no_fit_spans_two_held_out_sets():
    pairs = [*PAIRS[:2], {kind: entry | {"held_out_set": "set 2"} for kind, entry in PAIRS[2].items()}]
    presets = {str(i): {"kinds": each, "smaller_budgets": []} for i, each in enumerate(pairs)}
    assert summarize_scaling(summary_of(presets, KINDS)) == []


def test_arms_that_differ_only_in_size_are_one_line():
    arms, kinds = {}, {}
    for width, flops in zip((64, 128, 256), FLOPS, strict=False):
        for name, multiplier, own in (("residual", 1, {}), ("mhc", 2, {"hc_mult": 2}), ("mhc", 3, {"hc_mult": 4})):
            arms[arm := f"{name}{multiplier}-{width}"] = {"hc_kind": name, "hidden_size": width} | own
            (kinds[arm],) = entries(lambda c, _, m=multiplier: law(c, m), [flops], baseline=f"residual1-{width}")
    assert multipliers(summary_of({"tiny": {"kinds": kinds, "smaller_budgets": []}}, arms)) == {
        ("sizes", "mhc+hc_mult=2", "residual"): 2,
        ("sizes", "mhc+hc_mult=4", "residual"): 3,
    }
