"""The arms of a study. Each has a name, and settings of its own. A kind is the arm that sets only `hc_kind`."""

import itertools
import re
from pathlib import Path

import yaml

from ..config.settings import DATA, Settings, parse_setting, read_mapping, settings_in

Arms = dict[str, Settings]

REFUSED = {
    "preset": "use --presets",
    "seed": "use --seeds",
    "num_train_epochs": "use --max-steps",
    "model": "every kind starts from the same random weights",
    "eval_strategy": "the report needs the held-out loss along each run",
    "logging_strategy": "the report needs the training loss along each run",
    "load_best_model_at_end": "the kinds are compared at the same step",
}
_OF_THE_TOKENS = (*DATA, "data_weights", "eval_data", "tokenizer", "vocab_size", "max_eval_sequences")
_REFUSED_IN_AN_ARM = REFUSED | dict.fromkeys(_OF_THE_TOKENS, "the arms' losses must be of the same tokens")
_REFUSED_IN_AN_ARM |= {"max_steps": "use --max-steps", "output_dir": "the study names its runs"}
_NAME = re.compile(r"[A-Za-z][\w.+=-]*", re.ASCII)  # It is part of a folder's name.


def check_arm(name: str, settings: Settings) -> None:
    if not _NAME.fullmatch(name):
        raise ValueError(
            f"An arm's name must start with a letter, and have only letters, digits and _.+=-; got {name!r}."
        )
    for key in settings.keys() & _REFUSED_IN_AN_ARM.keys():
        raise ValueError(f"{key} cannot be set in the arm {name}: {_REFUSED_IN_AN_ARM[key]}.")


def read_arms(path: Path) -> Arms:
    """Lines of the form `name: {setting: value, ...}`."""
    arms: Arms = {}
    for key, node in read_mapping(path):
        name, place = str(key.value), f"{path}, line {key.start_mark.line + 1}"
        if name.casefold() in map(str.casefold, arms):
            raise ValueError(f"{place}: the arm {name} is there twice.")
        if not isinstance(node, yaml.MappingNode) and node.value:
            raise ValueError(f"{place}: the arm {name} must hold settings, as in `{name}: {{hc_mult: 2}}`.")
        arms[name] = {"hc_kind": "mhc"} | settings_in(node.value or [], path)
    if not arms:
        raise ValueError(f"{path} has no arm.")
    return arms


def read_sweeps(texts: list[str]) -> dict[str, list[object]]:
    """From `SETTING=A,B`."""
    sweeps: dict[str, list[object]] = {}
    for text in texts:
        name, _, listed = text.partition("=")
        if not (pairs := [parse_setting(name, each) for each in listed.replace(",", " ").split()]):
            raise ValueError(f"--vary must be of the form SETTING=A,B; got {text!r}.")
        if (key := pairs[0][0]) in sweeps:
            raise ValueError(f"--vary has {key} twice.")
        sweeps[key] = [value for _, value in pairs]
    return sweeps


def varied(arms: Arms, sweeps: dict[str, list[object]]) -> Arms:
    """Each arm with each combination. `residual` is not repeated for the settings that it ignores."""
    result: Arms = {}
    for (name, settings), values in itertools.product(arms.items(), itertools.product(*sweeps.values())):
        changes = dict(zip(sweeps, values, strict=True))
        kind = changes.pop("hc_kind", None)
        own = settings | ({"hc_kind": kind} if kind else {})
        if own["hc_kind"] == "residual":
            changes = {key: value for key, value in changes.items() if not key.startswith("hc_")}
        labels = (re.sub(r"[^\w.+=-]", "_", f"{key}={value}", flags=re.ASCII) for key, value in changes.items())
        is_bare = settings == {"hc_kind": name}
        result["+".join([str(own["hc_kind"]) if is_bare else name + f"+{kind}" * bool(kind), *labels])] = own | changes
    return result
