"""Keeps the results of slow passes over a corpus, beside the `datasets` cache."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import datasets
from filelock import FileLock

from modeling_mhc.storage import write_whole

# A change to how documents are read or packed must not meet the old results.
_CODE = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))).hexdigest()


def folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE) / "mhc-transformers"


def fingerprint(*inputs: object) -> str:
    return hashlib.sha256(json.dumps([_CODE, *inputs]).encode()).hexdigest()[:32]


def cached_text(make: Callable[[], str], *inputs: object) -> str:
    """One process makes it while the others wait. They wait on a file, since a collective would time out."""
    folder().mkdir(parents=True, exist_ok=True)
    path = folder() / f"{fingerprint(*inputs)}.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            write_whole(path, make())
    return path.read_text(encoding="utf-8")
