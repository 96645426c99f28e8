"""Trains several arms alike: a seed gives each the same data order, and the same weights wherever they share one."""

import dataclasses
import gc
import itertools
import json
import logging
import math
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.utils import wait_for_everyone

from mhc_configuration.kinds import kind_of
from mhc_kernels.autograd import is_fused
from modeling_mhc.connections.base import StreamConnection
from modeling_mhc.io.formats import STUDY
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.sizes import skeleton
from modeling_mhc.processes import of_the_first

from ..config.cost.estimates import estimate, memory_shortage
from ..config.idle_settings import IdleSettingError
from ..config.plan import Plan, anchored, build_config, idle_in_new_run, make_plan
from ..config.settings import Settings, check_stored_settings
from ..loop.guards import StopOnSignal, runaway_loss
from ..loop.preparation import changed_input
from ..recipe import RECIPES, Recipe
from ..run import train
from ..run_dir.folder import RunFolder
from ..run_dir.record import read_record
from .arms import REFUSED, Arms, check_arm, read_arms, read_sweeps, varied
from .folders import RunFolders, RunKey
from .preview import preview
from .tuning import FIRST_TUNING_SEED, Losses, best_rate, search

_logger = logging.getLogger("mhc_training")

_DEFAULTS = {"kinds": ["residual", "hc", "mhc"], "presets": ["tiny"], "seeds": 3}
_SWEEPS = ("learning_rates", "budgets", "tuning_seeds")  # None, in a study that does without.
_SHORTER_RUNS = {"tiny": 150, "deep": 150}  # Steps, so that nine runs suit a laptop.
_EVALUATIONS = 10
_ENDINGS = ("config.json", "diverged.txt")
_OF_READING = ("data", "eval_data", "text_field", "encoding", "quoting")  # `_check_inputs` compares the documents.
_WHILE_SEARCHING = "\nThe grid may still widen, and the reported runs will take each arm's best learning rate."
_REFUSED = REFUSED | {"hc_kind": "use --kinds"}


class _Variant(NamedTuple):
    """What the seeds repeat. None is the study's one value."""

    preset: str
    kind: str  # The arm's name.
    max_steps: int | None
    learning_rate: float | None


class _Run(NamedTuple):
    variant: _Variant
    seed: int
    path: Path


class Study:
    """What an earlier study in the folder had is the default. The grid may change; settings may not."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        max_steps: list[int] | None = None,
        arms: Path | None = None,
        vary: list[str] | None = None,
        **grid: Any,
    ) -> None:
        self.output = OutputFolder(folder, "study")
        for key in _REFUSED.keys() & settings.keys():
            raise ValueError(f"{key} cannot be set in a comparison: {_REFUSED[key]}.")
        self.folder, self.path = folder, folder / "study.json"
        self.settings: Settings = json.loads(json.dumps(anchored(settings)))
        earlier: dict[str, Any] = _DEFAULTS | {"arms": {}, "recipes": {}, "runs": []}
        if self.path.exists():
            earlier = STUDY.read(self.path)
            check_stored_settings(earlier["settings"], self.path)
        elif (folder / "run.json").exists():
            raise FileExistsError(f"{folder} has a run.json that is no study's. Choose another --output-dir.")
        if max_steps and (len(max_steps) > 1 or earlier.get("budgets")):
            grid["budgets"] = max_steps
        elif max_steps:
            self.settings["max_steps"] = max_steps[0]
        if grid.get("learning_rates") and "learning_rate" in settings:
            raise ValueError("Give learning_rate or --learning-rates, not both.")
        if self.path.exists():
            self._take_settings(earlier["settings"])
        self.grid: dict[str, Any] = {key: grid.get(key) or earlier.get(key) for key in (*_DEFAULTS, *_SWEEPS)}
        self._choose_arms(earlier, grid.get("kinds"), read_arms(arms) if arms else {}, read_sweeps(vary or []))
        self._recipes, self._notice = self._read_recipes(earlier["recipes"]), earlier.get("notice")
        self._folders = RunFolders(self.path, earlier["runs"])
        self._check_every_plan()
        for key in settings:
            if all(key in self._idle[variant] for variant in self._variants):
                raise IdleSettingError(key, self._idle[self._variants[0]][key])

    def _choose_arms(self, earlier: dict[str, Any], kinds: list[str] | None, named: Arms, sweeps: Settings) -> None:
        self._arms: Arms = dict(earlier["arms"])
        for settings in self._arms.values():
            check_stored_settings(settings, self.path)
        chosen = {name: self._arm(name) for name in kinds or ([] if named else self.grid["kinds"])} | named
        if sweeps and not (kinds or named):
            bases = [arm["hc_kind"] for arm in chosen.values()] if self.path.exists() else ["residual", "mhc"]
            chosen = {kind: {"hc_kind": kind} for kind in bases}
        for name, settings in (chosen := varied(chosen, sweeps) if sweeps else chosen).items():
            check_arm(name, settings)
            for sweep in ("learning_rates", "tuning_seeds"):
                if "learning_rate" in settings and self.grid[sweep]:
                    flag = sweep.replace("_", "-")
                    raise ValueError(f"Give the arm {name} a learning_rate or give --{flag}, not both.")
            settings = json.loads(json.dumps(anchored(settings)))
            if settings != (had := self._arms.get(name, settings)):
                raise ValueError(f"The arm {name} in {self.folder} has {had}, not {settings}. Give it another name.")
            self._arms[name] = settings
        self.grid["kinds"] = list(chosen)
        if len(chosen) < 2:
            raise ValueError("--kinds must name at least two kinds to compare, unless --vary or --arms gives more.")

    def _arm(self, name: str) -> Settings:
        return self._arms.get(name, {"hc_kind": name})

    def _take_settings(self, earlier: Any) -> None:
        for key, value in self.settings.items():
            if earlier.get(key) != value and key not in _OF_READING:
                had = f"{key} = {earlier[key]!r}" if key in earlier else f"the default {key}"
                raise ValueError(f"The study in {self.folder} has {had}, not {value!r}. Choose another --output-dir.")
        self.settings = earlier | self.settings

    def _read_recipes(self, stored: dict[str, Settings]) -> dict[str, Recipe]:
        """A study keeps its presets' recipes, as a run keeps its own, so that all of its runs are comparable."""
        try:
            return RECIPES | {preset: Recipe(**fields) for preset, fields in stored.items()}
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{self.path} has a damaged recipe: {error}") from None

    def _check_every_plan(self) -> None:
        axes = [self.grid[key] or [None] for key in ("presets", "budgets", "learning_rates", "kinds")]
        self._facts: dict[_Variant, dict[str, Any]] = {}
        self._plans: dict[_Variant, Plan] = {}
        self._idle: dict[_Variant, dict[str, str]] = {}  # The shared settings that it cannot use, and why.
        self._variants = [_Variant(preset, kind, steps, rate) for preset, steps, rate, kind in itertools.product(*axes)]
        for variant in self._variants:
            self._check_plan(variant)
        args = self._plans[self._variants[-1]].args
        self.is_main_process, self._device = args.should_save, args.device
        self._runs = self._list_runs()
        for _, _, path in self._runs:
            if (path / "run.json").exists():  # Refuses a user's kind that has been edited since.
                build_config(read_record(path / "run.json")["model"], {})

    def _check_plan(self, variant: _Variant) -> None:
        idle = idle_in_new_run(self._settings_of(variant, seed=0), self.folder)
        self._idle[variant] = {key: reason for key, reason in idle.items() if key not in self._arm(variant.kind)}
        plan = self._plan(variant)
        cost = estimate(plan)
        if shortage := memory_shortage(plan, cost):
            raise MemoryError(shortage)
        self._plans[variant] = plan
        self._facts[variant] = {
            **{"preset": variant.preset, "kind": variant.kind, "steps": self._steps(variant), "tokens": cost.tokens},
            **{"learning_rate": plan.recipe.learning_rate, "is_swept": variant.learning_rate is not None},
            **{"flops": cost.flops, "full_rate_share": plan.recipe.full_rate_share},
            **{"parameters": cost.parameters, "is_plain_pytorch": _is_plain_pytorch(plan)},
        }

    def _list_runs(self) -> list[_Run]:
        """Lists the runs as far as the finished ones tell. A later call changes none before the first unfinished."""
        trials: list[_Run] = []
        variants = self._variants
        if self.grid["tuning_seeds"]:
            searches = [self._search(each) for each in dict.fromkeys(map(_at_any_rate, variants))]
            trials, variants = [run for runs, _ in searches for run in runs], [best for _, best in searches]
        # Kinds take turns, so that a drift in the machine's speed reaches them alike.
        return trials + [self._run(variant, seed) for seed in range(self.grid["seeds"]) for variant in variants]

    def _search(self, variant: _Variant) -> tuple[list[_Run], _Variant]:
        """Gives its runs on the tuning seeds, and itself at its best learning rate, or at the first until then."""
        first = max(FIRST_TUNING_SEED, self.grid["seeds"])

        def runs_at(rate: float) -> list[_Run]:
            return [
                self._run(variant._replace(learning_rate=rate), first + n) for n in range(self.grid["tuning_seeds"])
            ]

        grid = self.grid["learning_rates"] or [self._facts[variant]["learning_rate"]]
        # Only rank 0 is sure to see the files that it has just written.
        rates, best = search(grid, lambda rate: of_the_first(partial(self._losses, runs_at(rate))))
        return [run for rate in rates for run in runs_at(rate)], variant._replace(learning_rate=best or rates[0])

    def _losses(self, runs: list[_Run]) -> Losses:
        """Gives the runs' final losses, or none until all of the runs are over."""
        if not all(_is_over(run.path) for run in runs):
            return []
        return [_final_loss(self._result(*run)) for run in runs]

    def _run(self, variant: _Variant, seed: int) -> _Run:
        if variant not in self._plans:
            self._check_plan(variant)
        recipe = self._plans[variant].recipe
        key = RunKey(variant.preset, variant.kind, recipe.max_steps, recipe.learning_rate, seed)
        steps = f"-steps{variant.max_steps}" if variant.max_steps else ""
        rate = f"-lr{recipe.learning_rate}" if variant.learning_rate is not None else ""
        return _Run(
            variant, seed, self._folders.assign(key, f"{variant.preset}-{variant.kind}{steps}{rate}-seed{seed}")
        )

    def _plan(self, variant: _Variant) -> Plan:
        return make_plan(self._settings_of(variant, seed=0), self.folder, preset_recipe=self._recipe(variant.preset))

    def _recipe(self, preset: str) -> Recipe:
        return self._recipes.get(preset, RECIPES["tiny"])  # `make_plan` refuses an unknown preset.

    def _steps(self, variant: _Variant) -> int:
        """Counts steps of the study's batch size, whatever the arm's own is."""
        usual = _SHORTER_RUNS.get(variant.preset, self._recipe(variant.preset).max_steps)
        return int(variant.max_steps or self.settings.get("max_steps", usual))

    def _steps_for_the_same_tokens(self, variant: _Variant) -> int:
        shared = dataclasses.asdict(self._recipe(variant.preset)) | self.settings
        tokens, own = (
            each["global_batch_size"] * each["sequence_length"] for each in (shared, shared | self._arm(variant.kind))
        )
        steps, left = divmod(self._steps(variant) * tokens, max(1, own))
        if left:
            raise ValueError(
                f"The arm {variant.kind} must read as many tokens as the others, in whole steps of {own:,}."
            )
        return int(steps)

    def _settings_of(self, variant: _Variant, seed: int) -> Settings:
        preset, steps = variant.preset, self._steps_for_the_same_tokens(variant)
        has_curves = variant.max_steps == max(self.grid["budgets"] or [None])
        defaults: Settings = {
            "eval_steps": math.ceil(steps / _EVALUATIONS) if has_curves else steps,
            "max_eval_sequences": 64,
            "save_total_limit": 1,
        }
        own = self._arm(variant.kind) | {"preset": preset, "seed": seed, "max_steps": steps}
        rate = {"learning_rate": variant.learning_rate} if variant.learning_rate else {}
        settings = defaults | self.settings | own | rate
        return {key: value for key, value in settings.items() if key not in self._idle.get(variant, ())}

    def dry_run(self) -> str:
        runs = [(path, variant[:2], self._plans[variant], _is_over(path)) for variant, _, path in self._runs]
        is_searching = any(seed >= self.grid["seeds"] and not _is_over(path) for _, seed, path in self._runs)
        return preview(runs) + _WHILE_SEARCHING * is_searching

    def train(self) -> signal.Signals | None:
        """Takes each run to its end, or to where it diverges. Returns the signal that stopped it early."""
        self._check_inputs(self._runs[0][0])
        wait_for_everyone()
        with self.output.locked() if self.is_main_process else nullcontext():
            self._save_study()
            if self.is_main_process:
                self._log_notices()
            number = 0
            while number < len(self._runs):
                (variant, seed, path), number = self._runs[number], number + 1
                is_over = _is_over(path)
                _logger.info(f"Run {number} of {len(self._runs)}: {path.name}" + ", kept from before" * is_over)
                if not is_over:
                    self._check_inputs(variant)  # Again, since a study takes hours.
                    if stopped_by := self._train(variant, seed, path):
                        return stopped_by
                    if seed >= self.grid["seeds"]:
                        self._runs = self._list_runs()
                        self._save_study()
        return None

    def _save_study(self) -> None:
        """Writes `study.json`, which must have a run's folder before the run begins."""
        if self.is_main_process:
            recipes = {preset: dataclasses.asdict(recipe) for preset, recipe in self._recipes.items()}
            stored = {"settings": self.settings, "recipes": recipes, "arms": self._arms, "runs": self._folders.stored()}
            self.output.write_json(self.path.name, STUDY.stamped(self.grid | stored))

    def _log_notices(self) -> None:
        if self._notice:
            _logger.warning(self._notice)
        idle = {(variant.kind, *each) for variant in self._variants for each in self._idle[variant].items()}
        for arm, key, reason in sorted(idle):
            _logger.warning(f"The arm {arm} runs without {key}, which would have no effect: {reason}.")

    def _check_inputs(self, variant: _Variant) -> None:
        """Refuses data, a tokenizer or a config that has changed, since the settings hold only their names."""
        plan = self._plan(variant)
        for path in of_the_first(lambda: sorted(self.folder.glob("runs/*-*-seed*/run.json"))):
            if changed := changed_input(path.parent, read_record(path), plan):
                raise ValueError(
                    f"The {changed} has changed since {path.parent} was trained, so the runs could not be compared. "
                    "Put it back, or choose another --output-dir."
                )

    def _train(self, variant: _Variant, seed: int, path: Path) -> signal.Signals | None:
        gc.collect()  # The last run's model.
        settings, signals = self._settings_of(variant, seed), StopOnSignal()
        try:
            train(settings, path, resume=True, signals=signals, preset_recipe=self._recipe(variant.preset))
        except FloatingPointError as error:  # A result of the study, and no failure of it.
            _logger.warning(cause := str(error.__cause__ or error))
            if self.is_main_process:
                OutputFolder(path, "study").write("diverged.txt", cause)
        return signals.received_by_any(self._device)

    def results(self) -> list[dict[str, Any]]:
        """A run helps to choose its arm's learning rate (`is_trial`), gives its figures (`is_reported`), or both."""
        results = [self._result(*run) for run in self._runs]
        losses: dict[_Variant, dict[float, Losses]] = {}
        for run, result in zip(self._runs, results, strict=True):
            result["is_trial"] = run.seed >= self.grid["seeds"] or not self.grid["tuning_seeds"]
            if result["is_trial"]:
                by_rate = losses.setdefault(_at_any_rate(run.variant), {})
                by_rate.setdefault(result["learning_rate"], []).append(_final_loss(result))
        best = {variant: best_rate(by_rate) for variant, by_rate in losses.items()}
        for run, result in zip(self._runs, results, strict=True):
            is_best = result["learning_rate"] == best[_at_any_rate(run.variant)]
            result["is_reported"] = is_best and run.seed < self.grid["seeds"]
        return results

    def _result(self, variant: _Variant, seed: int, path: Path) -> dict[str, Any]:
        rows, note = RunFolder(path).rows(), path / "diverged.txt"
        cause = (
            note.read_text(encoding="utf-8")
            if note.exists()
            else runaway_loss(rows, self._plans[variant].config.vocab_size)
        )
        steps, own_steps = self._steps(variant), self._plans[variant].recipe.max_steps
        if own_steps != steps:  # An arm with another batch is shown by the study's steps that hold as many tokens.
            rows = [row | {"step": row["step"] * steps / own_steps} for row in rows]
        return self._facts[variant] | {"seed": seed, "folder": path, "rows": rows, "diverged": cause}


def _final_loss(result: dict[str, Any]) -> float | None:
    return None if result["diverged"] else [row["eval_loss"] for row in result["rows"] if "eval_loss" in row][-1]


def _at_any_rate(variant: _Variant) -> _Variant:
    return variant._replace(learning_rate=None)


def _is_over(run: Path) -> bool:
    return (run / "run.json").exists() and any((run / name).exists() for name in _ENDINGS)


def _is_plain_pytorch(plan: Plan) -> bool:
    """Whether its connections compute their maps, or all that they do, with no kernel of ours."""
    connection = skeleton(plan.config).get_decoder().layers[0].attn_hc
    if not isinstance(connection, StreamConnection):
        return not kind_of(plan.config).is_fused
    source = connection.source(connection.fn, connection.base, connection.scale)
    return not is_fused(connection.backend_for(plan.args.device, plan.stream_dtype), source, connection.num_streams)
