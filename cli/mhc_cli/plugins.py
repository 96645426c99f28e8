"""Runs the user's `--plugin` files."""

import importlib.util
import sys
from pathlib import Path


def run_plugins(names: list[str]) -> None:
    for path in map(Path, names):
        # As a module, so that a checkpoint can find the source of its classes.
        spec = importlib.util.spec_from_file_location(f"mhc_plugin_{len(sys.modules)}", path)
        if spec is None or spec.loader is None or not path.is_file():
            raise FileNotFoundError(f"--plugin must be a .py file; got {path}.")
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
