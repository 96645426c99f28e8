"""Argument types and flags that the subcommands share."""

import argparse
import math
from collections.abc import Callable
from typing import TypeVar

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
non_negative = _bounded(float, 0, math.inf, "a number, at least 0")


DATA_HELP = "a file, a folder, a glob or a Hub dataset (default: the State of the Union addresses)"


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading the data")
    group.add_argument("--text-field", metavar="F", help="the field or column with the text (default: text)")
    group.add_argument("--encoding", metavar="E", help="for files that are not UTF-8, UTF-16 or Windows-1252")
    group.add_argument("--subset", metavar="NAME", help="of a Hub dataset")
    group.add_argument("--split", metavar="NAME", help="of a Hub dataset (default: train)")
    group.add_argument("--stream", action="store_const", const=True, help="read a Hub dataset without downloading it")
