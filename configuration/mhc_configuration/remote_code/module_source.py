"""One of our modules as the bundler sees it: what it imports and defines, and where it uses those names."""

import ast
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Edit = tuple[int, int, str]  # (start byte, end byte, replacement)

_PACKAGES = ("modeling_mhc", "mhc_configuration", "mhc_kernels")
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def _path_of(name: str) -> Path | None:
    """Returns a module's file without importing it."""
    package, *parts = name.split(".")
    spec = importlib.util.find_spec(package)
    assert spec is not None
    stem = Path(str(spec.origin)).parent.joinpath(*parts)
    # By the folder's own listing, since some file systems ignore case.
    found = [path for path in stem.parent.glob("*.py") if path.stem == stem.name] + list(stem.glob("__init__.py"))
    return found[0] if found else None


class ModuleSource:
    def __init__(self, name: str) -> None:
        path = _path_of(name)
        assert path is not None, name
        self.name, self.package = name, name if path.stem == "__init__" else name.rpartition(".")[0]
        self.source = path.read_text(encoding="utf-8").encode()
        self.tree = ast.parse(self.source)
        self._line_starts = [0, *(match.end() for match in re.finditer(b"\n", self.source))]
        self.foreign: dict[str, str] = {}  # Imports from other packages: name -> import line.
        # Imports from our packages: name -> (module, name in that module, or None if the module itself is imported).
        self.own: dict[str, tuple[str, str | None]] = {}
        self._imports = [node for node in self.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in self._imports:
            if isinstance(node, ast.ImportFrom) and (node.level or str(node.module).partition(".")[0] in _PACKAGES):
                self.own |= self.own_imports(node)
            else:
                start = "import" if isinstance(node, ast.Import) else f"from {node.module} import"
                self.foreign |= {alias.asname or alias.name: f"{start} {ast.unparse(alias)}" for alias in node.names}
        self.defined = sorted(_bound_in(self.tree))

    def own_imports(self, node: ast.ImportFrom) -> dict[str, tuple[str, str | None]]:
        home = importlib.util.resolve_name("." * node.level + (node.module or ""), self.package)
        return {
            alias.asname or alias.name: (inner, None)
            if _path_of(inner := f"{home}.{alias.name}")
            else (home, alias.name)
            for alias in node.names
        }

    def global_uses(self) -> Iterator[tuple[ast.Name, ast.Attribute | None]]:
        """Finds each name that no inner scope binds, with the attribute that is taken of it, if any."""
        attributes = {node.value: node for node in ast.walk(self.tree) if isinstance(node, ast.Attribute)}
        return ((node, attributes.get(node)) for node in _unbound_names(self.tree, set()))

    def replacing(self, node: Any, text: str) -> Edit:
        start, end = self._line_starts[node.lineno - 1], self._line_starts[node.end_lineno - 1]
        return start + node.col_offset, end + node.end_col_offset, text

    def renamed_definitions(self, names: dict[str, str]) -> list[Edit]:
        edits = []
        for node in self.tree.body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                start = self._line_starts[node.lineno - 1] + len(
                    "def " if isinstance(node, ast.FunctionDef) else "class "
                )
                edits.append((start, start + len(node.name), names[node.name]))
        return edits

    def edited(self, edits: list[Edit]) -> str:
        """Returns the module's text with the edits applied and its imports removed."""
        source = self.source
        for start, end, text in sorted([*edits, *(self.replacing(node, "") for node in self._imports)], reverse=True):
            source = source[:start] + text.encode() + source[end:]
        return re.sub(r"\n{4,}", "\n\n\n", source.decode()).strip()


def _bound_in(scope: ast.AST) -> set[str]:
    names, pending = set(), list(ast.iter_child_nodes(scope))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.arg):
            names.add(node.arg)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif not isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
            pending += ast.iter_child_nodes(node)
    return names


def _unbound_names(node: ast.AST, hidden: set[str]) -> Iterator[ast.Name]:
    if isinstance(node, ast.Name) and node.id not in hidden:
        yield node
    inner = hidden | _bound_in(node) if isinstance(node, _FUNCTIONS + _COMPREHENSIONS) else hidden
    for child in ast.iter_child_nodes(node):
        if isinstance(node, ast.ClassDef) and isinstance(child, ast.Assign | ast.AnnAssign):
            # The name of a class attribute is not a global.
            yield from _unbound_names(child, hidden | _bound_in(child))
        else:
            # Decorators and default values are evaluated outside the function's scope.
            is_outside = isinstance(node, ast.FunctionDef) and child not in node.body
            yield from _unbound_names(child, hidden if is_outside else inner)
