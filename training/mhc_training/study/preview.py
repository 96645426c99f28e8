"""Formats what `mhc compare --dry-run` prints."""

from collections.abc import Iterable
from pathlib import Path

from ..config.cost.dry_run import gpu_hours
from ..config.cost.estimates import estimate, gib
from ..config.cost.step_time import seconds_per_step
from ..config.plan import Plan


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "not timed"
    return f"{seconds / 3600:,.1f} h" if seconds >= 5400 else f"{seconds / 60:.1f} min"


def preview(runs: Iterable[tuple[Path, object, Plan, bool]]) -> str:
    """Lists the runs.

    Each comes with its folder, a key shared by runs with a like step, its plan, and if it is over.
    """
    rows = [["Run", "Steps", "Parameters", "Time", "Disk"]]
    step_times: dict[object, float | None] = {}
    left: list[float | None] = []
    flops = disk = 0.0
    for folder, key, plan, is_over in runs:
        cost, time, size = estimate(plan), "done", ""
        if not is_over:
            step = step_times[key] = step_times[key] if key in step_times else seconds_per_step(plan)
            left.append(step and step * plan.recipe.max_steps)
            flops, disk = flops + cost.flops, disk + cost.run_bytes
            time, size = _duration(left[-1]), gib(cost.run_bytes)
        rows.append([folder.name, f"{plan.recipe.max_steps:,}", f"{cost.parameters:,}", time, size])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip() for name, *rest in rows]
    total = None if None in left else sum(filter(None, left))
    return "\n".join(
        [
            *table,
            "",
            f"Runs:       {len(left)} to go, of {len(rows) - 1}",
            f"Time:       {_duration(total)}" + f" on {plan.args.device}, in the model's passes alone" * bool(total),
            f"GPU-hours:  {gpu_hours(flops)}",
            f"Disk:       {gib(disk)}",
        ]
    )
