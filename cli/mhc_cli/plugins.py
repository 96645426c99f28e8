"""Runs the user's `--plugin` files."""

import importlib.util
import sys
from pathlib import Path


def run_plugins(names: list[str]) -> None:
    for path in map(Path, names):
        # As a module, so that `include_source` can find its file, and pickle its classes.
        spec = importlib.util.spec_from_file_location(f"mhc_plugin_{len(sys.modules)}", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise FileNotFoundError(f"--plugin must be a .py file; got {path}.")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        # Not through the loader, whose cached bytecode could hide an edit made within the same second.
        exec(compile(path.read_bytes(), str(path.resolve()), "exec"), vars(sys.modules[spec.name]))
