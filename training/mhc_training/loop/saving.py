"""Holds the callbacks that decide when a run changes its folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import wait_for_everyone
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer import SCHEDULER_NAME

from modeling_mhc.io.reading import retrying
from modeling_mhc.processes import on_rank_0

from ..run_dir.checkpoints import seal, step_of
from ..run_dir.folder import RunFolder


class CheckResumed(TrainerCallback):
    """Checks that a resume took effect.

    After a failed read, Trainer would restart at step 0 or with a new optimizer.
    """

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **kwargs: Any) -> None:
        # Trainer loads the schedule and the optimizer together, or neither.
        saved = retrying(partial(torch.load, weights_only=True), self._checkpoint / SCHEDULER_NAME)
        has_schedule = kwargs["lr_scheduler"].state_dict().get("last_epoch") == saved.get("last_epoch")
        if state.global_step != step_of(self._checkpoint) or not has_schedule:
            raise OSError(
                f"Trainer did not load all of {self._checkpoint}, as happens when a read fails. Run the command again."
            )


class TakeOverFolder(TrainerCallback):
    """Leaves the folder's content alone until one step has shown that the new settings work."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare, self.is_done = prepare, False

    def now(self) -> None:
        if not self.is_done:
            on_rank_0(self._prepare)
            self.is_done = True

    def on_step_end(self, *_: object, **__: object) -> None:
        self.now()


class CompleteCheckpoints(TrainerCallback):
    """Seals each checkpoint, and only then removes older ones. Trainer's own rotation would not wait for that."""

    def __init__(self, folder: RunFolder, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self.unfinished: Path | None = None

    def begin(self, checkpoint: Path, args: TrainingArguments) -> None:
        if args.should_save:
            self.folder.begin_checkpoint(checkpoint)
        self.unfinished = checkpoint
        wait_for_everyone()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        wait_for_everyone()
        seal(self.folder.path / f"checkpoint-{state.global_step}", state.is_world_process_zero)
        self.unfinished = None
        if state.is_world_process_zero:
            self.remove_old(state)

    def remove_old(self, state: TrainerState) -> None:
        if self.limit:
            # The best evaluation may be at a step with no checkpoint. Trainer then loads the best saved one.
            self.folder.keep_last(self.limit, state.global_step, {state.best_global_step, best_saved_step(state)})


def best_saved_step(state: TrainerState) -> int | None:
    return step_of(Path(state.best_model_checkpoint)) if state.best_model_checkpoint else None
