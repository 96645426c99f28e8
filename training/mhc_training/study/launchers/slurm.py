"""`--slurm KEY=VALUE,...`: the runs that are ready go to SLURM as one job array, through submitit."""

import json
import logging
import re
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from submitit import SlurmExecutor, SlurmJob
from submitit.core.utils import FailedJobError, FailedSubmissionError

from modeling_mhc.io.storage import write_json

from ..job import Job
from ..outcomes import is_over
from ..trackers import LOGS
from .base import AsCommand, Launcher, check_one_process, describe_ending

_logger = logging.getLogger("mhc_training")

_LARGEST_ARRAY = 1000  # SLURM's default limit.
_POLL_SECONDS = 1.0  # This is for the result files. submitit calls `sacct` far less often.
_OUT_OF_TIME = 128 + signal.SIGUSR2  # submitit has SLURM send that signal 90 seconds before the time limit.
_LIVE_STATES = ("PENDING", "RUNNING", "REQUEUED", "COMPLETING", "CONFIGURING", "SUSPENDED")
_ASK_FOR_GPUS = {"gres", "gpus", "gpus_per_node", "gpus_per_task"}
_REFUSED = {
    **dict.fromkeys(["array", "output", "error", "wait"], "the study sets it"),
    **dict.fromkeys(["nodes", "ntasks", "ntasks_per_node", "ntasks_per_gpu"], "each run is one process"),
}


def read_sbatch_options(text: str) -> dict[str, str | bool]:
    """Reads `partition=a,b,time=2:00:00`. The keys are sbatch's long options, and `true` is the value of a switch."""
    options: dict[str, str | bool] = {}
    for item in re.split(r",\s*(?=[\w-]+=)", text.strip()):
        if not (match := re.fullmatch(r"(?:--)?([A-Za-z][\w-]+)=(.+)", item, re.ASCII)) or not item.isprintable():
            raise ValueError(f"--slurm takes KEY=VALUE,... as in partition=gpu,time=2:00:00; got {item!r}.")
        key = match[1].lower().replace("-", "_")
        if key in options or key in _REFUSED:
            raise ValueError(f"--slurm cannot set {match[1]}: {_REFUSED.get(key, 'it is there twice')}.")
        options[key] = True if match[2].lower() == "true" else match[2]
    return options


def _on_a_node(job: Job, needs_gpu: bool) -> int:
    # The training loop installs its own handler, and the study resubmits a run that stopped.
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    if needs_gpu and not torch.accelerator.is_available():
        raise OSError("PyTorch finds no GPU on this node. To train on CPUs, pass --use-cpu.")
    return job()


class SlurmArrays(Launcher):
    """Submits job arrays, with at most `jobs` runs at once.

    The next array waits until all of the last one have ended.
    """

    runs_here = False

    def __init__(self, options: str, jobs: int | None, as_command: AsCommand) -> None:
        self._options, self._at_once, self._as_command = read_sbatch_options(options), jobs, as_command
        self._live: dict[Path, tuple[Job, SlurmJob[int]]] = {}

    def prepare(self, study: Path, device: torch.device, use_cpu: bool) -> None:
        check_one_process("--slurm")
        super().prepare(study, device, use_cpu)
        for command in ("sbatch", "srun", "sacct"):
            if not shutil.which(command):
                raise FileNotFoundError(f"--slurm needs {command}, which is not on the PATH. Use a login node.")
        if "%" in str(self._study):
            raise ValueError(f"SLURM would read the % in {self._study} as a pattern. Choose another --output-dir.")
        self._needs_gpu, self._folder = not use_cpu, self._study / LOGS / "slurm"
        self.shares_hardware = use_cpu and self._options.get("exclusive") is not True

    @contextmanager
    def working(self) -> Iterator[None]:
        try:
            yield
        finally:
            if arrays := sorted({queued.job_id.partition("_")[0] for _, queued in self._live.values()}):
                _logger.warning(
                    f"SLURM still has {len(self._live)} of the runs, and the same command waits for them again. "
                    f"To stop them: scancel {' '.join(arrays)}"
                )

    @property
    def room(self) -> int:
        return 0 if self._live else _LARGEST_ARRAY

    @property
    def is_busy(self) -> bool:
        return bool(self._live)

    def start(self, jobs: list[Job]) -> None:
        """Submits the jobs, except those that an earlier command submitted and that SLURM still has."""
        ids = self._job_ids()
        earlier: list[tuple[Job, SlurmJob[int]]] = [
            (job, SlurmJob(self._folder, ids[job.folder.name])) for job in jobs if job.folder.name in ids
        ]
        for job, queued in earlier:
            if queued.state in _LIVE_STATES and not queued.done():
                _logger.info(f"{job.folder.name} is still SLURM job {queued.job_id}")
                self._live[job.folder] = job, queued
        self._submit([job for job in jobs if job.folder not in self._live])

    def _job_ids(self) -> dict[str, str]:
        path = self._folder / "jobs.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} is damaged: {error}. Delete it, once SLURM has none of the runs.") from None

    def _submit(self, jobs: list[Job]) -> None:
        if not jobs:
            return
        executor = SlurmExecutor(self._folder)
        gpus = {"gpus_per_node": 1} if self._needs_gpu and not _ASK_FOR_GPUS & self._options.keys() else {}
        # Without None, submitit would ask for 5 minutes and for a wckey of its own.
        defaults: dict[str, Any] = {"time": None, "wckey": None, "job_name": "mhc-compare", "stderr_to_stdout": True}
        executor.update_parameters(
            **defaults, array_parallelism=self._at_once or len(jobs), additional_parameters=gpus | self._options
        )
        tasks = [partial(_on_a_node, job, self._needs_gpu) for job in jobs]
        try:
            submitted: Any = executor.map_array(self._as_command, tasks)
        except (FailedJobError, FailedSubmissionError) as error:
            raise ValueError(f"sbatch refused the runs: {' '.join(str(error).split())}") from None
        self._live |= {job.folder: (job, queued) for job, queued in zip(jobs, submitted, strict=True)}
        ids = {folder.name: queued.job_id for folder, (_, queued) in self._live.items()}
        write_json(self._folder / "jobs.json", self._job_ids() | ids)
        _logger.info(f"Submitted {len(jobs)} of the runs as SLURM job {submitted[0].job_id.partition('_')[0]}")

    def wait(self) -> dict[Path, str]:
        while not (done := [folder for folder, (_, queued) in self._live.items() if queued.done()]):
            time.sleep(_POLL_SECONDS)
        ended, out_of_time = {}, []
        for folder in done:
            job, queued = self._live.pop(folder)
            # `exception` waits a while for the result's file, which a shared file system may show late.
            has_returned = queued.paths.result_pickle.exists() or queued.state == "COMPLETED"
            has_result = has_returned and queued.exception() is None
            if has_result and queued.result() == _OUT_OF_TIME and not is_over(folder):
                _logger.info(f"{folder.name} has saved a checkpoint at its time limit, and goes on from there")
                out_of_time.append(job)
            else:
                how = f"with status {queued.result()}" if has_result else f"as {queued.get_info().get('State')}"
                ended[folder] = describe_ending(f"SLURM job {queued.job_id} ended {how}", queued.paths.stdout)
        self._submit(out_of_time)
        return ended
