"""Reading, writing and locking one file. A write is whole or absent, even if the process or the machine dies."""

import errno
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout


def flush(path: Path) -> None:
    """Puts a file, or a folder's list of names, on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def settle(path: Path) -> None:
    """Flushes what a library wrote, and gives it the mode of any new file. safetensors' own is private."""
    if path.is_file():
        os.umask(umask := os.umask(0o077))
        with suppress(PermissionError):  # Some file systems have no modes.
            path.chmod(0o666 & ~umask)
    flush(path)


@contextmanager
def writing_whole(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f".mhc-draft-{path.name}")
    try:
        with draft.open("wb") as file:
            yield file
        flush(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def write_whole(path: Path, content: str | bytes) -> None:
    with writing_whole(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: object) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")


def is_versioned(path: Path) -> bool:
    """Whether it starts as our JSON files do. Other tools write files of the same names."""
    return path.is_file() and b'"format_version"' in path.read_bytes()[:100]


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


@contextmanager
def file_lock(path: Path, waits: bool) -> Iterator[None]:
    """The system releases it when the process ends, however it does."""
    with ExitStack() as stack:
        try:
            # A marker file in place of flock could outlive a killed job, and would then keep its successor out.
            stack.enter_context(FileLock(path, fallback_to_soft=waits).acquire(blocking=waits))
        except Timeout:
            raise FileExistsError(f"Another run is writing to {path.parent} right now.") from None
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            logging.getLogger("modeling_mhc").warning(
                f"The file system of {path.parent} has no locks, so nothing keeps a second job from writing there."
            )
        yield
