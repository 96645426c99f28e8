"""Keeps the results of slow passes over a corpus, beside the `datasets` cache."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import datasets

from modeling_mhc.io.storage import file_lock, fingerprint, write_whole

FORMAT_VERSION = 2  # Raise it if the same files and options would give other documents or sequences.


def folder() -> Path:
    return Path(datasets.config.HF_DATASETS_CACHE) / "mhc-transformers"


def key_of(*inputs: object) -> str:
    return fingerprint([], FORMAT_VERSION, *inputs)


def cached_json(make: Callable[[], str], *inputs: object) -> str:
    """One process makes it while the others wait. They wait on a file, since a collective would time out."""
    folder().mkdir(parents=True, exist_ok=True)
    path = folder() / f"{key_of(*inputs)}.json"
    with file_lock(path.with_suffix(".lock"), waits=True):
        with suppress(FileNotFoundError, ValueError):  # One that is damaged is made again.
            json.loads(text := path.read_text(encoding="utf-8"))
            return text
        write_whole(path, text := make())
    return text
