"""A run's output folder: what it holds, and how it is made ready."""

import json
import logging
import re
import shlex
from collections.abc import Callable, Container
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from mhc_configuration.remote_code.files import COPIED_FILES, SOURCE_FILE, entry_file
from mhc_configuration.upgraded import CONFIGS
from modeling_mhc.io.output_folder import CONFIG_FILES, OutputFolder
from modeling_mhc.io.reading import children, exists, is_link, read_if_present, retrying
from modeling_mhc.io.storage import write_atomically, write_json
from modeling_mhc.io.weights import INDEX

from ..config.plan import Record
from ..config.settings import DATA, among
from ..data.sources import DataOptions
from .checkpoints import (
    MANIFEST,
    added_files,
    all_checkpoints,
    any_manifest,
    complete_checkpoints,
    discard,
    find_corruption,
    find_damage,
    is_being_removed,
    step_of,
)
from .record import read_record

_logger = logging.getLogger("mhc_training")

_MODEL_FILES = (
    *(*CONFIG_FILES, "generation_config.json", "model.safetensors", "adapter_model.safetensors", INDEX),
    *(*map(entry_file, CONFIGS), *COPIED_FILES, SOURCE_FILE),
)
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class Contents(NamedTuple):
    """A snapshot of the folder, on which a job bases its decisions."""

    record: bytes | None
    damage: dict[int, str | None]  # Maps each checkpoint's step, oldest first, to its damage or None.

    @property
    def whole_steps(self) -> set[int]:
        return {step for step, damage in self.damage.items() if damage is None}


class RunFolder(OutputFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "model")
        self.metrics, self.record = path / "metrics.jsonl", path / "run.json"

    def _checkpoints(self) -> list[Path]:
        """Lists our checkpoints: those with a manifest, and those that were begun here."""
        begun = self.files
        return [each for each in all_checkpoints(self.path) if each.name in begun or any_manifest(each)]

    def _held(self) -> list[str]:
        return [
            *(name for name in self.files if exists(self.path / name)),
            *(each.name for each in self._checkpoints()),
        ]

    def _model_files(self) -> list[str]:
        names = {*self.files, *(path.name for path in children(self.path))}
        return [*_MODEL_FILES, *sorted(filter(_SHARD.fullmatch, names))]

    def _has_config(self) -> bool:
        return any(exists(self.path / name) for name in CONFIG_FILES)

    def contents(self) -> Contents:
        damage = {step_of(each): find_damage(each) for each in self._checkpoints()}
        return Contents(read_if_present(self.record), damage)

    def check_unchanged(self, seen: Contents, now: Contents) -> None:
        """Refuses to go on if there is another record, or a complete checkpoint that the job had not seen as one."""
        if now.record != seen.record or now.whole_steps - seen.whole_steps:
            raise FileExistsError(
                f"{self.path} changed while this job was starting, as if another job had written there. "
                "It is left as it is. Run the command again."
            )

    def holds_sound_model(self) -> bool:
        """Returns whether all of the final model's files are there, and no weights are cut short.

        They may have been edited.
        """
        paths = [self.path / name for name in self.files.keys() & self._model_files()]
        weights = [path for path in paths if path.suffix == ".safetensors"]
        if not (weights and self._has_config() and all(map(exists, paths))):
            return False
        try:
            for path in weights:
                retrying(lambda file: safe_open(file, "pt"), path)
        except SafetensorError:
            return False
        return True

    def check_unused(self) -> None:
        for name in self._held():
            resume = "--resume to continue it, " if exists(self.record) else ""
            raise FileExistsError(
                f"{self.path} already holds a run or a model ({name}). "
                f"Pass {resume}--overwrite to replace it, or another --output-dir."
            )

    def check_room(self, steps: range, *names: str) -> None:
        """Checks that no file of the user's is where the run may write. A signal can make it save at any step."""
        self.check_free([self.record.name, self.metrics.name, *self._model_files(), *names])
        ours = self._checkpoints()
        for each in all_checkpoints(self.path):
            if step_of(each) in steps:
                self.check_free(
                    path.relative_to(self.path).as_posix() for path in (added_files(each) if each in ours else [each])
                )

    def find_run(self) -> Record | None:
        """Returns the record of the run to resume."""
        if exists(self.record):
            return read_record(self.record)
        for name in self._held():
            raise FileExistsError(f"{self.path} holds {name}, but no {self.record.name} to resume from.")
        return None

    def last_valid_checkpoint(self, contents: Contents) -> Path | None:
        """Returns the last checkpoint that passes its checks.

        All ranks call it with the same contents, and share the reading.
        """
        for step, damage in reversed(contents.damage.items()):
            checkpoint = self.path / f"checkpoint-{step}"
            if (damage := damage or find_corruption(checkpoint)) is None:
                return checkpoint
            _logger.warning(f"Skipping {checkpoint}: {damage}.")
        return None

    def check_nothing_saved(self) -> None:
        last_step = max((row["step"] for row in self.rows()), default=0)

        def was_once_whole(checkpoint: Path) -> bool:
            """Returns True if it has a manifest, or the user has moved it, or the run went on past it."""
            return exists(checkpoint / MANIFEST) or is_link(checkpoint) or step_of(checkpoint) < last_step

        begun = [each for each in self._checkpoints() if not is_being_removed(each)]
        if self._has_config() or any(map(was_once_whole, begun)):
            raise FileNotFoundError(
                f"{self.path} has no complete checkpoint to resume from, and starting again would replace its "
                "contents. Pass its model as --model with another --output-dir, or pass --overwrite."
            )

    def clear(self) -> None:
        """Removes the run. Its record goes last, so what is left is always known as one."""
        for checkpoint in self._checkpoints():
            self.discard(checkpoint)
        self.release(*(name for name in self.files if name.startswith("checkpoint-")))
        self.remove(*sorted(self.files, key=lambda name: (name not in CONFIG_FILES, name == self.record.name)))

    def begin_checkpoint(self, checkpoint: Path) -> None:
        if exists(checkpoint / MANIFEST):
            raise FileExistsError(f"{checkpoint} has appeared during this run, and is left as it is. Pass --resume.")
        self.claim(checkpoint.name)

    def discard(self, checkpoint: Path) -> None:
        # Disown the folder first, or after a kill the user's files could pass for an unsealed checkpoint of ours.
        if added_files(checkpoint):
            self.release(checkpoint.name)
        else:  # Record the folder, so that it is recognised as ours even when it is empty.
            self._record(self.files | {checkpoint.name: None})
        discard(checkpoint)
        self.release(checkpoint.name)

    def keep_last(self, count: int, up_to: int, spared: Container[int | None]) -> None:
        """Removes the sealed checkpoints that are older than the last `count` whole ones, but for the spared steps."""
        whole = [step for step in map(step_of, complete_checkpoints(self.path)) if step <= up_to]
        oldest_kept = whole[-count] if len(whole) >= count else 0
        for checkpoint in all_checkpoints(self.path):
            if (step := step_of(checkpoint)) < oldest_kept and step not in spared and any_manifest(checkpoint):
                self.discard(checkpoint)

    def rewind(self, checkpoint: Path | None) -> None:
        """Drops the checkpoints and rows of metrics after this checkpoint, and finishes any removal that had begun."""
        step = step_of(checkpoint) if checkpoint else -1
        rows = [row for row in self.rows() if row["step"] <= step]
        for other in self._checkpoints():
            if step_of(other) > step or is_being_removed(other):
                _logger.warning(f"Removing {other}, which is incomplete or damaged.")
                self.discard(other)
        self.release(*(name for name in self.files if name.startswith("checkpoint-") and not exists(self.path / name)))
        self.claim(self.metrics.name)
        write_atomically(self.metrics, "".join(json.dumps(row) + "\n" for row in rows))

    def rows(self) -> list[dict[str, float]]:
        """Returns the rows of `metrics.jsonl`. A last line with no line end was cut off, and is left out."""
        lines = (read_if_present(self.metrics) or b"").split(b"\n")[:-1]
        try:
            rows = [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise ValueError(f"{self.metrics} is damaged: {error}") from None
        if not all(isinstance(row, dict) and isinstance(row.get("step"), int) for row in rows):
            raise ValueError(f"{self.metrics} is damaged: a row has no step.")
        return rows

    def write_record(self, record: Record) -> None:
        self.claim(self.record.name)
        write_json(self.record, record)

    def publish_model(self, save: Callable[[Path], object]) -> None:
        self.publish(save, replacing=self._model_files(), is_only_copy=True)

    def restart_command(self, record: Record) -> str:
        """Returns the command that starts a new run from this one's latest weights, on its data."""
        weights = self.path if self._has_config() else [self.path, *complete_checkpoints(self.path)][-1]
        reading = DataOptions(**among(record["settings"], DATA))
        flags = [word for name in reading.names for word in ("--data", name)]
        flags += [word for name in reading.text_fields for word in ("--text-field", name)]
        flags += ["--encoding", reading.encoding] if reading.encoding else []
        flags += ["--special-tokens", "parse"] * (reading.special_tokens == "parse")
        flags += ["--tokenizer", str(self.path)] * (not any(weights.glob("tokenizer*")))
        new_folder = f"{self.path.resolve()}-continued"
        return shlex.join(["mhc", "train", "--model", str(weights), *flags, "--output-dir", new_folder])
