"""A user's class as code that stands alone, with the helpers and constants that it names and nothing else of theirs."""

import ast
import builtins
import inspect
import linecache
import sys
import textwrap
from types import FunctionType, ModuleType
from typing import Any

from mhc_configuration.remote_code.files import CODE_MARK, OUR_NAMES

_EVERYWHERE = sys.stdlib_module_names | {"numpy", "torch", "transformers"}
_CONSTANTS = (bool, int, float, str, tuple, list, dict, type(None))


def carried_code(own_class: type, registration: str) -> tuple[str, bool]:
    """And whether it is whole. If not, it still tells one version of the class from another."""
    found = _definition(own_class)
    if found and CODE_MARK in found[2]:  # It has come with a model.
        return found[2].partition(CODE_MARK)[2], True
    writer = _Writer()
    writer.add(own_class.__name__, own_class)
    parts = ["\n".join(sorted(writer.lines.values())), *writer.definitions, f"{registration}({own_class.__name__})"]
    return "\n\n\n".join(filter(None, parts)) + "\n", writer.is_whole


def _definition(value: Any) -> tuple[ast.AST, dict[str, Any], str] | None:
    """Its syntax, its globals and its file's text. By way of a method, since `inspect` finds no class in a notebook."""
    members = vars(value).values() if isinstance(value, type) else [value]
    for member in (inspect.unwrap(getattr(each, "__func__", each)) for each in members):
        if isinstance(member, FunctionType):
            linecache.checkcache(member.__code__.co_filename)
            text = "".join(linecache.getlines(member.__code__.co_filename, member.__globals__))
            for node in ast.walk(ast.parse(text)):
                if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == value.__name__:
                    first = min(each.lineno for each in (node, *node.decorator_list))
                    if first <= member.__code__.co_firstlineno <= (node.end_lineno or 0):
                        return node, member.__globals__ | _enclosed(members), text
    return None


def _enclosed(members: Any) -> dict[str, Any]:
    functions = [function for each in members if isinstance(function := getattr(each, "__func__", each), FunctionType)]
    return {name: value for each in functions for name, value in inspect.getclosurevars(each).nonlocals.items()}


def _is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    return package in _EVERYWHERE or "-packages" in str(getattr(sys.modules.get(package), "__file__", ""))


class _Writer:
    def __init__(self) -> None:
        self.lines: dict[str, str] = {}  # Imports and constants.
        self.definitions: list[str] = []
        self.is_whole, self._seen = True, set[str]()

    def add(self, name: str, value: Any) -> None:
        if name in self._seen:
            return
        self._seen.add(name)
        if (line := _one_line(name, value)) is not None:
            self.lines |= {name: line} if line else {}
        elif isinstance(value, type | FunctionType) and value.__name__ == name and (found := _definition(value)):
            self._add_definition(*found)
        else:
            self.is_whole = False

    def _add_definition(self, node: Any, surroundings: dict[str, Any], text: str) -> None:
        kept = node.decorator_list = [each for each in node.decorator_list if "register_con" not in ast.unparse(each)]
        everything = list(ast.walk(node))
        names = [each for each in everything if isinstance(each, ast.Name)]
        own = {each.id for each in names if isinstance(each.ctx, ast.Store)}
        own |= {each.arg for each in everything if isinstance(each, ast.arg)}
        own |= {(each.asname or each.name).partition(".")[0] for each in everything if isinstance(each, ast.alias)}
        for name in sorted({each.id for each in names if isinstance(each.ctx, ast.Load)}):
            if name in surroundings and not (name in own and _one_line(name, surroundings[name]) is None):
                self.add(name, surroundings[name])
            elif name not in own and not hasattr(builtins, name) and f"def {name}(" not in text and name != node.name:
                self.is_whole = False
        body = textwrap.dedent("\n".join(text.splitlines()[node.lineno - 1 : node.end_lineno]))
        self.definitions.append("\n".join([*(f"@{ast.unparse(each)}" for each in kept), body]))


def _one_line(name: str, value: Any) -> str | None:
    """That gives the name its value. It is empty if the name is there already."""
    home, original = str(getattr(value, "__module__", "")), getattr(value, "__name__", "")
    if isinstance(value, ModuleType) and original == "modeling_mhc":
        members = ", ".join(f"{each}={each}" for each in OUR_NAMES)
        return f"import types; {name} = types.SimpleNamespace({members})"
    if home.startswith(("modeling_mhc", "mhc_kernels", "transformers_modules")) and original in OUR_NAMES:
        return "" if name == original else f"{name} = {original}"
    if isinstance(value, ModuleType):
        return f"import {original}" + f" as {name}" * (name != original) if _is_installed(original) else None
    if type(value) in _CONSTANTS:
        try:
            return f"{name} = {ast.literal_eval(repr(value))!r}"
        except (ValueError, SyntaxError):
            return None
    if _is_installed(home) and not home.startswith(("modeling_mhc", "mhc_", "__main__")):
        is_there = getattr(sys.modules.get(home), original, None) is value
        return f"from {home} import {original}" + f" as {name}" * (name != original) if is_there else None
    return None
