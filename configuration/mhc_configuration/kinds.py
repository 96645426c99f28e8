"""The table of connection kinds. A new one is a row here, and a file in `modeling_mhc/connections` that `builds` it.

A config of a user's own kind holds that kind's code, and is only ever built with a class that has the same.
"""

import ast
import difflib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

MAX_STREAMS = 8
_Builder = TypeVar("_Builder", bound=Callable[..., object])


@dataclass
class Kind:
    build: Any = None  # From a config and a sublayer's index to a connection.
    streams: tuple[int, ...] = tuple(range(1, MAX_STREAMS + 1))
    why_fewer: str = ""
    is_fused: bool = True  # Or its time is that of plain PyTorch.
    has_three_maps: bool = True
    code: str | None = None  # Of a user's kind.
    stands_alone: bool = True  # Whether that code is all that the kind needs.


KINDS = {
    "mhc": Kind(),
    "residual": Kind(),
    "hc": Kind(),
    "lite": Kind(streams=(1, 2, 3, 4, 5, 6), why_fewer="it weighs all n! permutations for each token"),
    "identity": Kind(),
    "single_pass": Kind(),
    "kronecker": Kind(streams=(1, 2, 4, 8), why_fewer="its H_res is a product of 2 x 2 matrices"),
    "gated": Kind(is_fused=False, has_three_maps=False),
    "depth_attention": Kind(is_fused=False, has_three_maps=False),
}
OWN_KINDS: dict[str, Kind] = {}  # Every version of every user's kind, by `stored_model_type`.


class CarriedCodeError(ValueError):
    """A config's kind is the user's own, and no class with its code has been registered."""


def builds(name: str) -> Callable[[_Builder], _Builder]:
    """A decorator. The builders lie above this package, so they come to the table."""

    def attach(builder: _Builder) -> _Builder:
        KINDS[name].build = builder
        return builder

    return attach


def kind_of(config: Any) -> Kind:
    name, carried = config.hc_kind, getattr(config, "mhc_connection", None)
    if not carried or carried["name"] != name:
        if name not in KINDS:
            raise CarriedCodeError(f"hc_kind must be one of {', '.join(KINDS)}, or registered; got {name!r}.")
        return KINDS[name]
    if kind := OWN_KINDS.get(stored_model_type("", name, carried["code"])):
        return kind
    if name not in KINDS or (code := KINDS[name].code) is None:
        raise CarriedCodeError(f"This model carries the code of its connection {name!r}, which is never run unasked.")
    old, new = (_without_comments(each).splitlines() for each in (carried["code"], code))
    changes = "\n".join(difflib.unified_diff(old, new, "the model's", "registered", lineterm="", n=1))
    raise CarriedCodeError(f"The connection {name!r} is not the one that this model was made with:\n{changes}\n")


def stored_model_type(model_type: str, name: str, code: str) -> str:
    """Transformers runs a checkpoint's code only if it does not know its model type, so that names the code."""
    return f"{model_type}+{name}-{hashlib.sha256(_without_comments(code).encode()).hexdigest()[:8]}"


@cache
def _without_comments(code: str) -> str:
    try:
        tree = ast.parse(code)
    except SyntaxError as error:
        raise ValueError(f"The code in mhc_connection is damaged: {error}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:] or [ast.Pass()]
    return ast.unparse(tree)
