"""When a run changes its folder."""

from collections.abc import Callable
from pathlib import Path

from accelerate.utils import wait_for_everyone
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..run_dir.checkpoints import seal
from ..run_dir.folder import RunFolder


class TakeOverFolder(TrainerCallback):
    """What the folder holds stays until a step has shown that the new settings work."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self._prepare, self.is_done = prepare, False

    def now(self, args: TrainingArguments) -> None:
        if not self.is_done:
            if args.should_save:
                self._prepare()
            self.is_done = True
            wait_for_everyone()

    def on_step_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        self.now(args)


class WholeCheckpoints(TrainerCallback):
    """Seals each checkpoint, and only then removes older ones. Trainer's own rotation would not wait for that."""

    def __init__(self, folder: RunFolder, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self.unfinished: Path | None = None

    def begin(self, checkpoint: Path, args: TrainingArguments) -> None:
        if args.should_save:
            self.folder.claim(checkpoint.name)
        self.unfinished = checkpoint
        wait_for_everyone()

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        wait_for_everyone()
        seal(self.folder.path / f"checkpoint-{state.global_step}", state.is_world_process_zero)
        self.unfinished = None
        if state.is_world_process_zero and self.limit:
            self.folder.keep_last(self.limit, state.best_global_step if args.metric_for_best_model else None)
