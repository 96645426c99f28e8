"""Reads, writes and locks one file. A write is atomic, even if the process or the machine dies."""

import errno
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from .reading import is_file, retrying
from .write_errors import DRAFT, naming_failed_writes


def flush(path: Path) -> None:
    """Puts a file, or a folder's list of names, on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:  # A network disk may report a failed write only now.
        error.filename = str(path)
        raise
    finally:
        os.close(descriptor)


def settle(path: Path) -> None:
    """Flushes what a library wrote, and gives it the mode of any new file. safetensors' own is private."""
    if is_file(path):
        os.umask(umask := os.umask(0o077))
        with suppress(PermissionError):  # Some file systems have no modes.
            path.chmod(0o666 & ~umask)
    flush(path)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    draft = path.with_name(f"{DRAFT}-{path.name}")
    try:
        with naming_failed_writes(draft):
            with draft.open("wb") as file:
                yield file
            flush(draft)
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    flush(path.parent)


def write_atomically(path: Path, content: str | bytes) -> None:
    with writing_atomically(path) as file:
        file.write(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, content: object) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def is_versioned(path: Path) -> bool:
    """Returns whether a file starts as our JSON files do. Other tools write files of the same names."""
    return is_file(path) and b'"format_version"' in retrying(Path.read_bytes, path)[:100]


def fingerprint(files: Iterable[Path], *values: object) -> str:
    """Returns a hash of the content, so that a copy is the same and a retrained model is not."""
    digest = hashlib.sha256(json.dumps(values).encode())
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]


@contextmanager
def file_lock(path: Path, waits: bool) -> Iterator[None]:
    """Holds a lock, which the system releases when the process ends, however it does."""
    with ExitStack() as stack:
        try:
            # FileLock's soft lock is a marker file, which could outlive a killed job and then block the next one.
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
