"""`--jobs N`: each run has a process of its own on this machine, with one GPU or a share of the CPU's cores."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple, cast

import torch

from ...loop.guards import StopOnSignal
from ..job import Job
from ..trackers import LOGS
from .base import AsCommand, Launcher, check_one_process, describe_ending

_POLL_SECONDS = 0.1
Environment = dict[str, str]


class _Child(NamedTuple):
    process: subprocess.Popen[bytes]
    slot: Environment
    log: Path

    def ask_to_stop(self) -> None:
        """The worker saves and stops once its input is closed, as it also is when this process is killed."""
        with suppress(BrokenPipeError):
            cast(IO[bytes], self.process.stdin).close()


def _with_threads(count: int) -> Environment:
    return dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(count))


def slots_for(jobs: int, device: torch.device) -> list[Environment]:
    """Returns the environment that gives each of the jobs its part of this machine."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if jobs > cores:
        raise ValueError(f"--jobs {jobs} needs a CPU core for each run, and this process may use {cores}.")
    if jobs == 1:
        return [_with_threads(torch.get_num_threads())]
    if device.type == "cpu":
        # The thread count decides the order of floating-point sums, and training amplifies that to about 0.01 nats. So
        # each job keeps a serial run's thread count. If threads then outnumber cores, idle ones must sleep and not
        # spin.
        is_crowded = jobs * torch.get_num_threads() > cores
        return [_with_threads(torch.get_num_threads()) | ({"OMP_WAIT_POLICY": "PASSIVE"} if is_crowded else {})] * jobs
    threads = _with_threads(max(1, torch.get_num_threads() // jobs))
    if jobs > (count := torch.cuda.device_count() if device.type == "cuda" else 1):
        raise ValueError(f"--jobs {jobs} needs a GPU for each run, and this process can use {count}.")
    # With ROCm, HIP_VISIBLE_DEVICES takes precedence over CUDA_VISIBLE_DEVICES.
    variable = (
        "HIP_VISIBLE_DEVICES" if torch.version.hip and os.environ.get("HIP_VISIBLE_DEVICES") else "CUDA_VISIBLE_DEVICES"
    )
    visible = os.environ.get(variable)
    gpus = visible.split(",") if visible else map(str, range(count))
    return [threads | {variable: gpu.strip()} for gpu in gpus][:jobs]


class LocalProcesses(Launcher):
    def __init__(self, jobs: int, as_command: AsCommand) -> None:
        self._jobs, self._as_command = jobs, as_command
        self._children: dict[Path, _Child] = {}
        self._signals = StopOnSignal()

    def prepare(self, study: Path, device: torch.device, use_cpu: bool) -> None:
        check_one_process("--jobs")
        super().prepare(study, device, use_cpu)
        self._free = slots_for(self._jobs, device)
        self.shares_hardware = device.type == "cpu" and self._jobs > 1

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            with self._signals.listening():
                yield
        finally:  # Jobs remain only after an error or a second Ctrl-C. Their last checkpoints stay intact.
            for child in self._children.values():
                child.process.kill()
                child.process.wait()

    @property
    def room(self) -> int:
        return len(self._free)

    @property
    def is_busy(self) -> bool:
        return bool(self._children)

    def start(self, jobs: list[Job]) -> None:
        (self._study / LOGS).mkdir(exist_ok=True)
        for job in jobs:
            slot, log = self._free.pop(0), self._study / LOGS / f"{job.folder.name}.log"
            with log.open("ab") as output:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.worker"],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=os.environ | slot | {"PYTHONPATH": os.pathsep.join(sys.path)},
                    start_new_session=True,  # Ctrl-C then reaches only this process, which passes it on.
                )
            self._children[job.folder] = _Child(process, slot, log)
            pipe = cast(IO[bytes], process.stdin)
            with suppress(BrokenPipeError):  # `wait` reports a worker that has died already.
                pickle.dump(partial(self._as_command, job), pipe)
                pipe.flush()

    def wait(self) -> dict[Path, str]:
        while True:
            self.stopped_by = self._signals.received
            for child in self._children.values() if self.stopped_by else ():
                child.ask_to_stop()
            if ended := [folder for folder, child in self._children.items() if child.process.poll() is not None]:
                return {folder: self._release(self._children.pop(folder)) for folder in ended}
            time.sleep(_POLL_SECONDS)

    def _release(self, child: _Child) -> str:
        child.ask_to_stop()  # The process has ended, so this only closes its pipe.
        self._free.append(child.slot)
        status = child.process.returncode
        how = f"It was killed by {signal.Signals(-status).name}" if status < 0 else f"It ended with status {status}"
        return describe_ending(how, child.log)
