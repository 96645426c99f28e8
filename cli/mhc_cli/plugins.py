"""Runs the user's `--plugin` files."""

import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple


class Plugin(NamedTuple):
    """A file as it was when the command began. A study's other processes run this text, whatever is edited later."""

    path: Path
    source: bytes

    def run(self) -> None:
        # It is imported as a module, so that `include_source` can find its file and pickle can find its classes.
        spec = importlib.util.spec_from_file_location(f"mhc_plugin_{len(sys.modules)}", self.path)
        assert spec is not None
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        exec(compile(self.source, str(self.path), "exec"), vars(sys.modules[spec.name]))


def run_plugins(names: Iterable[str]) -> list[Plugin]:
    """Reads and runs each file in turn, and returns them."""
    plugins = []
    for path in map(Path, names):
        if path.suffix != ".py" or not path.is_file():
            raise FileNotFoundError(f"--plugin must be a .py file; got {path}.")
        plugins.append(Plugin(path.absolute(), path.read_bytes()))
        plugins[-1].run()
    return plugins
