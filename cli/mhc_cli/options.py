"""Argument types and flags that the subcommands share."""

import argparse
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from mhc_training.data.sources import Source

_Number = TypeVar("_Number", int, float)


def _bounded(parse: Callable[[str], _Number], low: float, high: float, rule: str) -> Callable[[str], _Number]:
    def convert(text: str) -> _Number:
        try:
            if low <= (value := parse(text)) < high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {rule}; got {text!r}")

    return convert


count = _bounded(int, 1, math.inf, "a whole number, at least 1")
length = _bounded(int, 2, math.inf, "a whole number, at least 2")
whole = _bounded(int, 0, 2**63, "a whole number, at least 0")
seed = _bounded(int, 0, 2**32, f"a whole number from 0 to {2**32 - 1}")
port = _bounded(int, 1, 2**16, "a whole number from 1 to 65535")
non_negative = _bounded(float, 0, math.inf, "a number, at least 0")
positive = _bounded(float, math.ulp(0), math.inf, "a number above 0")
share = _bounded(float, math.ulp(0), math.nextafter(1, 2), "above 0 and at most 1")


DTYPES = ("float32", "bfloat16", "float16")
DATA_HELP = "a file, folder, glob or Hub dataset; several are read in turn (default: the State of the Union addresses)"


class Repeatable(argparse.Action):
    """Collects a repeated flag into a list, where argparse would keep only the last. One value stays as it is."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, *_: object) -> None:
        if (earlier := getattr(namespace, self.dest)) is not None:
            value = list(
                dict.fromkeys(item for each in (earlier, value) for item in ([each] if isinstance(each, str) else each))
            )
        setattr(namespace, self.dest, value)


class Once(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, *_: object) -> None:
        if getattr(namespace, self.dest) is not None:
            raise argparse.ArgumentError(self, "is given twice")
        setattr(namespace, self.dest, value)


def several(convert: Callable[[str], _Number]) -> Callable[[str], list[_Number]]:
    """Returns a parser for comma-separated numbers, which it sorts in rising order."""

    def convert_all(text: str) -> list[_Number]:
        values = sorted(map(convert, text.replace(",", " ").split() or [text]))
        for value, following in itertools.pairwise(values):
            if value == following:
                raise argparse.ArgumentTypeError(f"has {value:g} twice")
        return values

    return convert_all


def add_reading_flags(parser: argparse.ArgumentParser, usual_split: str = "train") -> None:
    add = parser.add_argument_group("reading the text").add_argument
    add(
        "--text-field",
        action=Repeatable,
        metavar="F",
        help="the field or column with the text or the messages; repeat it for files that differ (default: text)",
    )
    add("--encoding", metavar="E", help="the encoding of files with no byte-order mark (default: UTF-8)")
    add(
        "--quoting",
        choices=("standard", "none"),
        help="in CSV and TSV, whether double quotes enclose cells (standard) or are text (none)",
    )
    add(
        "--special-tokens",
        choices=("text", "parse"),
        help="whether <|endoftext|> and its like in a document are text (default), or become those tokens",
    )
    add("--split", metavar="NAME", help=f"the split of a dataset or a folder, or all (default: {usual_split})")
    add("--subset", metavar="NAME", help="the subset (config name) of a Hub dataset")
    if usual_split == "train":
        add("--stream", action="store_const", const=True, help="read a Hub dataset without downloading it")


def add_device_flags(parser: argparse.ArgumentParser) -> None:
    about = "such as cpu or cuda:1, or auto to spread the model over all GPUs and the CPU (default: the best one)"
    parser.add_argument("--device", help=about)
    parser.add_argument(
        "--dtype",
        choices=("auto", *DTYPES),
        help="auto is the checkpoint's (default: bfloat16 on a GPU that has it, float32 on a CPU)",
    )


def data_source(settings: Mapping[str, Any], output_dir: Path | None = None, usual_split: str = "train") -> "Source":
    from mhc_training.data.sources import DataOptions, open_source

    names = [field.name for field in dataclasses.fields(DataOptions)]
    return open_source(
        DataOptions(**{name: settings[name] for name in names if settings.get(name) is not None}),
        output_dir,
        usual_split,
    )


def names(text: str) -> list[str]:
    if not (found := text.replace(",", " ").split()):
        raise argparse.ArgumentTypeError("must name at least one")
    return list(dict.fromkeys(found))


def _pairs(flags: list[str]) -> Iterator[tuple[str, str]]:
    """Yields a name and a value for each `--name value`, `--name=value`, or `--name` alone, which means true."""
    while flags:
        flag, *flags = flags
        if not (match := re.fullmatch(r"--([^=]+)(=(.*))?", flag, re.DOTALL)):
            raise ValueError(f"{flag!r} does not belong to any flag. Quote a glob, or the shell expands it.")
        value = match[3]
        if value is None:
            value = flags.pop(0) if flags and not flags[0].startswith("--") else "true"
        yield match[1], value


def _check_repeats(keys: list[str]) -> None:
    for key in ("learning_rate", "embedding_lr_scale", "hc_lr_scale"):
        if keys.count(key) > 1:
            advice = " mhc compare --learning-rates tries several." * (key == "learning_rate")
            raise ValueError(f"{key} is given twice.{advice}")


def training_settings(args: argparse.Namespace, actions: tuple[str, ...]) -> dict[str, Any]:
    """Returns the settings of --config, overridden by every flag that is not among the command's own `actions`."""
    other_flags = [*_pairs(args.other_flags), *[("debug", args.debug)] * isinstance(args.debug, str)]

    from mhc_training.config.settings import one_by_one, parse_setting, read_settings

    settings = read_settings(args.config) if args.config else {}
    if getattr(args, "learning_rates", None):
        settings.pop("learning_rate", None)
    typed = list(one_by_one(parse_setting(name, text) for name, text in other_flags))
    _check_repeats([*(key for key, _ in typed), *(key for key, value in vars(args).items() if value is not None)])
    settings |= dict(typed)
    skipped = ("command", "run", "plugin", "later_plugin", "plugins", "debug", "other_flags", "config", *actions)
    return settings | {key: value for key, value in vars(args).items() if key not in skipped and value is not None}
