"""Defines a study from `study.json` and the command. Its grid may change, and its settings may not."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mhc_configuration.kinds import KINDS
from modeling_mhc.io.formats import STUDY
from modeling_mhc.io.formats.migrations import study_file
from modeling_mhc.io.loading import repo_and_revision

from ..config.settings import OPTION, Settings, check_stored_settings
from ..recipe import FINE_TUNING, RECIPES, Recipe
from .arms import REFUSED, Arms, as_stored, check_arm, read_arms, read_sweeps, varied
from .folders import RunFolders
from .grid import Grid
from .pretrained import Pretrained

# These settings may change on resuming, since the documents that they give are compared instead.
_READER_SETTINGS = ("data", "eval_data", "text_field", "encoding", "quoting")
_NEW_STUDY = {"kinds": ["residual", "hc", "mhc"], "presets": ["tiny"], "seeds": 3}
_REFUSED = REFUSED | {"hc_kind": "use --kinds"}


@dataclass
class Definition:
    folder: Path
    settings: Settings  # The settings that all arms share.
    grid: Grid
    arms: Arms  # This includes arms that only an earlier command asked for.
    recipes: dict[str, Recipe]  # A study stores its recipes, so that its runs stay comparable if a default changes.
    run_folders: RunFolders
    stored_arms: set[str]  # The arms that are already in `study.json`. A new study has none.
    notice: str | None  # A message for the user, if the study was migrated.
    pretrained: Pretrained | None  # The model that --model names.

    def recipe(self, preset: str) -> Recipe:
        return self.recipes.get(preset, RECIPES["tiny"])  # `make_plan` refuses an unknown preset.

    def stored(self) -> dict[str, Any]:
        """Returns the content of `study.json`."""
        recipes = {preset: dataclasses.asdict(recipe) for preset, recipe in self.recipes.items()}
        rest = {"settings": self.settings, "recipes": recipes, "arms": self.arms, "runs": self.run_folders.stored()}
        model = {"model_stamp": self.pretrained.stamp} if self.pretrained else {}
        return STUDY.stamped(self.grid._asdict() | rest | model)


def define(
    folder: Path,
    settings: Settings,
    max_steps: list[int] | None = None,
    arms: Path | None = None,
    vary: list[str] | None = None,
    **given: Any,
) -> Definition:
    """Returns the study's definition. `given` has fields of `Grid`, and a stored study supplies the defaults."""
    for key in _REFUSED.keys() & settings.keys():
        raise ValueError(f"{key} cannot be set in a comparison: {_REFUSED[key]}.")
    if given.get("learning_rates") and "learning_rate" in settings:
        raise ValueError("Give learning_rate or --learning-rates, not both.")
    path, settings = study_file(folder), as_stored(settings)
    earlier = _read(path)
    if max_steps and (len(max_steps) > 1 or earlier.get("budgets")):
        given["budgets"] = max_steps
    elif max_steps:
        settings["max_steps"] = max_steps[0]
    if "settings" in earlier:
        if settings.get("model") == repo_and_revision(earlier["settings"].get("model") or "")[0]:
            del settings["model"]  # The study keeps the commit that it began with.
        _check_unchanged(settings, earlier["settings"], folder)
        settings = earlier["settings"] | settings

    chosen = _choose_arms(earlier, given.get("kinds"), read_arms(arms) if arms else {}, read_sweeps(vary or []))
    fields: dict[str, Any] = {key: given.get(key) or earlier.get(key) for key in Grid._fields}
    grid = Grid(**fields)._replace(kinds=list(chosen))
    pretrained = _pretrained(settings, earlier, folder)
    if pretrained:
        settings["model"] = pretrained.name
        if given.get("presets"):
            raise ValueError("Give --model or --presets, not both: each decides the architecture and the recipe.")
        has_rate = grid.learning_rates or any("learning_rate" in each for each in (settings, *chosen.values()))
        is_searched = not (has_rate or grid.tuning_seeds or "settings" in earlier)
        grid = grid._replace(presets=[FINE_TUNING], tuning_seeds=1 if is_searched else grid.tuning_seeds)
    _check_arms(chosen, earlier["arms"], grid, folder)
    recipes, run_folders = _recipes(earlier["recipes"], path), RunFolders(path, earlier["runs"])
    every_arm, stored_arms = earlier["arms"] | chosen, set(earlier["arms"])
    notice = earlier.get("notice")
    return Definition(folder, settings, grid, every_arm, recipes, run_folders, stored_arms, notice, pretrained)


def _pretrained(settings: Settings, earlier: dict[str, Any], folder: Path) -> Pretrained | None:
    if not settings.get("model"):
        return None
    pretrained = Pretrained(settings["model"], folder / "models")
    if "model_stamp" in earlier and earlier["model_stamp"] != pretrained.stamp:
        raise ValueError(
            f"The study in {folder} began with other weights than {settings['model']} has now, so the runs could not "
            "be compared. Pass the original weights as --model, or choose another --output-dir."
        )
    return pretrained


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():
        if path.with_name("run.json").exists():
            raise FileExistsError(f"{path.parent} holds a training run, and not a study. Choose another --output-dir.")
        return _NEW_STUDY | {"arms": {}, "recipes": {}, "runs": []}
    earlier = STUDY.read(path)
    for settings in (earlier["settings"], *earlier["arms"].values()):
        check_stored_settings(settings, path)
    return earlier


def _check_unchanged(settings: Settings, earlier: Settings, folder: Path) -> None:
    """Refuses a changed setting. The model may have moved, since it is known by its weights."""
    for key, value in settings.items():
        if earlier.get(key) != value and key not in _READER_SETTINGS and not (key == "model" and key in earlier):
            had = f"{key} = {earlier[key]!r}" if key in earlier else f"the default {key}"
            raise ValueError(f"The study in {folder} has {had}, not {value!r}. Choose another --output-dir.")


def _choose_arms(earlier: dict[str, Any], kinds: list[str] | None, named: Arms, sweeps: Settings) -> Arms:
    stored: Arms = earlier["arms"]
    names = kinds or ([] if named else earlier["kinds"])
    chosen = {name: stored.get(name, {"hc_kind": name}) for name in names} | named
    if sweeps and not (kinds or named):
        bases = [arm["hc_kind"] for arm in chosen.values()] if stored else ["residual", *_kinds_to_vary(sweeps)]
        chosen = {kind: {"hc_kind": kind} for kind in bases}
    chosen = {name: as_stored(settings) for name, settings in chosen.items()}
    return varied(chosen, sweeps, stored) if sweeps else chosen


def _kinds_to_vary(sweeps: Settings) -> list[str]:
    """Returns the kinds that have one of the varied options, or else mhc."""
    return [name for name, kind in KINDS.items() if any(OPTION + each in sweeps for each in kind.options)] or ["mhc"]


def _check_arms(chosen: Arms, stored: Arms, grid: Grid, folder: Path) -> None:
    if len(chosen) < 2:
        raise ValueError("--kinds must name at least two kinds to compare, unless --vary or --arms gives more.")
    grid.variants()  # This call refuses a grid that is too large.
    for name, settings in chosen.items():
        if stored.get(name) != settings:
            check_arm(name, settings)
        for flag, sweep in (("--learning-rates", grid.learning_rates), ("--tuning-seeds", grid.tuning_seeds)):
            if "learning_rate" in settings and sweep:
                raise ValueError(f"Give the arm {name} a learning_rate or give {flag}, not both.")
        if settings != (had := stored.get(name, settings)):
            raise ValueError(f"The arm {name} in {folder} has {had}, not {settings}. Give it another name.")
    for name, settings in chosen.items():
        first = next(other for other in chosen if chosen[other] == settings)
        if first != name and not {first, name} <= stored.keys():
            raise ValueError(
                f"The arms {first} and {name} have the same settings, {settings}. An arm is mhc unless it sets "
                "hc_kind or is named after a kind, and a kind of your own needs --plugin."
            )


def _recipes(stored: dict[str, Settings], path: Path) -> dict[str, Recipe]:
    try:
        return RECIPES | {preset: Recipe(**fields) for preset, fields in stored.items()}
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} has a damaged recipe: {error}") from None
