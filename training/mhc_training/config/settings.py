"""The one flat list of settings that flags and a YAML file may give, and how their text becomes values.

`HfArgumentParser` would load torch for `--help`, and takes no union of types such as most of a config's fields have.
"""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import yaml
from huggingface_hub.dataclasses import type_validator
from transformers import TrainingArguments

from mhc_configuration.hc_options import Option
from mhc_configuration.kinds import KINDS
from mhc_configuration.upgraded import CONFIGS

from ..data.sources import DataOptions
from ..lora import Tuning
from ..recipe import Recipe

# These are raw settings, as typed or stored. `make_plan` turns them into the `Plan` that a run uses.
Settings = dict[str, Any]


def _types_of(cls: type) -> dict[str, object]:
    return {field.name: field.type for field in dataclasses.fields(cls) if field.init}


@dataclasses.dataclass(frozen=True)
class RunOptions(Tuning):
    """The settings that belong to neither the model, the recipe, the reading of text nor Trainer."""

    preset: str | None = None
    model: str | None = None
    model_config: str | None = None
    model_type: str | None = None
    tokenizer: str | None = None
    data_weights: str | list[float | int] | None = None
    eval_data: str | None = None
    document_masking: bool = False
    stream_recompute: bool = False
    hc_stream_dtype: str | None = None
    expert_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    max_eval_sequences: int | None = None
    eval_sequence_length: int | None = None


RUN = _types_of(RunOptions)
DATA = _types_of(DataOptions)
RECIPE = _types_of(Recipe)
# The newer names for gradient checkpointing are accepted with every version of Transformers.
TRAINER = {"activation_checkpointing": bool, "activation_checkpointing_kwargs": dict | None} | _types_of(
    TrainingArguments
)
# These settings choose kernels, and change no weights.
IMPLEMENTATIONS = {"attn_implementation": str, "experts_implementation": str}


def model_settings(config_class: type) -> dict[str, object]:
    fields = {key: kind for key, kind in _types_of(config_class).items() if key not in TRAINER | RECIPE}
    return fields | IMPLEMENTATIONS | {"rope_theta": float}


MODEL = {key: kind for config in reversed(CONFIGS.values()) for key, kind in model_settings(config).items()}
_TYPES = MODEL | TRAINER | RECIPE | DATA | RUN | {"output_dir": str, "fsdp": bool | str | None}

_REFUSED = {
    "resume_from_checkpoint": "use --resume, or --model to start anew from a checkpoint's weights",
    "hub_token": "it would be saved with the run. Set HF_TOKEN, or use `hf auth login`",
    "push_to_hub": "it would upload the run's files and not its final model. Use mhc push",
    "dtype": "the weights are trained in float32. Use bf16 for mixed precision",
    "deepspeed": "use FSDP2",
    "auto_find_batch_size": "it would change the global batch. Lower per_device_train_batch_size",
    "train_sampling_strategy": "the seed alone decides the data's order",
    "ignore_data_skip": "a resumed run always continues in its data",
    "save_only_model": "such a checkpoint cannot be resumed",
    "save_on_each_node": "all nodes must share the output folder",
    "enable_jit_checkpoint": "SIGTERM always saves",
}
_UNSET = ("", "null", "~")
OPTION = "hc_options."  # Each of a kind's options is a setting of its own, so that it can be varied alone.


class _Loader(yaml.SafeLoader):
    """A YAML loader that reads 3e-4 as a number. YAML 1.1 reads it as text."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]*\d\.?[eE][-+]?\d+$"), "-+.0123456789")


def among(settings: Settings, group: Mapping[str, object]) -> Settings:
    return {key: value for key, value in settings.items() if key in group}


def model_overrides(settings: Settings) -> Settings:
    """Returns the config fields that the settings give, with the kind's options as one dict."""
    options = {key.removeprefix(OPTION): value for key, value in settings.items() if key.startswith(OPTION)}
    return among(settings, MODEL) | ({"hc_options": options} if options else {})


def lacks_option(kind: str, key: str) -> bool:
    """Returns whether the setting is an option, and one that this kind does not have."""
    return key.startswith(OPTION) and kind in KINDS and key.removeprefix(OPTION) not in KINDS[kind].options


def one_by_one(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Turns `hc_options: {rank: 4}` into `hc_options.rank: 4`, and passes other settings on."""
    for key, value in pairs:
        if key != "hc_options":
            yield key, value
            continue
        for name, each in (value or {}).items():
            option = f"{OPTION}{name}"
            # A number in quotes is read as a number, as it is for any other setting.
            is_quoted = _type_of(option) in (int, float, bool) and isinstance(each, str)
            yield parse_setting(option, each) if is_quoted else (option, each)


def _type_of(key: str) -> Any:
    """Refuses a name that is no setting's. An option has the type of its default in the kinds that declare it."""
    if key.startswith(OPTION):
        declared = [(OPTION + name, default) for kind in KINDS.values() for name, default in kind.options.items()]
        if not (types := {Option if default is None else type(default) for name, default in declared if name == key}):
            known = ", ".join(dict(declared))
            advice = f"The registered kinds have {known}" if known else "A kind of your own needs --plugin"
            raise ValueError(f"{key} is not an option of any kind. {advice}.")
        return types.pop() if len(types) == 1 else Option
    if key in _REFUSED:
        raise ValueError(f"{key} cannot be set: {_REFUSED[key]}.")
    if key not in _TYPES:
        nearest = difflib.get_close_matches(key.lower(), set(_TYPES) - set(_REFUSED), n=1, cutoff=0)[0]
        raise ValueError(f"{key} is not a setting. The nearest is {nearest}.")
    return _TYPES[key]


def check_stored_settings(settings: Settings, path: Path) -> None:
    """Checks the settings in a run's or a study's file as if they had been typed."""
    try:
        for key, value in settings.items():
            # The model's config checks an hc_option's value.
            kind = Option if key.startswith(OPTION) else _type_of(key)
            if not (type(value) is int and float in (kind, *get_args(kind))):
                type_validator(key, value, kind)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path}: {error}") from None


def parse_setting(name: str, text: str) -> tuple[str, object]:
    """Parses a value by the setting's own type: `no` is False for `bf16`, and text for `save_strategy`."""
    # Transformers has two names for one setting.
    key = name.strip().replace("-", "_").replace("gradient_checkpointing", "activation_checkpointing")
    kind = _type_of(key)
    readings: list[object] = [text] if text.strip() not in _UNSET else []
    with suppress(yaml.YAMLError, ValueError):
        value = yaml.load(text, _Loader)
        if type(value) is int and re.fullmatch(r"\s*0\d+\s*", text):
            value = int(text)  # YAML would read a leading 0 as octal.
        if type(value) is int:
            readings = [value, float(value), *readings]
        elif type(value) is float and value.is_integer():
            readings = [value, int(value), *readings]
        elif not isinstance(value, str) and (value is not None or not readings):
            readings = [value, *readings]
    for value in readings:
        with suppress(TypeError):
            type_validator(key, value, kind)
            return key, value
    raise ValueError(f"{key} must be of type {getattr(kind, '__name__', None) or kind}; got {text!r}.")


def read_settings(path: Path) -> Settings:
    return settings_in(read_mapping(path), path)


def read_mapping(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    content = path.read_bytes()  # YAML is UTF-8, or UTF-16 with a byte-order mark, and the library decodes it.
    try:
        root = yaml.compose(content, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{path}{line}: this is not valid YAML ({error.problem}).") from None
    except yaml.reader.ReaderError as error:
        line = f", line {len(content[: error.position + 1].splitlines())}" if error.encoding == "utf-8" else ""
        raise ValueError(f"{path}{line}: this is not valid YAML ({error.reason}). Save it as UTF-8.") from None
    if root is None:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ValueError(f"{path}: it must hold lines of the form `setting: value`.")
    return list(root.value)


def settings_in(entries: list[tuple[yaml.Node, yaml.Node]], path: Path) -> Settings:
    settings: Settings = {}
    for name, node in entries:
        try:
            for key, value in one_by_one([_parse_entry(str(name.value), node)]):
                if key in settings:
                    raise ValueError(f"{key} is set twice.")
                settings[key] = value
        except ValueError as error:
            raise ValueError(f"{path}, line {name.start_mark.line + 1}: {error}") from None
    return settings


def _parse_entry(name: str, node: yaml.Node) -> tuple[str, object]:
    if isinstance(node, yaml.ScalarNode):
        return parse_setting(name, node.value)
    key = name.replace("-", "_")
    if isinstance(node, yaml.MappingNode) and (key not in _TYPES or key in RUN | DATA):
        inner = [str(entry.value) for entry, _ in node.value]
        if any(each in _TYPES for each in inner):
            raise ValueError(f"settings have no sections. Move {', '.join(inner)} out of {name}, to the top level.")
    key, value = parse_setting(name, yaml.serialize(node))
    if isinstance(value, str):
        raise ValueError(f"{key} takes one value, not a list or a mapping.")
    return key, value
