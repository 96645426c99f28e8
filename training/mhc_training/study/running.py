"""Trains several arms alike: a seed gives each the same data order, and the same weights wherever they share one."""

import dataclasses
import gc
import logging
import signal
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import wait_for_everyone

from modeling_mhc.io.formats.migrations import study_file
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.storage import write_json
from modeling_mhc.processes import of_the_first

from ..config.cost.estimates import estimate
from ..config.idle_settings import IdleSettingError
from ..config.plan import Plan, Record, build_config
from ..config.settings import DATA, Settings
from ..loop.guards import StopOnSignal
from ..loop.preparation import changed_input, prepare_data
from ..run import train
from ..run_dir.record import read_record
from .arms import shareable
from .definition import define
from .folders import RunKey
from .grid import Run, Variant
from .outcomes import DIVERGED, is_over, read_outcome
from .planning import Planner
from .preview import preview
from .tuning import Losses

_logger = logging.getLogger("mhc_training")

_WHILE_SEARCHING = "The grid may still widen, and the reported runs will take each arm's best learning rate."
_CHECKED_OTHERWISE = (*DATA, "eval_data", "eval_steps", "learning_rate", "max_steps", "model")


class Study:
    """Takes the arguments of `define`. It changes nothing in the folder until it trains."""

    def __init__(self, folder: Path, settings: Settings, **grid: Any) -> None:
        self.folder, self._output = folder, OutputFolder(folder, "study")
        self._define = partial(define, folder, settings, **grid)
        self._open()
        variants, idle = self._planner.variants, self._planner.idle
        for key in settings:
            if all(key in idle[variant] for variant in variants):
                raise IdleSettingError(key, idle[variants[0]][key])

    def _open(self) -> None:
        self._seen = self._look()
        self._study = self._define()
        self._planner = Planner(self._study, self._study.run_folders.begun())
        args = self._planner.plan(self._planner.variants[-1]).args
        self.settings, self.is_main_process, self._device = self._study.settings, args.should_save, args.device
        self._runs = self._list_runs()
        for run, path in self._runs.items():
            if (path / "run.json").exists():
                self._check_run(run, path)

    def _look(self) -> tuple[bytes | None, dict[Path, bool]]:
        """Gives what opening the study depends on, so that another job's changes are noticed."""
        path = study_file(self.folder)
        return path.read_bytes() if path.exists() else None, {run: is_over(run) for run in self._begun_folders()}

    def _begun_folders(self) -> list[Path]:
        return [path.parent for path in sorted(self.folder.glob("runs/*-*-seed*/run.json"))]

    def _list_runs(self) -> dict[Run, Path]:
        # Only rank 0 is sure to see the files that it has just written.
        runs = self._study.grid.runs(
            lambda variant: self._planner.plan(variant).recipe.learning_rate,
            lambda trials: of_the_first(partial(self._losses, {run: self._folder_of(run) for run in trials})),
        )
        return {run: self._folder_of(run) for run in runs}

    def _folder_of(self, run: Run) -> Path:
        variant, recipe = run.variant, self._planner.plan(run.variant).recipe
        key = RunKey(variant.preset, variant.arm, recipe.max_steps, recipe.learning_rate, run.seed)
        steps = f"-steps{variant.max_steps}" if variant.max_steps else ""
        rate = f"-lr{recipe.learning_rate}" if variant.learning_rate is not None else ""
        return self._study.run_folders.assign(key, f"{variant.preset}-{variant.arm}{steps}{rate}-seed{run.seed}")

    def _losses(self, runs: dict[Run, Path]) -> Losses:
        """Gives the runs' final losses, or none until all of the runs are over."""
        if not all(map(is_over, runs.values())):
            return []
        return [read_outcome(path, self._planner.plan(run.variant)).final_loss for run, path in runs.items()]

    def _check_run(self, run: Run, path: Path) -> None:
        """Refuses a folder that holds another run than the study would train there, or a damaged one."""
        record, plan = read_record(path / "run.json"), self._planner.plan(run.variant)
        build_config(record["model"], {})  # It refuses a user's kind that has been edited since.
        if any(record["recipe"][key] != getattr(plan.recipe, key) for key in ("max_steps", "learning_rate")):
            raise ValueError(f"{path} has another length or learning rate than its study. Move it out of there.")
        had, wanted = record["settings"], self._planner.settings_of(*run)
        # A stored study has checked its own settings, and a migration may have added to them.
        keys = had.keys() & wanted.keys() if self._study.stored_arms else had.keys() | wanted.keys()
        for key in sorted(keys.difference(_CHECKED_OTHERWISE)):
            if had.get(key) != wanted.get(key):
                raise ValueError(
                    f"{path} has {key} = {had.get(key)!r}, and its study {wanted.get(key)!r}. Move it out of there."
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
        self._check_every_input()
        with ExitStack() as stack:
            of_the_first(lambda: stack.enter_context(self._output.locked()))
            if of_the_first(lambda: self._look() != self._seen):  # Another job was at work until now.
                self._open()
                self._check_every_input()
            wait_for_everyone()  # All have read the study before rank 0 writes it.
            self._save_study()
            if self.is_main_process:
                self._log_notices()
            return self._train_runs()

    def _train_runs(self) -> signal.Signals | None:
        number = 0
        while number < len(self._runs):
            (run, path), number = list(self._runs.items())[number], number + 1
            is_kept = of_the_first(partial(is_over, path))
            _logger.info(f"Run {number} of {len(self._runs)}: {path.name}" + ", kept from before" * is_kept)
            if is_kept:
                continue
            self._check_inputs(run.variant)  # Again, since a study takes hours.
            if stopped_by := self._train(run, path):
                return stopped_by
            if self._study.grid.is_on_a_tuning_seed(run):
                self._runs = self._list_runs()
                self._save_study()
        return None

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

    def _check_every_input(self) -> None:
        variants = self._planner.variants
        by_config = {(each.preset, self._planner.plan(each).options.model_config): each for each in variants}
        for variant in by_config.values():
            self._check_inputs(variant)

    def _check_inputs(self, variant: Variant) -> None:
        """Refuses data, a tokenizer or a config that has changed, since the settings hold only their names."""
        plan = self._planner.plan_anew(variant)
        for path in of_the_first(self._begun_folders):
            if changed := changed_input(path, read_record(path / "run.json"), plan):
                raise ValueError(
                    f"The {changed} has changed since {path} was trained, so the runs could not be compared. "
                    "Put it back, or choose another --output-dir."
                )

    def _train(self, run: Run, path: Path) -> signal.Signals | None:
        gc.collect()  # The last run's model.
        settings, signals = self._planner.settings_of(*run), StopOnSignal()
        if pretrained := self._study.pretrained:
            of_the_first(partial(pretrained.upgrade_for, settings))
            settings["model"] = str(pretrained.folder_for(settings))
            if of_the_first((path / "run.json").exists):  # It knows its model, also if the study has moved since.
                del settings["model"]
        try:
            train(settings, path, resume=True, signals=signals, preset_recipe=self._planner.recipe_of(run.variant))
        except FloatingPointError as error:  # A result of the study, and no failure of it.
            _logger.warning(cause := str(error.__cause__ or error))
            if self.is_main_process:
                OutputFolder(path, "study").write(DIVERGED, cause)
        return signals.received_by_any(self._device)

    def results(self) -> list[dict[str, Any]]:
        """A run helps to choose its arm's learning rate (`is_trial`), gives its figures (`is_reported`), or both."""
        grid, planner = self._study.grid, self._planner
        outcomes = {run: read_outcome(path, planner.plan(run.variant)) for run, path in self._runs.items()}
        reported = grid.reported({run: outcome.final_loss for run, outcome in outcomes.items()})
        baselines, settings = planner.baselines(), shareable(planner.arm_settings())
        results = []
        for run, (rows, diverged, _) in outcomes.items():
            variant, record = run.variant, read_record(self._runs[run] / "run.json")
            steps, own_steps = planner.steps(variant), planner.plan(variant).recipe.max_steps
            if own_steps != steps:  # An arm with another batch is shown by the study's steps that hold as many tokens.
                rows = [row | {"step": row["step"] * steps / own_steps} for row in rows]
            results.append(
                planner.facts(variant)
                | _amounts_read(planner.plan(variant), record)
                | {"baseline": baselines[variant.arm], "settings": settings[variant.arm]}
                | {"seed": run.seed, "folder": self._runs[run], "rows": rows, "diverged": diverged}
                | {"is_trial": grid.is_trial(run), "is_reported": run in reported}
                | {"hardware": _hardware(record)}
                | ({"is_plain_pytorch": True} if record.get("is_plain_pytorch") else {})
            )
        return results


def _amounts_read(plan: Plan, record: Record) -> dict[str, float]:
    """Conversations are shorter than the sequence length, by as much as only the run has found out."""
    if not (mean_length := record["data"].get("mean_length")):
        return {}
    cost = estimate(dataclasses.replace(plan, mean_length=mean_length))
    return {"tokens": cost.tokens, "flops": cost.flops}


def _hardware(record: Mapping[str, Any]) -> str:
    return f"{record['processes']} x {record['device']}"
