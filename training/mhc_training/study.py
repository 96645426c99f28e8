"""Trains several kinds alike: a seed gives each the same data order, and the same weights wherever they share one."""

import gc
import itertools
import json
import logging
import math
import signal
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from accelerate.utils import wait_for_everyone

from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.storage import read_versioned

from .config.estimates import estimate, memory_shortage
from .config.plan import anchored, make_plan, recorded_stream_dtype
from .config.settings import Settings, stored_settings
from .recipe import RECIPES
from .run import train
from .run_dir.folder import RunFolder
from .run_dir.record import read_record

FORMAT_VERSION = 2
_logger = logging.getLogger("mhc_training")

_DEFAULTS = {"kinds": ["residual", "hc", "mhc"], "presets": ["tiny"], "seeds": 3}
_SHORTER_RUNS = {"tiny": 150, "deep": 150}  # Steps, so that nine runs suit a laptop.
_EVALUATIONS = 10
_ENDINGS = ("config.json", "diverged.txt")
_REFUSED = {
    "hc_kind": "use --kinds",
    "preset": "use --presets",
    "seed": "use --seeds",
    "num_train_epochs": "use --max-steps",
    "model": "every kind starts from the same random weights",
    "eval_strategy": "the report needs the held-out loss along each run",
    "logging_strategy": "the report needs the training loss along each run",
    "load_best_model_at_end": "the kinds are compared at the same step",
}


class Study:
    """What an earlier study in the folder had is the default. Kinds, presets and seeds may change; settings may not."""

    def __init__(self, folder: Path, settings: Settings, **grid: Any) -> None:
        self.output = OutputFolder(folder, "study", lambda: ["study.json"])
        for key in _REFUSED.keys() & settings.keys():
            raise ValueError(f"{key} cannot be set in a comparison: {_REFUSED[key]}.")
        self.folder, self.path = folder, folder / "study.json"
        self.settings: Settings = json.loads(json.dumps(anchored(settings)))
        earlier: dict[str, Any] = _DEFAULTS
        if self.path.exists():
            earlier = read_versioned(self.path, FORMAT_VERSION, ["settings", *_DEFAULTS])
            self._take_settings(stored_settings(earlier, self.path))
        elif (folder / "run.json").exists():
            raise FileExistsError(f"{folder} has a run.json that is no study's. Choose another --output-dir.")
        self.grid: dict[str, Any] = {key: grid.get(key) or earlier[key] for key in _DEFAULTS}
        if len(self.grid["kinds"]) < 2:
            raise ValueError("--kinds must name at least two kinds to compare.")
        self._as_begun: Settings = {}
        self._check_every_plan()

    def _take_settings(self, earlier: Any) -> None:
        for key, value in self.settings.items():
            if earlier.get(key) != value:
                had = f"{key} = {earlier[key]!r}" if key in earlier else f"the default {key}"
                raise ValueError(f"The study in {self.folder} has {had}, not {value!r}. Choose another --output-dir.")
        self.settings = earlier

    def _check_every_plan(self) -> None:
        self._costs: dict[tuple[str, str], dict[str, float]] = {}
        for preset, kind in itertools.product(self.grid["presets"], self.grid["kinds"]):
            plan = make_plan(self._settings_of(preset, kind, seed=0), self.folder)
            cost = estimate(plan)
            if shortage := memory_shortage(plan, cost):
                raise MemoryError(shortage)
            self._costs[preset, kind] = {"steps": plan.recipe.max_steps, "tokens": cost.tokens, "flops": cost.flops}
        self.is_main_process = plan.args.should_save
        if begun := next(self.folder.glob("runs/*-*-seed*/run.json"), None):  # Further runs must be comparable with it.
            self._as_begun["hc_stream_dtype"] = recorded_stream_dtype(read_record(begun), plan.args)

    def _settings_of(self, preset: str, kind: str, seed: int) -> Settings:
        recipe = RECIPES.get(preset, RECIPES["tiny"])  # `make_plan` refuses an unknown preset.
        steps = self.settings.get("max_steps", _SHORTER_RUNS.get(preset, recipe.max_steps))
        defaults: Settings = {
            "max_steps": steps,
            "eval_steps": math.ceil(steps / _EVALUATIONS),
            "max_eval_sequences": 64,
            "save_total_limit": 1,
        }
        return defaults | self._as_begun | self.settings | {"preset": preset, "hc_kind": kind, "seed": seed}

    def _runs(self) -> list[tuple[str, str, int, Path]]:
        # Kinds take turns, so that a drift in the machine's speed reaches them alike.
        grid = itertools.product(range(self.grid["seeds"]), self.grid["presets"], self.grid["kinds"])
        return [(preset, kind, seed, self.folder / f"runs/{preset}-{kind}-seed{seed}") for seed, preset, kind in grid]

    def train(self) -> signal.Signals | None:
        """Takes each run to its end, or to where it diverges. Returns the signal that stopped it early."""
        wait_for_everyone()
        with self.output.locked() if self.is_main_process else nullcontext():
            if self.is_main_process:
                self.output.write_json(
                    self.path.name, {"format_version": FORMAT_VERSION, **self.grid, "settings": self.settings}
                )
            for number, (preset, kind, seed, path) in enumerate(runs := self._runs(), start=1):
                is_over = (path / "run.json").exists() and any((path / name).exists() for name in _ENDINGS)
                _logger.info(f"Run {number} of {len(runs)}: {path.name}" + ", kept from before" * is_over)
                if not is_over and (stopped_by := self._train(self._settings_of(preset, kind, seed), path)):
                    return stopped_by
        return None

    def _train(self, settings: Settings, path: Path) -> signal.Signals | None:
        gc.collect()  # The last run's model.
        try:
            return train(settings, path, resume=True)
        except FloatingPointError as error:  # A result of the study, and no failure of it.
            _logger.warning(cause := str(error.__cause__ or error))
            if self.is_main_process:
                OutputFolder(path, "study").write("diverged.txt", cause)
            return None

    def results(self) -> list[dict[str, Any]]:
        return [
            {"preset": preset, "kind": kind, "seed": seed, "folder": path, "rows": RunFolder(path).rows()}
            | self._costs[preset, kind]
            | {"diverged": note.read_text(encoding="utf-8") if (note := path / "diverged.txt").exists() else None}
            for preset, kind, seed, path in self._runs()
        ]
