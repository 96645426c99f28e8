"""Trains several arms alike: a seed gives each the same data order, and the same weights wherever they share one."""

import logging
import signal
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from accelerate.utils import wait_for_everyone

from modeling_mhc.io.formats.migrations import study_file
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.storage import write_json
from modeling_mhc.processes import on_rank_0

from ..config.idle_settings import IdleSettingError
from ..config.plan import build_config
from ..config.settings import DATA, Settings
from ..loop.preparation import changed_input, prepare_data
from ..run_dir.record import read_record
from .definition import define
from .folders import RunKey
from .grid import Run, Variant
from .job import Job
from .launchers.base import InThisProcess, Launcher
from .outcomes import is_over, read_outcome
from .planning import Planner
from .preview import preview
from .results import gather_results
from .tuning import Losses

_logger = logging.getLogger("mhc_training")

Inputs = tuple[str, str | None]  # A preset, and the name of a config file.

_WHILE_SEARCHING = "The grid may still widen, and the reported runs will take each arm's best learning rate."
_CHECKED_OTHERWISE = (*DATA, "eval_data", "eval_steps", "learning_rate", "max_steps", "model", "run_name")


class Study:
    """Takes the arguments of `define`. It changes nothing in the folder until it trains."""

    def __init__(self, folder: Path, settings: Settings, launcher: Launcher | None = None, **grid: Any) -> None:
        self.folder, self._output = folder, OutputFolder(folder, "study")
        self._launcher = launcher or InThisProcess()
        self._finished: dict[Inputs, Path] = {}
        self._define = partial(define, folder, settings, **grid)
        self._open()
        variants, idle = self._planner.variants, self._planner.idle
        for key in settings:
            if all(key in idle[variant] for variant in variants):
                raise IdleSettingError(key, idle[variants[0]][key])

    def _open(self) -> None:
        self._seen = self._look()
        self._study = self._define()
        self._planner = Planner(self._study, self._study.run_folders.begun(), self._launcher.runs_here)
        args = self._planner.plan(self._planner.variants[-1]).args
        self.settings, self.is_main_process, self._device = self._study.settings, args.should_save, args.device
        self._list_runs()
        self._check_runs()

    def _look(self) -> tuple[bytes | None, dict[Path, bool]]:
        """Returns what opening the study depends on, so that another job's changes are noticed."""
        path = study_file(self.folder)
        return path.read_bytes() if path.exists() else None, {run: is_over(run) for run in self._begun_folders()}

    def _begun_folders(self) -> list[Path]:
        return [path.parent for path in sorted(self.folder.glob("runs/*-*-seed*/run.json"))]

    def _list_runs(self) -> None:
        # Only rank 0 is sure to see the files that it has just written.
        self._is_ready = self._study.grid.runs(
            lambda variant: self._planner.plan(variant).recipe.learning_rate,
            lambda trials: on_rank_0(partial(self._losses, {run: self._folder_of(run) for run in trials})),
        )
        self._runs = {run: self._folder_of(run) for run in self._is_ready}

    def _folder_of(self, run: Run) -> Path:
        variant, recipe = run.variant, self._planner.plan(run.variant).recipe
        key = RunKey(variant.preset, variant.arm, recipe.max_steps, recipe.learning_rate, run.seed)
        steps = f"-steps{variant.max_steps}" if variant.max_steps else ""
        rate = f"-lr{recipe.learning_rate}" if variant.learning_rate is not None else ""
        return self._study.run_folders.assign(key, f"{variant.preset}-{variant.arm}{steps}{rate}-seed{run.seed}")

    def _losses(self, runs: dict[Run, Path]) -> Losses:
        """Returns the runs' final losses, or none until all of the runs are over."""
        if not all(map(is_over, runs.values())):
            return []
        return [read_outcome(path, self._planner.plan(run.variant)).final_loss for run, path in runs.items()]

    def _check_runs(self) -> None:
        for run, path in self._runs.items():
            if (path / "run.json").exists():
                self._check_run(run, path)

    def _check_run(self, run: Run, path: Path) -> None:
        """Refuses a folder that holds another run than the study would train there, or a damaged one."""
        record, plan = read_record(path / "run.json"), self._planner.plan(run.variant)
        config = build_config(record["model"], {})  # This refuses a user's kind that has been edited since the run.
        if config.hc_options != plan.config.hc_options:
            raise ValueError(
                f"{path} has the options {config.hc_options}, but their defaults now give {plan.config.hc_options}. "
                "Put the earlier defaults back, and compare other values with --vary."
            )
        if any(record["recipe"][key] != getattr(plan.recipe, key) for key in ("max_steps", "learning_rate")):
            raise ValueError(f"{path} differs from its study in length or learning rate. Move it out of the study.")
        had, wanted = record["settings"], self._planner.settings_of(*run)
        # A stored study has checked its own settings, and a migration may have added to them.
        keys = had.keys() & wanted.keys() if self._study.stored_arms else had.keys() | wanted.keys()
        for key in sorted(keys.difference(_CHECKED_OTHERWISE)):
            if had.get(key) != wanted.get(key):
                raise ValueError(
                    f"{path} has {key} = {had.get(key)!r}, but its study has {wanted.get(key)!r}. "
                    "Move it out of the study."
                )
        if is_over(path):
            read_outcome(path, plan)

    def dry_run(self) -> str:
        first = self._planner.plan(self._planner.variants[0])
        if self._study.pretrained and first.sources[0].holds_conversations:
            mean_length = prepare_data(first, earlier=None).mean_length
            for run in self._runs:
                self._planner.plan(run.variant).mean_length = mean_length
        runs = [
            (path, run.variant[:2], self._planner.plan(run.variant), is_over(path)) for run, path in self._runs.items()
        ]
        is_searching = any(
            self._study.grid.is_on_a_tuning_seed(run) and not is_over(self._runs[run]) for run in self._runs
        )
        return "\n".join([preview(runs), *[_WHILE_SEARCHING] * is_searching, *self._without_baseline()])

    def train(self) -> signal.Signals | None:
        """Takes each run to its end, or to where it diverges. Returns the signal that stopped it early."""
        self._launcher.prepare(self.folder, self._device, use_cpu=bool(self.settings.get("use_cpu")))
        self._check_every_input()
        with ExitStack() as stack:
            on_rank_0(lambda: stack.enter_context(self._output.locked()))
            if on_rank_0(lambda: self._look() != self._seen):  # Another job changed the study before we got the lock.
                self._open()
                self._check_every_input()
            wait_for_everyone()  # Every rank must read the study before rank 0 writes it.
            self._save_study()
            if self.is_main_process:
                self._log_notices()
            with self._launcher.working():
                failed = self._train_runs()
        if self._launcher.stopped_by:
            return self._launcher.stopped_by
        if failed:
            raise ChildProcessError(
                f"{len(failed)} of the runs did not finish, so there is no report yet. The others are kept, and the "
                f"same command tries these again: {', '.join(failed)}."
            )
        if self._launcher.reads_inputs_later:  # They may have changed while a job was in the queue.
            self._check_every_input()
            self._check_runs()
        return None

    def _train_runs(self) -> list[str]:
        """Returns the names of the runs that failed. Only the runs that wait for their results are held back."""
        launcher = self._launcher
        failed: list[str] = []
        taken: dict[Path, Run] = {}
        while True:
            if not launcher.stopped_by and (runs := list(islice(self._take_runs(taken), launcher.room))):
                self._start(runs)
            if not launcher.is_busy:
                return failed
            ended = launcher.wait()
            for path, cause in ended.items():
                if not (self._note_if_over(taken[path]) or launcher.stopped_by):
                    _logger.error(f"{path.name} did not finish. {cause}")
                    failed.append(path.name)
            if any(self._study.grid.is_on_a_tuning_seed(taken[path]) for path in ended):
                self._list_runs()

    def _take_runs(self, taken: dict[Path, Run]) -> Iterator[Run]:
        """Yields the runs that are ready and unfinished. It adds each that it has looked at to `taken`."""
        for run, path in self._runs.items():
            if self._is_ready[run] and path.absolute() not in taken:
                taken[path.absolute()] = run
                is_kept = self._note_if_over(run)
                _logger.info(f"Run {len(taken)} of {len(self._runs)}: {path.name}" + ", kept from before" * is_kept)
                if not is_kept:
                    yield run

    def _note_if_over(self, run: Run) -> bool:
        if is_finished := on_rank_0(partial(is_over, self._runs[run])):
            self._finished[self._inputs_of(run.variant)] = self._runs[run]
        return is_finished

    def _start(self, runs: list[Run]) -> None:
        # The inputs are checked again, since a study takes hours. One finished run represents all with the same inputs.
        self._check_inputs((run.variant for run in runs), list(self._finished.values()))
        for run in runs:
            self._study.run_folders.note_start(self._runs[run], self._launcher.shares_hardware)
        self._save_study()
        self._launcher.start(list(map(self._job, runs)))

    def _job(self, run: Run) -> Job:
        path, settings = self._runs[run].absolute(), self._planner.settings_of(*run)
        if pretrained := self._study.pretrained:
            on_rank_0(partial(pretrained.upgrade_for, settings))
            settings["model"] = str(pretrained.folder_for(settings))
            # A started run has recorded its model, even if the study has moved.
            if on_rank_0((path / "run.json").exists):
                del settings["model"]
        recipe, trackers = self._planner.recipe_of(run.variant), self._planner.plan(run.variant).args.report_to
        return Job(self.folder.resolve(), path, run.variant.arm, settings, recipe, list(trackers or ()))

    def _save_study(self) -> None:
        """Writes `study.json`, which must have a run's folder before the run begins.

        It is replaced in one step. An edit to it has been read, so no copy is set aside, as one of a report would be.
        """
        if self.is_main_process:
            self._output.claim("study.json")
            write_json(self.folder / "study.json", self._study.stored())

    def _log_notices(self) -> None:
        if self._study.notice:
            _logger.warning(self._study.notice)
        idle = {
            (variant.arm, *each) for variant in self._planner.variants for each in self._planner.idle[variant].items()
        }
        for arm, key, reason in sorted(idle):
            _logger.warning(f"The arm {arm} runs without {key}, which would have no effect: {reason}.")
        for line in self._without_baseline():
            _logger.warning(line)

    def _without_baseline(self) -> Iterator[str]:
        for arm, baseline in self._planner.baselines().items():
            if baseline is None:
                yield f"The arm {arm} will have no gap. Add one that differs from it in the connection alone."

    def _inputs_of(self, variant: Variant) -> Inputs:
        return variant.preset, self._planner.plan(variant).options.model_config

    def _check_every_input(self) -> None:
        self._check_inputs(self._planner.variants, on_rank_0(self._begun_folders))

    def _check_inputs(self, variants: Iterable[Variant], earlier_runs: list[Path]) -> None:
        """Refuses data, a tokenizer or a config that has changed, since the settings hold only their names."""
        for variant in {self._inputs_of(each): each for each in variants}.values():
            plan = self._planner.plan_anew(variant)
            for path in earlier_runs:
                if changed := changed_input(path, read_record(path / "run.json"), plan):
                    raise ValueError(
                        f"The {changed} has changed since {path} was trained, so the runs could not be compared. "
                        "Put it back, or choose another --output-dir."
                    )

    def results(self) -> list[dict[str, Any]]:
        """Returns what the report needs to know about each run, once all are over."""
        return gather_results(self._study, self._planner, self._runs)
