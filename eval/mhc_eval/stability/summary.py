"""Turns a study's runs into the content of `summary.json`."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from modeling_mhc.connections.gains import GAINS

from .gaps import Ladder, Run, over_seeds, summarize_kind, summarize_tuning, with_step_times
from .measuring import Stability
from .runs import describe_runs
from .scaling import summarize_scaling


def summarize_study(runs: list[Run], inspect: Callable[[Run], Stability]) -> dict[str, Any]:
    """Returns the study's summary. `inspect` measures a finished run's model."""
    reported_seeds = {run["seed"] for run in runs if run["is_reported"]}
    counted = [run for run in runs if run["seed"] in reported_seeds]  # Runs on a tuning seed are not timed.
    alone = [run for run in counted if not run["shared_hardware"]]
    hardware = Counter(run["hardware"] for run in alone or counted).most_common(1)[0][0]
    held_out = dict.fromkeys(run["held_out"] for run in runs)
    set_names = {words: f"set {number}" for number, words in enumerate(held_out, 1)}
    runs = [run | {"held_out_set": set_names[run["held_out"]]} for run in runs]
    grid: dict[str, dict[str, Ladder]] = {}
    for preset, kind in dict.fromkeys((run["preset"], run["kind"]) for run in runs):
        for run in with_step_times([run for run in runs if (run["preset"], run["kind"]) == (preset, kind)], hardware):
            ladder = grid.setdefault(preset, {}).setdefault(kind, {})
            ladder.setdefault(run["steps"], []).append(run)
    seeds = len(reported_seeds)
    summary = {
        "model": runs[0]["model"],
        "baseline": next((run["kind"] for run in runs if run["baseline"] == run["kind"]), runs[0]["kind"]),
        "kinds": list(grid[runs[0]["preset"]]),
        "arms": {run["kind"]: run["settings"] for run in runs},
        "seeds": seeds,
        "tuning_seeds": len({run["seed"] for run in runs}) - seeds,
        "held_out_sets": {name: words for words, name in set_names.items()},
        "hardware": hardware,
        "untimed_runs": sum(run["hardware"] != hardware for run in alone),
        "runs_on_shared_hardware": len(counted) - len(alone),
        "presets": {preset: _summarize_preset(by_kind, inspect) for preset, by_kind in grid.items()},
    }
    return summary | {"scaling": summarize_scaling(summary), "runs": describe_runs(runs)}


def _summarize_preset(by_kind: dict[str, Ladder], inspect: Callable[[Run], Stability]) -> dict[str, Any]:
    """Returns the largest budget's results, with the others' beside them."""
    best = {
        kind: {steps: [run for run in runs if run["is_reported"]] for steps, runs in ladder.items()}
        for kind, ladder in by_kind.items()
    }

    def entry_of(kind: str, steps: int) -> dict[str, Any]:
        about = {key: best[kind][steps][0][key] for key in ("baseline", "tokens", "held_out_set")}
        gaps = summarize_kind(best[kind], best.get(about["baseline"], {}), steps)
        return about | summarize_tuning(by_kind[kind][steps]) | gaps

    *smaller, largest = (
        {"steps": steps, "tokens": runs[0]["tokens"], "kinds": {kind: entry_of(kind, steps) for kind in best}}
        for steps, runs in next(iter(best.values())).items()
    )
    for kind, entry in largest["kinds"].items():
        finished = [run for run in best[kind][largest["steps"]] if not run["diverged"]]
        reports = [{"seed": run["seed"]} | inspect(run) for run in finished]
        entry["stability"] = reports[0] if reports else None
        for key in GAINS:
            entry["curves"][key] = over_seeds([dict(enumerate(report[key])) for report in reports if key in report])
    return largest | {"smaller_budgets": smaller}
