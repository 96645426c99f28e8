"""A comparison's numbers, from runs that are made up so that the answers can be worked out by hand."""

import math

import pytest

from mhc_eval.stability import gaps


def run(seed, offset=0.0, speed=100.0, diverged=None, steps=100, rate=1.0, hardware="here"):
    """Its held-out loss is 10 - log(step) + offset, and a step of 10 tokens takes 10 / speed seconds."""
    rows = [
        {"step": step, "loss": 5 + offset, "eval_loss": 10 - math.log(step) + offset, "grad_norm": 1.0}
        | {"tokens_per_second": 1.0 if step == 10 else speed, "gain_forward": 1.0, "gain_backward": 2.0}
        for step in range(10, 31 if diverged else steps + 1, 10)
    ]
    about = {"seed": seed, "steps": steps, "tokens": 10 * steps, "learning_rate": rate, "is_swept": True}
    return gaps.with_step_times(
        [
            about
            | {
                "full_rate_share": 0.8,
                "flops": 1e9,
                "parameters": 9,
                "trainable_parameters": 9,
                "is_plain_pytorch": False,
                "rows": rows,
                "diverged": diverged,
                "hardware": hardware,
                "shared_hardware": hardware == "shared",
            }
        ],
        "here",
    )[0]


def summarize_kind(runs, baselines):
    return gaps.summarize_kind({100: runs}, {100: baselines}, 100)


def test_a_better_but_slower_kind():
    summary = summarize_kind([run(s, -0.1 - 0.01 * s, speed=50) for s in range(3)], [run(s) for s in range(3)])
    gap = summary["gap_at_equal_tokens"]
    assert (gap["mean"], gap["std"], gap["within_noise"]) == (pytest.approx(-0.11), pytest.approx(0.01), False)
    assert gap["interval_95"][1] == pytest.approx(-0.11 + 4.303 * 0.01 / 3**0.5, abs=1e-5)
    assert summary["gap_at_equal_time"]["mean"] == pytest.approx(-0.11 + math.log(80 / 40))
    assert summary["seconds_per_step"]["mean"] == pytest.approx(0.2)


@pytest.mark.parametrize("offsets", [[-0.1], [-0.1, -0.01, -0.05]])
def test_one_seed_or_a_wide_spread_is_within_noise(offsets):
    runs = [run(seed, offset) for seed, offset in enumerate(offsets)]
    assert summarize_kind(runs, [run(each["seed"]) for each in runs])["gap_at_equal_tokens"]["within_noise"]


def test_a_diverged_seed_is_named_and_is_in_no_final_figure():
    summary = summarize_kind([run(0, 1.0), run(1, 3.0, diverged="at step 31")], [run(0), run(1)])
    assert summary["diverged"] == {"1": "at step 31"}
    assert summary["gap_at_equal_tokens"]["by_seed"] == {"0": pytest.approx(1)}
    assert summary["curves"]["loss_gap"]["mean"] == pytest.approx([2] * 3 + [1] * 7)


def test_the_extra_row_of_a_stopped_run_does_not_move_the_gap():
    stopped = run(0)
    stopped["rows"][1]["loss"] = 4.0
    stopped["rows"].insert(1, {"step": 12, "loss": 9.0})  # 2 steps at 9 and 8 at 4 have a mean of 5.
    assert summarize_kind([stopped], [run(0)])["curves"]["loss_gap"]["mean"] == [0] * 10


def test_on_a_ladder_equal_time_is_between_finished_runs():
    """Each doubling gains 1 more than the curve within a run shows."""
    slower = {steps: [run(0, -0.1 - math.log2(steps), speed=80, steps=steps)] for steps in (50, 100, 200)}
    baseline = {steps: [run(0, -math.log2(steps), steps=steps)] for steps in slower}
    found = [gaps.summarize_kind(slower, baseline, steps)["gap_at_equal_time"]["mean"] for steps in slower]
    assert found == pytest.approx([-0.1 + math.log(100 / 80) + math.log2(100 / 80)] * 3)


def test_a_seeds_runs_share_their_step_time():
    runs = [run(0, speed=100), run(0, speed=100, rate=2), run(0, speed=20, rate=4), run(1, speed=50)]
    assert [each["seconds_per_step"] for each in gaps.with_step_times(runs, "here")] == [0.1, 0.1, 0.1, 0.2]


def test_a_run_on_other_hardware_is_not_timed():
    summary = summarize_kind([run(0, -0.1), run(1, -0.1, speed=900, hardware="there")], [run(0), run(1)])
    assert summary["gap_at_equal_tokens"]["by_seed"] == pytest.approx({"0": -0.1, "1": -0.1})
    assert summary["gap_at_equal_time"]["by_seed"] == pytest.approx({"0": -0.1})
    assert summary["seconds_per_step"]["by_seed"] == {"0": 0.1}


def test_a_run_that_shared_its_hardware_is_not_timed():
    assert gaps.step_times(run(0)) == [0.1] * 9
    assert gaps.step_times(run(0, hardware="shared")) == []


def test_equal_time_comes_before_either_schedule_decays():
    baseline = run(0) | {"full_rate_share": 0.4}
    baseline["rows"] = [row | {"eval_loss": row["eval_loss"] - (row["step"] > 40)} for row in baseline["rows"]]
    assert summarize_kind([run(0)], [baseline])["gap_at_equal_time"]["mean"] == pytest.approx(0)


def test_no_loss_is_guessed_beyond_the_ladder():
    slower, baseline = ({steps: [run(0, speed=speed, steps=steps)] for steps in (50, 100)} for speed in (30, 100))
    assert [gaps.summarize_kind(slower, baseline, steps)["gap_at_equal_time"] for steps in slower] == [None, None]


@pytest.mark.parametrize(("chosen", "is_at_edge"), [(1, True), (2, False), (4, True)])
def test_only_trials_are_shown_by_rate(chosen, is_at_edge):
    trials = [run(9, 0.1, rate=1), run(9, 0.2, rate=2), run(9, rate=4, diverged="yes")]
    runs = [each | {"is_trial": True, "is_reported": False} for each in trials]
    about = gaps.summarize_tuning([*runs, run(0, rate=chosen) | {"is_trial": False, "is_reported": True}])
    assert (about["learning_rate"], about["rate_at_edge"]) == (chosen, is_at_edge)
    shown = [(each["diverged"], each["eval_loss"] and each["eval_loss"]["mean"]) for each in about["by_learning_rate"]]
    assert shown == [(0, 10 - math.log(100) + 0.1), (0, 10 - math.log(100) + 0.2), (1, None)]
