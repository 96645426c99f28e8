"""Keeps the results of slow passes over a corpus, beside the `datasets` cache."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import datasets

from modeling_mhc.io.reading import exists, retrying
from modeling_mhc.io.storage import file_lock, fingerprint, writing_atomically

FORMAT_VERSION = 4  # Increase this whenever the same files and options would give different documents or sequences.

_Result = TypeVar("_Result")


def cached(
    write: Callable[[BinaryIO], object], read: Callable[[Path], _Result], suffix: str, *inputs: object
) -> _Result:
    """Returns a cached result.

    One process writes it, and the others wait on a file, since a collective would time out.
    """
    folder = Path(datasets.config.HF_DATASETS_CACHE) / "mhc-transformers"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (fingerprint([], FORMAT_VERSION, *inputs) + suffix)
    with file_lock(path.with_suffix(".lock"), waits=True):
        try:
            if exists(path):
                return retrying(read, path)
        except (OSError, ValueError) as error:  # A damaged file is rebuilt below.
            # An errno means that the read failed. The file may be intact and in use by other processes, so keep it.
            if getattr(error, "errno", None):
                raise
        with writing_atomically(path) as file:
            write(file)
    return retrying(read, path)


def cached_json(make: Callable[[], object], *inputs: object) -> Any:
    def write(file: BinaryIO) -> None:
        file.write(json.dumps(make()).encode())

    return cached(write, lambda path: json.loads(path.read_bytes()), ".json", *inputs)
