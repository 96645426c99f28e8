"""Argument types that the subcommands share."""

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
seed = _bounded(int, 0, 2**32, f"a whole number from 0 to {2**32 - 1}")
non_negative = _bounded(float, 0, math.inf, "a number, at least 0")
