"""Defines what a study needs of a launcher, and the launcher that trains in the study's own process."""

import gc
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..job import Job

# Runs a job in a new process as the command would, with its plugins and error reports, and returns the exit status.
AsCommand = Callable[[Callable[[], int]], int]


class Launcher:
    """The study starts as many jobs as there is `room` for, and calls `wait` for as long as the launcher `is_busy`."""

    runs_here = True  # Whether the runs get the kind of device that this process has.
    shares_hardware = False  # Runs that share hardware are not timed.
    reads_inputs_later = True  # A job in another process reads its data and config only once it has started.
    stopped_by: signal.Signals | None = None  # After a signal, the study starts no further job.

    def prepare(self, study: Path, device: torch.device, use_cpu: bool) -> None:
        """Refuses what it cannot do, before anything is written. `use_cpu` says whether the user asked for the CPU."""
        self._study, self._device = study.absolute(), device

    @contextmanager
    def working(self) -> Iterator[None]:
        """Surrounds all calls of `start` and `wait`."""
        yield

    @property
    def room(self) -> int:
        raise NotImplementedError

    @property
    def is_busy(self) -> bool:
        raise NotImplementedError

    def start(self, jobs: list[Job]) -> None:
        raise NotImplementedError

    def wait(self) -> dict[Path, str]:
        """Returns the folders of the jobs that have ended. Each has a text to show if its run is not finished."""
        raise NotImplementedError


class InThisProcess(Launcher):
    """Trains one run after another. Under `torchrun`, each run takes all ranks. An error ends the study."""

    reads_inputs_later = False

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    @property
    def room(self) -> int:
        return 1 - len(self._jobs)

    @property
    def is_busy(self) -> bool:
        return bool(self._jobs)

    def start(self, jobs: list[Job]) -> None:
        self._jobs += jobs

    def wait(self) -> dict[Path, str]:
        gc.collect()  # This frees the last run's model.
        job = self._jobs.pop()
        self.stopped_by = job.train(self._device)
        return {job.folder: "It ended early."}


def check_one_process(flag: str) -> None:
    if torch.distributed.is_initialized():
        raise ValueError(f"{flag} starts a process for each run, so run mhc compare without torchrun or accelerate.")


def describe_ending(how: str, log: Path) -> str:
    """Returns how a job ended, with the error that the command printed in its log, if it got that far."""
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines() if log.exists() else []
    errors = [line.partition(": error: ")[2] for line in lines[-5:] if ": error: " in line]
    return " ".join([f"{how}.", *errors[-1:], f"Its log is {log}."])
