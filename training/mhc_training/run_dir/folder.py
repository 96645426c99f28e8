"""A run's output folder: what it holds, who may write to it, and how it is made ready."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mhc_configuration.remote_code.files import COPIED_FILES, entry_file
from mhc_configuration.upgraded import CONFIGS
from modeling_mhc.io.storage import CONFIG_FILES, check_output_dir, publish, write_json, write_whole

from ..config.plan import Record
from .checkpoints import MANIFEST, all_checkpoints, discard, is_whole, step_of, whole_checkpoints
from .record import read_record

_logger = logging.getLogger("mhc_training")

_MODEL_FILES = (
    *CONFIG_FILES,
    "adapter_model.safetensors",
    "generation_config.json",
    "model*.safetensors",
    "model.safetensors.index.json",
    *map(entry_file, CONFIGS),
    *COPIED_FILES,
)
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja")


class RunFolder:
    def __init__(self, path: Path) -> None:
        check_output_dir(path)
        self.path, self.metrics, self.record = path, path / "metrics.jsonl", path / "run.json"

    def _matching(self, *patterns: str) -> list[Path]:
        return [path for pattern in patterns for path in sorted(self.path.glob(pattern))]

    def _run_files(self) -> list[Path]:
        own = self._matching(self.record.name, self.metrics.name, *_MODEL_FILES, *_TOKENIZER_FILES)
        return own + all_checkpoints(self.path)

    def check_unused(self) -> None:
        for path in self._run_files():
            resume = "--resume to continue it, " if self.record.exists() else ""
            raise FileExistsError(
                f"{self.path} already holds a run or a model ({path.name}). "
                f"Pass {resume}--overwrite to replace it, or another --output-dir."
            )

    def find_run(self) -> tuple[Record | None, Path | None]:
        """The record of the run to resume, and its last whole checkpoint."""
        if not self.record.exists():
            for path in self._run_files():
                raise FileExistsError(f"{self.path} holds {path.name}, but no {self.record.name} to resume from.")
            return None, None
        record, checkpoints = read_record(self.record), whole_checkpoints(self.path)
        was_saved = self._matching(*CONFIG_FILES, f"checkpoint-*/{MANIFEST}")
        if was_saved and not checkpoints:
            raise FileNotFoundError(
                f"{self.path} has no whole checkpoint to resume from, and starting again would replace what it holds. "
                "Pass its model as --model with another --output-dir, or pass --overwrite."
            )
        return record, checkpoints[-1] if checkpoints else None

    def clear(self) -> None:
        """Removes the run, and no file of the user's. The record goes last, so what is left is always known as one."""
        for path in reversed(self._run_files()):
            discard(path) if path.is_dir() else path.unlink()

    def rewind(self, checkpoint: Path | None) -> None:
        """Drops what came after the checkpoint: unfinished ones, and rows of metrics."""
        step = step_of(checkpoint) if checkpoint else -1
        for other in all_checkpoints(self.path):
            if not is_whole(other) and (step_of(other) > step or not (other / MANIFEST).exists()):
                _logger.warning(f"Removing {other}, which is not whole.")
                discard(other)
        write_whole(self.metrics, "".join(json.dumps(row) + "\n" for row in self.rows() if row["step"] <= step))

    def rows(self) -> list[dict[str, float]]:
        """A last line with no line end was cut off, and is left out."""
        lines = self.metrics.read_text(encoding="utf-8").split("\n")[:-1] if self.metrics.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise ValueError(f"{self.metrics} is damaged: {error}") from None

    def write_record(self, record: Record) -> None:
        write_json(self.record, record)

    def publish(self, save: Callable[[Path], Any]) -> None:
        publish(self.path, save, replacing=_MODEL_FILES)
