"""The runs of a study that was never trained, for the tests of its report."""

import itertools
from pathlib import Path

from mhc_eval.stability.summary import summarize_study


def made_up_run(arm, seed=0, steps=40, rate=0.01, diverged=None, **changes):
    """Its loss falls as a power of the step, and is lowest at a learning rate of 0.01."""
    offset = -0.1 * (arm != "residual") + 0.01 * seed + abs(rate - 0.01)
    rows = [
        {"step": step, "loss": 3 + 9 / step**0.5 + offset, "eval_loss": 3 + 9 / step**0.5 + offset}
        | {"grad_norm": 1.0, "peak_grad_norm": 500 * rate if step == 10 else 1.0, "tokens_per_second": 100.0}
        | {"gain_forward": 10 ** (100 * rate) if arm == "hc" and step == 10 else 1.0, "gain_backward": 1.0}
        for step in range(5, 11 if diverged else steps + 1, 5)
    ]
    return {
        **{"preset": "tiny", "kind": arm, "seed": seed, "steps": steps, "tokens": 10 * steps, "flops": 1e9 * steps},
        **{"learning_rate": rate, "is_swept": True, "is_trial": True, "is_reported": rate == 0.01},
        **{"parameters": 9, "trainable_parameters": 9, "full_rate_share": 0.8, "is_plain_pytorch": False},
        **{"model": None, "held_out": "some text", "hardware": "1 x CPU", "shared_hardware": False},
        **{"baseline": "residual", "settings": {"hc_kind": arm}, "rows": rows, "diverged": diverged},
        "folder": Path(f"/home/me/study/runs/tiny-{arm}-steps{steps}-lr{rate}-seed{seed}"),
    } | changes


def made_up_runs(arms=("residual", "hc"), rates=(0.01, 0.1), budgets=(40,), seeds=(0, 1), **changes):
    """At the learning rate of 0.1, `hc` diverges on seed 1."""
    return [
        made_up_run(arm, seed, steps, rate, "It blew up." if (arm, rate, seed) == ("hc", 0.1, 1) else None, **changes)
        for steps, seed, rate, arm in itertools.product(budgets, seeds, rates, arms)
    ]


def summary_of(runs):
    return summarize_study(runs, inspect=lambda run: {})
