"""Sets up a command's logging, and turns its errors into an exit status."""

import logging
import os
import sys
import traceback
from collections.abc import Callable

from .errors import report_error
from .out_of_memory import explaining_out_of_memory
from .plugins import Plugin


def run_command(command: str, debug: bool, action: Callable[[], int | None]) -> int:
    """Calls `action`, and returns the exit status."""
    for progress in map(logging.getLogger, ("mhc_training", "mhc_eval", "mhc_hub", "mhc_serving")):
        progress.setLevel(logging.INFO)
        progress.handlers, progress.propagate = [logging.StreamHandler()], False
    if command not in ("data", "upgrade"):
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()  # This hides the bars for loading and saving, and not the one for training.
    try:
        with explaining_out_of_memory(command):
            status = action() or 0
    except BrokenPipeError:  # The reader left, as `head` does. Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        report_error(command, error, with_traceback=debug)
        return 1
    except KeyboardInterrupt:
        if debug:
            traceback.print_exc()
        print(f"\nmhc {command}: interrupted", file=sys.stderr)
        return 130
    _leave_process_group()  # After an error this is skipped, since it could wait for ever on the other ranks.
    return status


def run_job_of_study(plugins: list[Plugin], debug: bool, job: Callable[[], int]) -> int:
    """Trains one run of `mhc compare`, in the process that `--jobs` or `--slurm` has started for it."""

    def with_plugins() -> int:
        for plugin in plugins:
            plugin.run()
        return job()

    return run_command("compare", debug, with_plugins)


def _leave_process_group() -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()
