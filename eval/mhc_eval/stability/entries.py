"""Reads a study's summary, which has an entry for each arm at each preset and token budget."""

from collections.abc import Iterator
from typing import Any

Summary = dict[str, Any]
Entry = dict[str, Any]  # One arm's results at one preset and budget.


def budgets_of(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a preset's results at each token budget, from the smallest to the largest."""
    return [*results["smaller_budgets"], results]


def entries_of(summary: Summary) -> Iterator[tuple[str, str, Entry]]:
    """Yields the preset, the arm's name and the entry, for each arm at each budget."""
    for preset, results in summary["presets"].items():
        for budget in budgets_of(results):
            yield from ((preset, kind, entry) for kind, entry in budget["kinds"].items())


def has_several_budgets(summary: Summary) -> bool:
    return any(results["smaller_budgets"] for results in summary["presets"].values())


def has_step_times(summary: Summary) -> bool:
    """Returns False if no run was timed, as happens when all of them shared their hardware."""
    return any(entry["seconds_per_step"] for _, _, entry in entries_of(summary))
