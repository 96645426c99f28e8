"""Makes Trainer's checkpoints whole or ignored: the last file that each one gets is a list of all its others."""

import json
import re
import shutil
from pathlib import Path

from accelerate.utils import wait_for_everyone
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from modeling_mhc.io.storage import flush, write_whole

MANIFEST = "manifest.json"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def all_checkpoints(folder: Path) -> list[Path]:
    """Oldest first, whole or not."""
    found = [path for path in folder.glob("checkpoint-*") if re.fullmatch(r"checkpoint-[0-9]+", path.name)]
    return sorted(filter(Path.is_dir, found), key=step_of)


def whole_checkpoints(folder: Path) -> list[Path]:
    return list(filter(is_whole, all_checkpoints(folder)))


def is_whole(checkpoint: Path) -> bool:
    try:
        sizes = json.loads((checkpoint / MANIFEST).read_text(encoding="utf-8"))["sizes"]
        return all((checkpoint / name).stat().st_size == size for name, size in sizes.items())
    except (FileNotFoundError, ValueError, KeyError):
        return False


def seal(checkpoint: Path) -> None:
    paths = sorted(checkpoint.rglob("*"))
    for path in (*paths, checkpoint.parent):
        flush(path)
    sizes = {path.relative_to(checkpoint).as_posix(): path.stat().st_size for path in paths if path.is_file()}
    write_whole(checkpoint / MANIFEST, json.dumps({"sizes": sizes}, indent=2))


def discard(checkpoint: Path) -> None:
    (checkpoint / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(checkpoint)


class WholeCheckpoints(TrainerCallback):
    """Seals each checkpoint, and only then removes older ones. Trainer's own rotation would not wait for that."""

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self.limit = folder, limit
        self.unfinished: Path | None = None  # Set when Trainer starts to write one.

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        wait_for_everyone()
        if state.is_world_process_zero:
            seal(self.folder / f"checkpoint-{state.global_step}")
        self.unfinished = None
        if state.is_world_process_zero and self.limit:
            best = state.best_global_step if args.metric_for_best_model else None
            for checkpoint in whole_checkpoints(self.folder)[: -self.limit]:
                if step_of(checkpoint) != best:
                    discard(checkpoint)
