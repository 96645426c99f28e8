"""One run of a study, with all that another process needs to train it."""

import logging
import signal
from dataclasses import dataclass
from pathlib import Path

import torch

from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.processes import on_rank_0

from ..config.settings import Settings
from ..loop.guards import StopOnSignal
from ..recipe import Recipe
from ..run import train
from .outcomes import DIVERGED
from .trackers import tracked


@dataclass(frozen=True)
class Job:
    study: Path
    folder: Path
    arm: str
    settings: Settings
    recipe: Recipe
    trackers: list[str]

    def train(self, device: torch.device) -> signal.Signals | None:
        """Starts or resumes the run, and returns any signal that came. The ranks agree on that through `device`."""
        signals = StopOnSignal()
        try:
            with tracked(self.trackers, self.study, self.folder, self.arm, self.settings) as settings:
                train(settings, self.folder, resume=True, signals=signals, preset_recipe=self.recipe)
        except FloatingPointError as error:  # Divergence is a result of the study, and not a failure.
            logging.getLogger("mhc_training").warning(cause := str(error.__cause__ or error))
            on_rank_0(lambda: OutputFolder(self.folder, "study").write(DIVERGED, cause))
        return signals.received_by_any(device)

    def __call__(self) -> int:
        """Trains the run in a process of its own, and returns an exit status."""
        stopped_by = self.train(torch.device("cpu"))
        return 128 + stopped_by if stopped_by else 0
