"""The text of docs/api.md, from the docstrings and the commands' help. `make docs` writes it."""

import argparse
import dataclasses
import importlib
import inspect
import re
import sys
from pathlib import Path

from mhc_cli.main import build_parser
from mhc_configuration.hc_fields import ConnectionFields
from mhc_training.recipe import Recipe
from support.public_surface import commands_of, public_surface

_INTRODUCTION = """# API reference

This page lists every public command, flag, class, function and argument. They
[change only with an upgrade step in the changelog](compatibility.md), and anything else is internal. `make docs` writes
the page from the source, and a test fails if the two differ."""
_SETTINGS = """## Settings

`mhc train` and `mhc compare` also take these as flags, such as `--global-batch-size 64`, or as keys in `--config`.
[Each preset](training.md#recipes) has its own values. Both commands take the fields of the
[model's config](#mhcdeepseekv3config) and of Transformers' `TrainingArguments` in the same way.
`max_eval_sequences` limits the held-out loss to that many sequences, evenly spaced. `eval_sequence_length` scores the
held-out text in shorter sequences than the training text. `hc_options.NAME` sets one
[option of your own kind](laboratory.md#give-it-settings-of-its-own)."""
_UPGRADED = """## Classes of upgraded models

The Auto classes return these, and `modeling_mhc` has them by name. Each takes the arguments of the class without `MHC`.
The configs also have the [`hc_` fields](#mhcdeepseekv3config), and the models have the methods and output flags of
[`MHCDeepseekV3Model`](#mhcdeepseekv3model)."""
_CONSTANTS = {
    "TASKS_PATH": "The folder of our task files, for lm-eval's `--include_path`.",
    "TEXT_METRIC_PATH": "The path of the bits-per-byte metric, for `evaluate.load`.",
}


def _table(header, rows):
    lines = [header, ["---"] * len(header), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _docstring(value, heading="Argument"):
    """The list under `Args:` becomes a table."""
    assert value.__doc__, f"{value} has no docstring"
    for paragraph in inspect.cleandoc(value.__doc__).split("\n\n"):
        if paragraph.startswith(("Args:", "Attributes:")):
            heading = "Attribute" if paragraph.startswith("Attributes:") else heading
            entries = (" ".join(entry.split()).split(": ", 1) for entry in re.split(r"\n {4}(?=\S)", paragraph)[1:])
            yield _table([heading, "Meaning"], [(re.sub(r"(\w+)", r"`\1`", names), text) for names, text in entries])
        else:
            yield re.sub(r"\n +", " ", paragraph)


def _flag_row(action):
    assert not action.help.startswith("("), f"{action.dest} has a default, but no description"
    value = "|".join(action.choices) if action.choices else action.metavar or action.dest.upper()
    usage = " ".join(filter(None, [", ".join(action.option_strings), value * (action.nargs != 0)]))
    is_required = action.required and action.option_strings
    return f"`{usage}`", action.help.replace("%%", "%") + " (required)" * bool(is_required)


def _commands():
    yield "## Commands"
    for name, parser in commands_of("mhc", build_parser()):
        shared = ("help", "command", *["debug"] * (name != "mhc"))
        actions = [each for each in parser._actions if each.dest not in shared and each.help != argparse.SUPPRESS]
        yield from (f"### `{name}`", parser.description, _table(["Argument", "Meaning"], map(_flag_row, actions)))


def _call(name, parameters, function):
    kinds = {each.name: each.kind for each in inspect.signature(function).parameters.values()}
    shown, has_star = [], False
    for each in parameters:
        if kinds.get(bare := each.lstrip("*")) == inspect.Parameter.VAR_KEYWORD:
            bare = f"**{bare}"
        elif each.startswith("*") and not has_star:
            bare, has_star = f"*, {bare}", True
        shown.append(bare)
    return f"`{name}({', '.join(shown)})`"


def _names(surface):
    modules, first_names = {}, {}
    for key, parameters in surface.items():
        package, *path = key.split(".")
        if not path:
            continue
        if package not in modules:
            modules[package] = module = importlib.import_module(package)
            yield from (f"## `{package}`", *_docstring(module))
        value = getattr(modules[package], path[0])
        if path[1:]:
            value = getattr(value, path[1])
        if path[0] in _CONSTANTS:
            yield from (f"### `{path[0]}`", _CONSTANTS[path[0]])
        elif (first := first_names.setdefault(getattr(value, "__func__", value), key)) != key:
            yield from [f"`{path[0]}` is the same as `{first}`."] * (not path[1:])
        else:
            yield from [f"### `{path[0]}`"] * (not path[1:])
            yield _call("." * (len(path) - 1) + path[-1], parameters, value)
            yield from _docstring(value)
            if dataclasses.is_dataclass(value):
                yield list(_docstring(ConnectionFields, "Field"))[-1]


def api_reference():
    surface = public_surface()
    # First, so that the methods that all models share stand under it.
    decoder = {key: each for key, each in surface.items() if key.startswith("modeling_mhc.MHCDeepseekV3Model")}
    families = [
        (key.partition("(")[2][:-1], ", ".join(f"`{name[1:]}`" for name in names))
        for key, names in surface.items()
        if "(" in key
    ]
    parts = [
        _INTRODUCTION,
        *_commands(),
        _SETTINGS,
        list(_docstring(Recipe, "Setting"))[-1],
        *_names(decoder | surface),
    ]
    return "\n\n".join([*parts, _UPGRADED, _table(["Family", "Classes"], families)]) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(api_reference())
