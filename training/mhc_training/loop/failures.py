"""Turns a failure in the middle of a run into a message that says how to go on."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from ..run_dir.checkpoints import discard, whole_checkpoints
from ..run_dir.folder import RunFolder
from .trainer import RecipeTrainer


@contextmanager
def explaining_failures(folder: RunFolder, trainer: RecipeTrainer) -> Iterator[None]:
    """Says what is left of the run, and takes away a checkpoint that was not finished."""

    def what_is_left() -> str:
        whole = whole_checkpoints(folder.path)
        return f"The last whole checkpoint is {whole[-1]}." if whole else "No checkpoint has been saved."

    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(f"{error} {what_is_left()} --resume takes a lower --learning-rate.") from error
    except Exception as error:
        # torch.save and safetensors report a failed write in exceptions of their own.
        unfinished = trainer.checkpoints.unfinished
        codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = next((os.strerror(code) for code in codes if os.strerror(code) in str(error)), None)
        if cause is None and unfinished is None:
            raise
        free = shutil.disk_usage(folder.path).free / 2**20
        if cause is None:
            cause = os.strerror(errno.ENOSPC) if free < 1 else str(error).partition("\n")[0]
        if unfinished is not None and trainer.args.should_save:
            discard(unfinished)
        raise OSError(
            f"Could not write to {unfinished or folder.path} ({cause}); its disk had "
            f"{free:,.0f} MiB free. {what_is_left()} If the disk is full, make room, then pass --resume."
        ) from error
    finally:
        trainer.progress_bar.close()
