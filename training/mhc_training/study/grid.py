"""Lists a study's runs, as a pure function of its grid and its finished results."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .tuning import FIRST_TUNING_SEED, Losses, best_rate, search

_MAX_VARIANTS = 1_000  # Every variant is planned before the first run starts, which takes time.
_MAX_RUNS = 10_000


class Variant(NamedTuple):
    """A configuration that is run on every seed. None stands for the study's only value."""

    preset: str
    arm: str
    max_steps: int | None
    learning_rate: float | None

    def at(self, learning_rate: float | None) -> "Variant":
        return self._replace(learning_rate=learning_rate)


class Run(NamedTuple):
    variant: Variant
    seed: int


def check_size(variants: int, seeds: int = 1) -> None:
    """Refuses a grid that is too large to plan, before anything is listed."""
    if variants > _MAX_VARIANTS:
        raise ValueError(
            f"This study would have at least {variants:,} combinations of arm, preset, budget and learning rate. "
            f"The limit is {_MAX_VARIANTS:,}."
        )
    if variants * seeds > _MAX_RUNS:
        raise ValueError(
            f"This study would have {variants * seeds:,} runs, {variants:,} for each of {seeds:,} seeds. "
            f"The limit is {_MAX_RUNS:,}."
        )


class Grid(NamedTuple):
    """The axes of a study. The last three are None in a study that does without them."""

    kinds: list[str]  # The arms' names.
    presets: list[str]
    seeds: int
    learning_rates: list[float] | None
    budgets: list[int] | None
    tuning_seeds: int | None

    def variants(self) -> list[Variant]:
        axes: list[Any] = [self.presets, self.budgets or [None], self.learning_rates or [None], self.kinds]
        check_size(math.prod(map(len, axes)), self.seeds + (self.tuning_seeds or 0))
        return [Variant(preset, arm, steps, rate) for preset, steps, rate, arm in itertools.product(*axes)]

    def runs(self, usual_rate: Callable[[Variant], float], losses_of: Callable[[list[Run]], Losses]) -> dict[Run, bool]:
        """Lists the runs as far as the finished ones tell, each with whether it is ready to be trained.

        A run is not ready while its arm's learning rate is being searched, and is listed at the first one until then.
        `usual_rate` gives the recipe's learning rate. `losses_of` gives final losses, or none until all are known.
        """
        trials: list[Run] = []
        variants = dict.fromkeys(self.variants(), True)
        if self.tuning_seeds:
            searched, variants = dict.fromkeys(each.at(None) for each in variants), {}
            for variant in searched:
                runs, best = self._search(variant, self.learning_rates or [usual_rate(variant)], losses_of)
                trials += runs
                variants[variant.at(best) if best else runs[0].variant] = best is not None
        # Arms take turns, so that a drift in the machine's speed affects them equally.
        reported = {Run(each, seed): is_ready for seed in range(self.seeds) for each, is_ready in variants.items()}
        return dict.fromkeys(trials, True) | reported

    def _search(
        self, variant: Variant, rates: list[float], losses_of: Callable[[list[Run]], Losses]
    ) -> tuple[list[Run], float | None]:
        """Returns its runs on the tuning seeds, and its best learning rate once that is known."""
        first = max(FIRST_TUNING_SEED, self.seeds)

        def runs_at(rate: float) -> list[Run]:
            return [Run(variant.at(rate), first + number) for number in range(self.tuning_seeds or 0)]

        tried, best = search(rates, lambda rate: losses_of(runs_at(rate)))
        return [run for rate in tried for run in runs_at(rate)], best

    def is_on_a_tuning_seed(self, run: Run) -> bool:
        return run.seed >= self.seeds

    def is_trial(self, run: Run) -> bool:
        """Returns whether the run helps to choose its arm's learning rate."""
        return self.is_on_a_tuning_seed(run) or not self.tuning_seeds

    def reported(self, losses: Mapping[Run, float | None]) -> set[Run]:
        """Picks the runs that give the report its figures, from the final loss of every run."""
        trials: dict[Variant, dict[float, Losses]] = {}
        for run in filter(self.is_trial, losses):
            by_rate = trials.setdefault(run.variant.at(None), {})
            by_rate.setdefault(run.variant.learning_rate or 0, []).append(losses[run])
        best = {variant.at(best_rate(by_rate) or None) for variant, by_rate in trials.items()}
        return {run for run in losses if run.variant in best and not self.is_on_a_tuning_seed(run)}
