"""An evaluation's output folder. `results.json` is rewritten whole after each task, and is all that resuming needs."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from modeling_mhc.io.formats import RESULTS
from modeling_mhc.io.loading import place_of, short_name
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.reading import exists

from . import paper
from .scoring import SEEDS, Entry, Sample
from .table import Entries, differences, render

_PACKAGES = ("mhc-transformers", "lm-eval", "transformers", "torch", "datasets")


class Results:
    def __init__(self, folder: Path) -> None:
        self.folder, self.path = OutputFolder(folder, "eval"), folder / "results.json"
        self.entries, self._not_comparable = self._read()

    def _read(self) -> tuple[Entries, Entries]:
        saved = RESULTS.read(self.path) if exists(self.path) else {}
        return saved.get("results", {}), saved.get("not_comparable", {})

    def read_again(self, models: Iterable[str]) -> None:
        """Rereads the results, under the lock. The first read, which decided what to score, was made without it."""
        entries, self._not_comparable = self._read()
        for model in models:
            # The entries are compared as text, since NaN != NaN.
            if json.dumps(entries.get(model)) != json.dumps(self.entries.get(model)):
                raise FileExistsError(
                    f"Another job wrote results of {model} to {self.path} while this one was starting. "
                    "Run the command again."
                )
        self.entries = entries

    def label(self, model: str, taken: Iterable[str] = ()) -> str:
        """Returns a model's short name, with a suffix if a model from another folder has the same one."""
        if (name := short_name(model)) == model:
            return name
        marked = f"{name} ({place_of(model)})"
        places = {entry.get("place", place_of(name)) for entry in self.entries.get(name, {}).values()}
        return marked if marked in self.entries or name in taken or places - {place_of(model)} else name

    def _samples_file(self, model: str, task: str) -> str:
        """Returns the path of a task's samples, which is never that of a score that was set aside."""
        name = f"samples/{_file_name(model)}/{_file_name(task)}"
        kept = {entry["samples_file"] for tasks in self._not_comparable.values() for entry in tasks.values()}
        names = (f"{name}.jsonl" if count == 1 else f"{name}.{count}.jsonl" for count in range(1, len(kept) + 2))
        return next(name for name in names if name not in kept)

    def check_room(self, pending: Mapping[str, Iterable[str]]) -> None:
        """Checks that none of the user's files is where the results of these models and tasks will go."""
        samples = (self._samples_file(model, task) for model, tasks in pending.items() for task in tasks)
        self.folder.check_free(["results.json", "results.md", *samples])

    def is_done(self, model: str, task: str, inputs: dict[str, Any], overwrite: bool) -> bool:
        """Returns whether there is a result from the same inputs. One from other inputs is replaced only on request."""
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
        name = self._samples_file(model, task)
        self.folder.write(name, "".join(json.dumps(sample, default=str) + "\n" for sample in samples))
        self.entries[model][task] = entry | {"samples_file": name}
        self.save()

    def save(self) -> str:
        """Writes the results, and returns their table."""
        entries = {model: tasks for model, tasks in self.entries.items() if tasks}
        content = {
            "results": entries,
            "not_comparable": self._not_comparable,
            "differences_from_first": differences(entries),
            "reported_in_the_paper": paper.SCORES,
            "versions": {name: version(name) for name in _PACKAGES},
            "seeds": SEEDS,
        }
        self.folder.write_json(self.path.name, RESULTS.stamped(content))
        self.folder.write("results.md", table := render(entries, self._not_comparable))
        return table


def _file_name(name: str) -> str:
    """Returns a name that is safe in a path. One that had to change gets a hash, so that no two collide."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[-60:]
    return safe if safe == name else f"{safe}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"
