"""The commands' files. Writes are whole or absent, even if the process or the machine dies."""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

CONFIG_FILES = ("config.json", "adapter_config.json")


def flush(path: Path) -> None:
    """Puts a file, or a folder's list of names, on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, content: str | bytes) -> None:
    draft = path.with_name(f".{path.name}.draft")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def publish(folder: Path, save: Callable[[Path], object], replacing: Iterable[str] = ()) -> None:
    """Moves in what `save` writes, once all is on the disk. The config, which makes it a model, comes last.

    With a config, the files that match the patterns in `replacing` go first.
    """
    drafts = folder / ".draft"
    shutil.rmtree(drafts, ignore_errors=True)
    try:
        save(drafts)
        files = sorted(drafts.iterdir(), key=lambda path: path.name in CONFIG_FILES)
        for path in files:
            flush(path)
        for pattern in replacing if files[-1].name in CONFIG_FILES else ():
            for old in folder.glob(pattern):
                old.unlink()
        for path in files:
            if (folder / path.name).is_dir():
                shutil.rmtree(folder / path.name)
            path.replace(folder / path.name)
        flush(folder)
    finally:
        shutil.rmtree(drafts, ignore_errors=True)


def write_json(path: Path, content: object) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")


def read_versioned(path: Path, newest: int, sections: Iterable[str]) -> dict[str, Any]:
    """A JSON file of ours, with a `format_version` up to `newest`."""
    try:
        content: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
        is_newer = content["format_version"] > newest
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or not from mhc: {error!r}") from None
    if is_newer:
        raise ValueError(
            f"{path} has format {content['format_version']}, but this release reads formats up to {newest}. "
            "Upgrade mhc-transformers to open it."
        )
    if missing := [section for section in sections if section not in content]:
        raise ValueError(f"{path} is damaged: it lacks {missing[0]!r}.")
    return content


def check_output_dir(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise NotADirectoryError(f"{path} is a file. Choose another --output-dir.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other jobs out of an output folder. The system releases it when the process ends, however it does."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is writing to {folder} right now.") from None
    with lock:
        yield
