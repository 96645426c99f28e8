"""The paper's benchmarks on lm-eval, and its stability diagnostics. Everything else here is internal."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .stability.measuring import inspect_model

__all__ = ["TASKS_PATH", "TEXT_METRIC_PATH", "inspect_model"]

TASKS_PATH = str(Path(__file__).parent / "tasks")  # For lm-eval's --include_path.
TEXT_METRIC_PATH = str(Path(__file__).parent / "metric/bits_per_byte.py")  # For evaluate.load.


def __getattr__(name: str) -> Any:
    """Imports on first use, so that the two paths need no torch."""
    if name != "inspect_model":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .stability.measuring import inspect_model

    return inspect_model
