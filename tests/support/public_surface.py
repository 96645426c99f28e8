"""What programs can name: each public callable with its parameters, and each command with its flags."""

import argparse
import dataclasses
import importlib
import inspect

from transformers import DeepseekV3Config

import modeling_mhc
from mhc_cli.main import build_parser
from mhc_configuration.heads import stock_class_names
from mhc_configuration.upgraded import UPGRADED_CONFIGS

_PACKAGES = ("modeling_mhc", "mhc_configuration", "mhc_kernels", "mhc_training", "mhc_eval")
_INTERNAL = {
    "add_connections",
    "backend_for",
    "restrict",
    "source",
    "declare_connections",
    "forget_source",
    "init_own_weights",
    "initial_values",
    "initialise",
    "validate_fields",
}


def _parameters(function):
    """One that is known by its name alone starts with a star."""
    return [
        "*" * (each.kind > each.POSITIONAL_OR_KEYWORD)
        + each.name
        + f"={each.default!r}" * (each.default is not each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]


def _of_class(name, cls):
    if dataclasses.is_dataclass(cls):
        stock = {field.name for field in dataclasses.fields(DeepseekV3Config)}
        yield name, [f"*{field.name}={field.default!r}" for field in dataclasses.fields(cls) if field.name not in stock]
    else:
        yield name, _parameters(cls)
    inherited = {key for base in cls.__mro__ if not base.__module__.startswith(_PACKAGES) for key in vars(base)}
    for key in sorted(set(dir(cls)) - _INTERNAL - (inherited - {"forward", "reset_parameters"})):
        is_protocol = cls.__name__ == "HyperConnection" and key not in ("forward", "reset_parameters")
        is_protocol |= (cls.__name__, key) == ("Connection", "forward")  # A layer's way in, and no user's.
        if not (key.startswith("_") or is_protocol) and inspect.isroutine(getattr(cls, key)):
            yield f"{name}.{key}", _parameters(getattr(cls, key))


def commands_of(name, parser):
    yield name, parser
    for action in parser._actions:
        for command, inner in action.choices.items() if isinstance(action, argparse._SubParsersAction) else ():
            yield from commands_of(f"{name} {command}", inner)


def _flags(parser):
    return [f"*{flag}" for action in parser._actions for flag in action.option_strings if action.dest != "help"]


def public_surface():
    surface = {name: _flags(parser) for name, parser in commands_of("mhc", build_parser())}
    for package in map(importlib.import_module, _PACKAGES):
        for key in package.__all__:
            name, value = f"{package.__name__}.{key}", getattr(package, key)
            surface |= (
                _of_class(name, value)
                if inspect.isclass(value)
                else {name: _parameters(value) if callable(value) else []}
            )
    for family in (config.__bases__[-1] for config in UPGRADED_CONFIGS):  # A checkpoint's code imports these.
        names = family.__name__, *stock_class_names(family.model_type).values()
        key = f"modeling_mhc ({family.__name__.removesuffix('Config')})"
        surface[key] = [f"*MHC{name}" for name in names if hasattr(modeling_mhc, f"MHC{name}")]
    return surface
