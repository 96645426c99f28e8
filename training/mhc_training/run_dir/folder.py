"""A run's output folder: what it holds, and how it is made ready."""

import json
import logging
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from mhc_configuration.remote_code.files import COPIED_FILES, SOURCE_FILE, entry_file
from mhc_configuration.upgraded import CONFIGS
from modeling_mhc.io.output_folder import CONFIG_FILES, OutputFolder
from modeling_mhc.io.storage import write_json, write_whole
from modeling_mhc.io.weights import INDEX

from ..config.plan import Record
from ..config.settings import DATA, among
from ..data.sources import DataOptions
from .checkpoints import added_files, all_checkpoints, discard, find_damage, read_manifest, step_of, whole_checkpoints
from .record import read_record

_logger = logging.getLogger("mhc_training")

_MODEL_FILES = (
    *(*CONFIG_FILES, "generation_config.json", "model.safetensors", "adapter_model.safetensors", INDEX),
    *(*map(entry_file, CONFIGS), *COPIED_FILES, SOURCE_FILE),
)
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class RunFolder(OutputFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "model")
        self.metrics, self.record = path / "metrics.jsonl", path / "run.json"

    def _checkpoints(self) -> list[Path]:
        """Ours: those with a manifest, and those that were begun here."""
        begun = self.files
        return [each for each in all_checkpoints(self.path) if each.name in begun or read_manifest(each)]

    def _held(self) -> list[str]:
        return [
            *(name for name in self.files if (self.path / name).exists()),
            *(each.name for each in self._checkpoints()),
        ]

    def _model_files(self) -> list[str]:
        return [*_MODEL_FILES, *(path.name for path in self.path.glob("model-*") if _SHARD.fullmatch(path.name))]

    def check_unused(self) -> None:
        for name in self._held():
            resume = "--resume to continue it, " if self.record.exists() else ""
            raise FileExistsError(
                f"{self.path} already holds a run or a model ({name}). "
                f"Pass {resume}--overwrite to replace it, or another --output-dir."
            )

    def check_room(self, steps: range, *names: str) -> None:
        """That no file of the user's is where the run may write. A signal can make it save at any step."""
        self.check_free([self.record.name, self.metrics.name, *self._model_files(), *names])
        ours = self._checkpoints()
        for each in all_checkpoints(self.path):
            if step_of(each) in steps:
                self.check_free(
                    path.relative_to(self.path).as_posix() for path in (added_files(each) if each in ours else [each])
                )

    def find_run(self) -> Record | None:
        """The record of the run to resume."""
        if self.record.exists():
            return read_record(self.record)
        for name in self._held():
            raise FileExistsError(f"{self.path} holds {name}, but no {self.record.name} to resume from.")
        return None

    def last_sound_checkpoint(self) -> Path | None:
        """All processes call it, to share the reading."""
        for checkpoint in reversed(self._checkpoints()):
            if (damage := find_damage(checkpoint, reads=True)) is None:
                return checkpoint
            _logger.warning(f"Passing over {checkpoint}: {damage}.")
        return None

    def check_nothing_saved(self) -> None:
        if any((self.path / name).exists() for name in CONFIG_FILES) or any(map(read_manifest, self._checkpoints())):
            raise FileNotFoundError(
                f"{self.path} has no whole checkpoint to resume from, and starting again would replace what it holds. "
                "Pass its model as --model with another --output-dir, or pass --overwrite."
            )

    def clear(self) -> None:
        """Removes the run. Its record goes last, so what is left is always known as one."""
        for checkpoint in self._checkpoints():
            self.discard(checkpoint)
        self.release(*(name for name in self.files if name.startswith("checkpoint-")))
        self.remove(*sorted(self.files, key=lambda name: (name not in CONFIG_FILES, name == self.record.name)))

    def discard(self, checkpoint: Path) -> None:
        discard(checkpoint)
        self.release(checkpoint.name)

    def keep_last(self, count: int, and_step: int | None) -> None:
        for checkpoint in whole_checkpoints(self.path)[:-count]:
            if step_of(checkpoint) != and_step:
                self.discard(checkpoint)

    def rewind(self, checkpoint: Path | None) -> None:
        """Drops what came after the checkpoint: unfinished or damaged ones, and rows of metrics."""
        step = step_of(checkpoint) if checkpoint else -1
        for other in self._checkpoints():
            if step_of(other) > step or not any(other.iterdir()):  # An empty one was on its way out.
                _logger.warning(f"Removing {other}, which is not whole.")
                self.discard(other)
        self.claim(self.metrics.name)
        write_whole(self.metrics, "".join(json.dumps(row) + "\n" for row in self.rows() if row["step"] <= step))

    def rows(self) -> list[dict[str, float]]:
        """A last line with no line end was cut off, and is left out."""
        lines = self.metrics.read_text(encoding="utf-8").split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise ValueError(f"{self.metrics} is damaged: {error}") from None

    def write_record(self, record: Record) -> None:
        self.claim(self.record.name)
        write_json(self.record, record)

    def publish_model(self, save: Callable[[Path], object]) -> None:
        self.publish(save, replacing=self._model_files())

    def line_to_carry_on(self, record: Record) -> str:
        """The command that starts a new run from this one's latest weights, on its data."""
        is_finished = any((self.path / name).exists() for name in CONFIG_FILES)
        weights = self.path if is_finished else [self.path, *whole_checkpoints(self.path)][-1]
        reading = DataOptions(**among(record["settings"], DATA))
        flags = [word for name in reading.names for word in ("--data", name)]
        flags += [word for name in reading.text_fields for word in ("--text-field", name)]
        flags += ["--encoding", reading.encoding] if reading.encoding else []
        flags += ["--tokenizer", str(self.path)] * (not any(weights.glob("tokenizer*")))
        new_folder = f"{self.path.resolve()}-continued"
        return shlex.join(["mhc", "train", "--model", str(weights), *flags, "--output-dir", new_folder])
