"""Runs a function once a module has been imported, without importing it.

PEFT and Liger have no entry points for other models. Importing them ourselves would cost every user some seconds, and
Liger's import fails where there is no Triton. So a finder on `sys.meta_path` waits for the one module that it names.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from typing import Any


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name, self._then, self._is_searching = name, then, False

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: Any) -> None:
                execute(module)
                self._then(module)

            spec.loader.exec_module = execute_and_follow
        return spec  # type: ignore[no-any-return]


def on_import(name: str, then: Callable[[Any], None]) -> None:
    if sys.modules.get(name):
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, then))
