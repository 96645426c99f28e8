"""Turns a failure in the middle of a run into a message that says how to go on."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from accelerate.utils import wait_for_everyone
from torch.distributed.checkpoint.api import CheckpointException

from modeling_mhc.io.reading import exists
from modeling_mhc.io.write_errors import WriteError, as_write_error

from ..run_dir.checkpoints import MANIFEST, complete_checkpoints
from ..run_dir.folder import RunFolder
from .trainer import RecipeTrainer


@contextmanager
def explaining_failures(folder: RunFolder, trainer: RecipeTrainer) -> Iterator[None]:
    """Says what is left of the run, and takes away a checkpoint that could not be written."""

    def what_is_left() -> str:
        whole = complete_checkpoints(folder.path)
        return f"The last complete checkpoint is {whole[-1]}." if whole else "No checkpoint has been saved."

    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(f"{error} {what_is_left()} Try --resume with a lower --learning-rate.") from error
    except (Exception, CheckpointException) as error:
        # A sharded save raises CheckpointException, which is not a subclass of Exception.
        unfinished = trainer.checkpoints.unfinished
        failure = error if isinstance(error, WriteError) else unfinished and as_write_error(error, unfinished)
        if unfinished and isinstance(error, CheckpointException):
            # Every rank gets this error and inspects the checkpoint, so wait before rank 0 removes it.
            wait_for_everyone()
        if not failure:
            raise
        if unfinished and trainer.args.should_save:
            with suppress(OSError):  # If the removal fails, the next run tries again.
                if not exists(unfinished / MANIFEST):
                    folder.discard(unfinished)
        raise OSError(f"{failure} {what_is_left()} If the disk is full, make room, then pass --resume.") from error
    finally:
        trainer.progress_bar.close()
