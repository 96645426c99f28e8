"""An evaluation's output folder. `results.json` is rewritten whole after each task, and is all that resuming needs."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modeling_mhc.io.loading import short_name
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.storage import read_versioned

from . import paper
from .scoring import SEEDS, Entry, Sample
from .table import differences, render

FORMAT_VERSION = 2
_PACKAGES = ("mhc-transformers", "lm-eval", "transformers", "torch", "datasets")


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = OutputFolder(folder, "eval", self._files_of_format_1), folder / "results.json"
        saved = read_versioned(self.path, FORMAT_VERSION, ["results"]) if self.path.exists() else {}
        self.entries: dict[str, dict[str, Entry]] = {}
        for model, tasks in saved.get("results", {}).items():  # Earlier releases stored paths in full.
            place = {"place": place_of(model)} if short_name(model) != model else {}
            self.entries[self.label(model)] = {
                task: entry | place | {"adapter": entry["adapter"] and short_name(entry["adapter"])}
                for task, entry in tasks.items()
            }
        stored = [entry["samples_file"] for tasks in self.entries.values() for entry in tasks.values()]
        self._stored = ["results.json", "results.md", *stored] if saved else []

    def label(self, model: str, taken: Iterable[str] = ()) -> str:
        """A short name. If a model from another folder has that, it gets a mark."""
        if (name := short_name(model)) == model:
            return name
        marked = f"{name} ({place_of(model)})"
        places = {entry.get("place", place_of(name)) for entry in self.entries.get(name, {}).values()}
        return marked if marked in self.entries or name in taken or places - {place_of(model)} else name

    def _files_of_format_1(self) -> list[str]:
        return self._stored

    def check_room(self, pending: Mapping[str, Iterable[str]]) -> None:
        """For these tasks of each model."""
        samples = (_samples_file(model, task) for model, tasks in pending.items() for task in tasks)
        self.folder.check_free(["results.json", "results.md", *samples])

    def is_done(self, model: str, task: str, inputs: dict[str, Any], overwrite: bool) -> bool:
        """Whether there is a result from the same inputs. One from others is replaced only if asked."""
        if overwrite or (entry := self.entries.get(model, {}).get(task)) is None:
            return False
        for name, value in inputs.items():
            if entry["inputs"].get(name) != value:
                raise FileExistsError(
                    f"{self.path} has a result of {model} on {task} with another {name.replace('_', ' ')}. "
                    "Pass --overwrite to replace it, or another --output-dir."
                )
        return True

    def put_first(self, models: list[str]) -> None:
        self.entries = {model: self.entries.get(model, {}) for model in models} | self.entries

    def add(self, model: str, task: str, entry: Entry, samples: list[Sample]) -> None:
        name = _samples_file(model, task)
        self.folder.write(name, "".join(json.dumps(sample, default=str) + "\n" for sample in samples))
        self.entries[model][task] = entry | {"samples_file": name}
        self.save()

    def save(self) -> str:
        """Returns the table."""
        entries = {model: tasks for model, tasks in self.entries.items() if tasks}
        content = {
            "format_version": FORMAT_VERSION,
            "results": entries,
            "differences_from_first": differences(entries),
            "reported_in_the_paper": paper.SCORES,
            "versions": {name: version(name) for name in _PACKAGES},
            "seeds": SEEDS,
        }
        self.folder.write_json(self.path.name, content)
        self.folder.write("results.md", table := render(entries))
        return table


def place_of(model: str) -> str:
    """Tells folders apart, without telling where they are."""
    return hashlib.sha256(os.fsencode(Path(model).resolve())).hexdigest()[:6]


def _samples_file(model: str, task: str) -> str:
    return f"samples/{_file_name(model)}/{_file_name(task)}.jsonl"


def _file_name(name: str) -> str:
    """Safe as one part of a path. A name that had to change gets a hash, so that no two meet."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[-60:]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
