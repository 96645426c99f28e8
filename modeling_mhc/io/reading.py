"""Looks at files before a decision that may remove or replace one. A failed read never passes for a missing file.

`Path.exists`, `Path.glob` and their kin answer "no" on any error, in some or all versions of Python.
"""

import errno
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

_Result = TypeVar("_Result")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_TRANSIENT = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.EAGAIN)  # Network file systems give these.
_PAUSES = (0.0, 0.5, 2.0)  # Seconds before each further attempt.


def retrying(read: Callable[[Path], _Result], path: Path) -> _Result:
    """Calls `read` again after a transient error. An error that lasts is raised, with the file's name."""
    pauses = list(_PAUSES)
    while True:
        try:
            return read(path)
        except OSError as error:
            if error.errno not in _TRANSIENT or not pauses:
                if error.errno and not error.filename:
                    error.filename = str(path)
                raise
        time.sleep(pauses.pop(0))


def _status(path: Path, follows_links: bool) -> os.stat_result | None:
    try:
        return retrying(Path.stat if follows_links else Path.lstat, path)
    except _ABSENT:
        return None


def exists(path: Path) -> bool:
    """Returns whether a path exists. A symbolic link does even if it leads nowhere."""
    return _status(path, follows_links=False) is not None


def is_link(path: Path) -> bool:
    status = _status(path, follows_links=False)
    return status is not None and stat.S_ISLNK(status.st_mode)


def file_size(path: Path) -> int | None:
    """Returns a file's size, or None for a folder or a missing file."""
    status = _status(path, follows_links=True)
    return status.st_size if status and stat.S_ISREG(status.st_mode) else None


def is_file(path: Path) -> bool:
    return file_size(path) is not None


def read_if_present(path: Path) -> bytes | None:
    try:
        return retrying(Path.read_bytes, path)
    except _ABSENT:
        return None


def children(folder: Path) -> list[Path]:
    """Lists what is in a folder, in order. One that is not there has nothing."""
    try:
        return retrying(lambda path: sorted(path.iterdir()), folder)
    except _ABSENT:
        return []


def descendants(folder: Path) -> list[Path]:
    """Lists the files and folders at any depth, each folder before its content. Links are listed, and not followed."""
    return [path for child in children(folder) for path in (child, *([] if is_link(child) else descendants(child)))]


def sha256_of(paths: Iterable[Path]) -> list[str]:
    """Returns each file's SHA-256. It reads several at once."""

    def digest(path: Path) -> str:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda path: retrying(digest, path), paths))
