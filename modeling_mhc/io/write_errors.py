"""Names the file and the cause of a failed write. Most libraries that write models give only one, or neither."""

import errno
import os
import re
import shutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from safetensors import SafetensorError
from safetensors.torch import save_file

from .reading import descendants, file_size, is_file

DRAFT = ".mhc-draft"  # This names the folder of unfinished files, and prefixes a single unfinished file.
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# NumPy and torch report a short write in these words, without the cause.
_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|unexpected pos|failed writing file|iostream error")
_TRIAL_BYTES = 2**20


class WriteError(OSError):
    """A failed write. Its message has the file, the cause and the free space."""


@contextmanager
def naming_failed_writes(target: Path) -> Iterator[None]:
    """Explains a failed write to `target`, which is the file being written, or a folder that holds only such files."""
    try:
        yield
    except Exception as error:
        if isinstance(error, WriteError) or (failure := as_write_error(error, target)) is None:
            raise
        raise failure from error


def as_write_error(error: BaseException, target: Path) -> WriteError | None:
    """Returns None if the error is no failed write to `target`. Call it before removing what was written."""
    named = [Path(name) for key in ("filename", "filename2") if isinstance(name := getattr(error, key, None), str)]
    inside = [path for path in named if path.absolute().is_relative_to(target.absolute())]
    if named and not inside:
        return None
    with suppress(OSError):  # If the disk is gone altogether, the error itself says more.
        file = inside[0] if inside else _file_being_written(error, target)
        if cause := _cause(error, file):
            place = next(folder for folder in file.absolute().parents if folder.is_dir())
            free = shutil.disk_usage(place).free / 2**20
            return WriteError(f"Could not write to {_final_path(file)} ({cause}); its disk had {free:,.0f} MiB free.")
    return None


def _file_being_written(error: BaseException, target: Path) -> Path:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is save_file.__code__:  # safetensors deletes its partial file, so take the name from the call.
            return Path(frame.f_locals["filename"])
    written = {path: path.stat() for path in descendants(target) if is_file(path)}
    # File timestamps are coarse, so break ties by inode, which is usually higher for a later file.
    return max(written, key=lambda path: (written[path].st_mtime_ns, written[path].st_ino), default=target)


def _cause(error: BaseException, file: Path) -> str | None:
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    if code := re.search(r"\(os error (\d+)\)", text := str(error)):  # From safetensors or tokenizers.
        is_from_reading = isinstance(error, SafetensorError) and "while serializing" not in text
        return None if is_from_reading else os.strerror(int(code[1]))
    if cause := next((cause for cause in map(os.strerror, _OUT_OF_SPACE) if cause in text), None):
        return cause
    if _SHORT_WRITE.search(text):
        return _cause_from_retry(file) or "the write was cut short"
    return _cause_from_retry(file) if type(error) is RuntimeError else None  # torch's wording differs by version.


def _cause_from_retry(file: Path) -> str | None:
    """Repeats the write in a temporary file, to get the system's own reason."""
    try:
        with TemporaryFile(dir=file.parent) as trial:
            trial.seek(file_size(file) or 0)
            trial.write(bytes(_TRIAL_BYTES))
            trial.flush()
            os.fsync(trial.fileno())
    except OSError as error:
        return error.strerror
    return None


def _final_path(draft: Path) -> Path:
    return Path(*(part.removeprefix(f"{DRAFT}-") for part in draft.parts if part != DRAFT))
