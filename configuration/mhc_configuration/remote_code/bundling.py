"""Joins the model's modules into three flat files, which is all that Transformers' loader of remote code takes.

The source is kept as it is, comments and all. Only imports go, and names that would now collide get their module's.
"""

import ast
from functools import cache
from pathlib import Path

from .files import CPU_FILE, GPU_FILE, MODEL_FILE
from .module_source import Edit, ModuleSource

# These modules are read as text, and never imported.
_ROOTS = {
    MODEL_FILE: ("modeling_mhc.model", "modeling_mhc.upgrade.families"),
    CPU_FILE: ("mhc_kernels.cpu.launch",),
    GPU_FILE: ("mhc_kernels.gpu.launch",),
}
_HEADER = '"""Generated from the source of mhc-transformers (Apache-2.0). Do not edit."""\n'
_KERNELS_NOTICE = f"""
if False:  # This never runs. It makes the loader download these two files, which are imported on first use.
    from .{Path(CPU_FILE).stem} import obstacle
    from .{Path(GPU_FILE).stem} import obstacle
"""


@cache
def bundle() -> dict[str, str]:
    return {name: _Bundle(roots).text(is_optional=name != MODEL_FILE) for name, roots in _ROOTS.items()}


class _Bundle:
    def __init__(self, roots: tuple[str, ...]) -> None:
        self.modules: dict[str, ModuleSource] = {}  # In dependency order.
        for root in roots:
            self._add(root)
        self.imports = {name: line for module in self.modules.values() for name, line in module.foreign.items()}
        for module in self.modules.values():
            for name, line in module.foreign.items():
                assert self.imports[name] == line, f"{name} means two things: {line}, and {self.imports[name]}"
        self.names = self._choose_names()

    def _add(self, name: str) -> None:
        if name not in self.modules:
            module = ModuleSource(name)
            for needed, _ in module.own.values():
                self._add(needed)
            self.modules[name] = module

    def _choose_names(self) -> dict[tuple[str, str], str]:
        # `autograd.read` becomes `autograd_read`, so that a local variable `read` cannot shadow it.
        dotted = {home for module in self.modules.values() for home, name in module.own.values() if name is None}
        names, taken = {}, set(self.imports)
        for module in reversed(self.modules.values()):  # Root modules come first, so they keep their names.
            for name in module.defined:
                new = name
                if module.name in dotted or name in taken:
                    new = f"{'_' * name.startswith('_')}{module.name.rpartition('.')[2]}_{name.lstrip('_')}"
                assert new not in taken, f"{module.name}.{name} has no free name"
                taken.add(new)
                names[module.name, name] = new
        return names

    def _resolve(self, home: str, name: str) -> str:
        if (home, name) in self.names:
            return self.names[home, name]
        source, original = self.modules[home].own[name]
        return self._resolve(source, str(original))

    def _edits(self, module: ModuleSource) -> list[Edit]:
        edits = module.renamed_definitions({name: self.names[module.name, name] for name in module.defined})
        for node, attribute in module.global_uses():
            if node.id in module.own and (target := module.own[node.id])[1] is None:
                assert attribute is not None, f"{module.name} uses {node.id} other than by its attributes"
                edits.append(module.replacing(attribute, self._resolve(target[0], attribute.attr)))
            elif node.id in module.own or node.id in module.defined:
                edits.append(module.replacing(node, self._resolve(module.name, node.id)))
        files = {roots[0]: Path(name).stem for name, roots in _ROOTS.items()}
        for statement in ast.walk(module.tree):
            if isinstance(statement, ast.ImportFrom) and statement.level and statement not in module.tree.body:
                ((alias, (home, _)),) = module.own_imports(statement).items()
                edits.append(module.replacing(statement, f"from . import {files[home]} as {alias}"))
        return edits

    def text(self, is_optional: bool) -> str:
        lines = sorted(set(self.imports.values()))
        if is_optional:  # Transformers' loader requires every package that is imported outside a `try`.
            lines = ["try:", *(f"    {line}" for line in lines), "except ImportError:", "    raise"]
        bodies = [f"\n# ---- {name} ----\n\n{each.edited(self._edits(each))}\n" for name, each in self.modules.items()]
        return "\n".join([_HEADER, *lines, "" if is_optional else _KERNELS_NOTICE, *bodies])
