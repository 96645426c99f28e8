"""The arms of a study. Each has a name, and settings of its own. A kind is the arm that sets only `hc_kind`."""

import itertools
import json
import math
import re
from pathlib import Path
from typing import Any

import yaml

from mhc_configuration.kinds import KINDS
from modeling_mhc.io.loading import short_name
from modeling_mhc.io.storage import fingerprint

from ..config.plan import anchored
from ..config.settings import DATA, OPTION, Settings, lacks_option, parse_setting, read_mapping, settings_in
from .grid import check_size

Arms = dict[str, Settings]

REFUSED = {
    "preset": "use --presets",
    "seed": "use --seeds",
    "num_train_epochs": "use --max-steps",
    "eval_strategy": "the report needs the held-out loss along each run",
    "logging_strategy": "the report needs the training loss along each run",
    "load_best_model_at_end": "the kinds are compared at the same step",
}
_OF_THE_TOKENS = (
    *(*DATA, "data_weights", "tokenizer", "vocab_size"),
    *("eval_data", "eval_sequence_length", "max_eval_sequences"),
)
_REFUSED_IN_AN_ARM = REFUSED | dict.fromkeys(_OF_THE_TOKENS, "the arms' losses must be of the same tokens")
_REFUSED_IN_AN_ARM |= {"max_steps": "use --max-steps", "output_dir": "the study names its runs"}
_REFUSED_IN_AN_ARM["model"] = "every arm starts from the same weights"
_NAME = re.compile(r"[A-Za-z][\w.+=-]*", re.ASCII)  # It is part of a folder's name.


def is_connection_setting(key: str) -> bool:
    """Returns whether a setting belongs to the connection. The stream dtype does not, since `residual` has one too."""
    return key.startswith("hc_") and key != "hc_stream_dtype"


def is_ignored_by(kind: str, key: str) -> bool:
    """Returns whether a kind is the same with any value of the setting."""
    return (kind == "residual" and is_connection_setting(key)) or lacks_option(kind, key)


def as_stored(settings: Settings) -> Settings:
    return dict(json.loads(json.dumps(anchored(settings))))


def shareable(value: Any) -> Any:
    """Shortens the paths in a setting's value, for a report."""
    if isinstance(value, dict):
        return {key: shareable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(shareable, value))
    if not isinstance(value, str) or short_name(value) == value:
        return value
    return short_name(str(Path(value).parent) if Path(value).name == "config.json" else value)


def kind_named_by(name: str) -> str | None:
    """Returns the kind that an arm's name claims, as both `hc` and `hc+hc_mult=2` do."""
    first = name.partition("+")[0]
    return next((kind for kind in (first, first.lower()) if kind in KINDS), None)


def check_arm(name: str, settings: Settings) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"An arm's name must start with a letter, and have only letters, digits and _.+=-; got {name!r}."
        )
    if (kind := kind_named_by(name)) not in (None, settings["hc_kind"]):
        raise ValueError(f"The arm {name} is named after the kind {kind}, so it cannot be {settings['hc_kind']}.")
    for key in settings.keys() & _REFUSED_IN_AN_ARM.keys():
        raise ValueError(f"{key} cannot be set in the arm {name}: {_REFUSED_IN_AN_ARM[key]}.")


def read_arms(path: Path) -> Arms:
    """Reads lines of the form `name: {setting: value, ...}`. An arm is mhc, unless its name or a setting says not."""
    arms: Arms = {}
    check_size(len(lines := read_mapping(path)))
    for key, node in lines:
        name, place = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name.casefold() in map(str.casefold, arms):
            raise ValueError(f"{place}: the arm {name} is there twice.")
        if not isinstance(node, yaml.MappingNode) and node.value:
            raise ValueError(f"{place}: the arm {name} must hold settings, as in `{name}: {{hc_mult: 2}}`.")
        arms[name] = {"hc_kind": kind_named_by(name) or "mhc"} | settings_in(node.value or [], path)
    if not arms:
        raise ValueError(f"{path} has no arm.")
    return arms


def read_sweeps(texts: list[str]) -> dict[str, list[object]]:
    """Parses the values of --vary, each of the form `SETTING=A,B`."""
    sweeps: dict[str, list[object]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        if not (pairs := [parse_setting(name, each) for each in listed.replace(",", " ").split()]):
            raise ValueError(f"--vary must be of the form SETTING=A,B; got {text!r}.")
        if (key := pairs[0][0]) == "hc_options":
            raise ValueError(f"--vary takes one option at a time, as in {OPTION}rank=4,16; got {text!r}.")
        if key in sweeps:
            raise ValueError(f"--vary has {key} twice.")
        sweeps[key] = [value for _, value in pairs]
    return sweeps


def varied(arms: Arms, sweeps: dict[str, list[object]], stored: Arms) -> Arms:
    """Returns each arm with each combination. An arm is not repeated for a setting that its kind ignores."""
    check_size(math.prod(map(len, sweeps.values())))
    result: Arms = {}
    for (name, settings), values in itertools.product(arms.items(), itertools.product(*sweeps.values())):
        changes = dict(zip(sweeps, values, strict=True))
        kind = str(changes.pop("hc_kind", settings["hc_kind"]))
        changes = {key: value for key, value in changes.items() if not is_ignored_by(kind, key)}
        own = as_stored(settings | {"hc_kind": kind} | changes)
        if own in result.values():
            continue
        # A stored arm with a path in its settings keeps its name, since short names depend on the study's other paths.
        has_path = shareable(changes) != changes
        earlier = [each for each in stored if stored[each] == own and has_path]
        label = _label(name, kind if "hc_kind" in sweeps else None, changes)
        if label in result or (has_path and label in stored):
            label += f"-{fingerprint([], own)[:6]}"
        result[earlier[0] if earlier else label] = own
        check_size(len(result))
    for key in sweeps:
        if key.startswith(OPTION) and not any(key in settings for settings in result.values()):
            raise ValueError(f"--vary has {key}, which is an option of none of the study's kinds. Add one to --kinds.")
    return result


def _label(name: str, kind: str | None, changes: Settings) -> str:
    parts = name.split("+")
    if kind:
        parts = [kind, *parts[1:]] if kind_named_by(name) else [*parts, kind]
    parts += (re.sub(r"[^\w.+=-]", "_", f"{key}={shareable(changes[key])}", flags=re.ASCII) for key in changes)
    return "+".join(parts)
