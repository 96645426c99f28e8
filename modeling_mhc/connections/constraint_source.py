"""A user's constraint as source that stands alone, for a checkpoint to carry. Nothing else of their file is taken."""

import ast
import builtins
import inspect
import sys
import textwrap
from types import ModuleType

_EVERYWHERE = sys.stdlib_module_names | {"numpy", "torch"}


def constraint_source(name: str, constraint: type) -> str | None:
    try:
        lines = textwrap.dedent(inspect.getsource(constraint)).splitlines()
        tree = ast.parse("\n".join(lines))
    except (OSError, TypeError, AttributeError, SyntaxError):  # As in a notebook.
        return None
    definition = tree.body[0]
    if not isinstance(definition, ast.ClassDef) or len(definition.decorator_list) > 1:
        return None
    definition.decorator_list = []
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    own = {node.id for node in names if isinstance(node.ctx, ast.Store)} | {definition.name}
    own |= {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    surroundings = vars(sys.modules[constraint.__module__])
    needed = sorted({node.id for node in names} - own - (vars(builtins).keys() - surroundings.keys()) - {"Constraint"})
    preamble = [_recreate(each, surroundings.get(each)) for each in needed]
    if not all(preamble):
        return None
    return "\n".join(["", *preamble, "", "", f'@register_constraint("{name}")', *lines[definition.lineno - 1 :], ""])


def _recreate(name: str, value: object) -> str:
    """A line that gives the name its value, or "" if there is none."""
    if isinstance(value, ModuleType) and value.__name__.partition(".")[0] in _EVERYWHERE:
        return f"import {value.__name__} as {name}"
    if type(value) in (bool, int, float) and repr(value)[-3:] not in ("inf", "nan"):
        return f"{name} = {value!r}"
    home = str(getattr(value, "__module__", ""))
    if home.partition(".")[0] in _EVERYWHERE and getattr(sys.modules.get(home), name, None) is value:
        return f"from {home} import {name}"
    return ""
