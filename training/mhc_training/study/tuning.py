"""Chooses an arm's learning rate from its trials."""

import statistics
from collections.abc import Callable

Losses = list[float | None]  # Each seed's final held-out loss, or None where it diverged.

FIRST_TUNING_SEED = 1000  # Lower seeds stay free, so that a study can add reported seeds later.
_MOST_ADDED_RATES = 4


def best_rate(trials: dict[float, Losses]) -> float:
    """Returns the learning rate at which the fewest seeds diverged, with ties going to the lowest mean loss."""

    def rank(rate: float) -> tuple[int, float]:
        finished = [loss for loss in trials[rate] if loss is not None]
        return -len(finished), statistics.fmean(finished or [0])

    return min(sorted(trials), key=rank)


def search(grid: list[float], losses_at: Callable[[float], Losses]) -> tuple[list[float], float | None]:
    """Returns the learning rates to try, and the best.

    While any has no losses, there is no best and the list may grow.
    """
    rates = list(grid)
    while all((trials := {rate: losses_at(rate) for rate in rates}).values()):
        best, ordered = best_rate(trials), sorted(rates)
        if best not in (ordered[0], ordered[-1]) or len(rates) == len(grid) + _MOST_ADDED_RATES:
            return rates, best
        neighbour = 2 * best if len(rates) == 1 else ordered[1] if best == ordered[0] else ordered[-2]
        rates.append(float(f"{best * best / neighbour:.6g}"))
    return rates, None
