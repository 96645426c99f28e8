"""When a run changes its folder."""

from collections.abc import Callable
from pathlib import Path

from accelerate.utils import wait_for_everyone
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from modeling_mhc.processes import of_the_first

from ..run_dir.checkpoints import seal, step_of
from ..run_dir.folder import RunFolder


class TakeOverFolder(TrainerCallback):
    """What the folder holds stays until a step has shown that the new settings work."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare, self.is_done = prepare, False

    def now(self) -> None:
        if not self.is_done:
            of_the_first(self._prepare)
            self.is_done = True

    def on_step_end(self, *_: object, **__: object) -> None:
        self.now()


class WholeCheckpoints(TrainerCallback):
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
            # The best evaluation may be of a step that was not saved. Trainer then loads the best one that was.
            self.folder.keep_last(self.limit, state.global_step, {state.best_global_step, best_saved_step(state)})


def best_saved_step(state: TrainerState) -> int | None:
    return step_of(Path(state.best_model_checkpoint)) if state.best_model_checkpoint else None
