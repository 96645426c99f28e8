"""An adapter's base, known by its weights. PEFT knows only its path, where other weights may lie by now."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .fingerprints import fingerprint
from .loading import is_local
from .storage import read_versioned, write_json
from .weights import find_shards

FORMAT_VERSION = 1
BASE_FILE = "adapter_base.json"


@dataclass(frozen=True)
class AdapterBase:
    folder: Path
    weights: str  # Their fingerprint.

    @classmethod
    def of(cls, name: str) -> Self | None:
        """None for a model on the Hub."""
        return cls(Path(name), fingerprint(find_shards(Path(name)))) if is_local(name) else None

    def save_beside(self, adapter: Path, as_if_in: Path | None = None) -> None:
        relative = os.path.relpath(self.folder.resolve(), (as_if_in or adapter).resolve())
        write_json(adapter / BASE_FILE, {"format_version": FORMAT_VERSION, "path": relative, "weights": self.weights})


def is_base_of(adapter: Path, name: str) -> bool:
    """True if the adapter does not say."""
    if not (path := adapter / BASE_FILE).is_file():
        return True
    base = AdapterBase.of(name) if (Path(name) / "config.json").is_file() else None
    return base is not None and base.weights == read_versioned(path, FORMAT_VERSION, ["weights"])["weights"]


def find_base(adapter: Path, named: str) -> str:
    """Where it was, or where it is if both have moved."""
    if is_base_of(adapter, named):
        return named
    moved = str((adapter.resolve() / read_versioned(adapter / BASE_FILE, FORMAT_VERSION, ["path"])["path"]).resolve())
    if moved != named and is_base_of(adapter, moved):
        return moved
    state = "has other weights now" if Path(named).exists() else "is gone"
    raise ValueError(f"The adapter {adapter} was trained on {named}, which {state}. Put those weights back there.")
