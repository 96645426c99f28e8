"""The paper's benchmarks on lm-eval. `mhc eval` runs them, and these two paths offer them to other tools."""

from pathlib import Path

__all__ = ["TASKS_PATH", "TEXT_METRIC_PATH"]

TASKS_PATH = str(Path(__file__).parent / "tasks")  # For lm-eval's --include_path.
TEXT_METRIC_PATH = str(Path(__file__).parent / "metric/bits_per_byte.py")  # For evaluate.load.
