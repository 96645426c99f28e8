"""A disk that fails, and the states in which a kill could leave a folder."""

import errno
import io
import itertools
import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from modeling_mhc.io import reading


@contextmanager
def failing_reads(path, times, code=errno.ESTALE, calls=("open", "stat", "lstat", "listdir"), after=0):
    """Once `after` of those calls on `path` have passed, the next `times` fail. Gives the list of the failed calls."""
    failed, passed = [], itertools.count()

    def failing(name, original):
        def call(file, *args, **kwargs):
            if isinstance(file, (str, Path)) and Path(file) == path and after <= next(passed) < after + times:
                failed.append(name)
                raise OSError(code, os.strerror(code), str(file))
            return original(file, *args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_PAUSES", (0, 0, 0))
        for name in calls:
            module = io if name == "open" else os
            patch.setattr(module, name, failing(name, getattr(module, name)))
        yield failed


def states_during(work, folder, copies):
    """Does the work, and returns a copy of the folder from before each renaming or removal, and from the end."""
    states = []

    def copy():
        states.append(shutil.copytree(folder, copies / str(len(states)), symlinks=True))

    def after_a_copy(original):
        def call(*args, **kwargs):
            copy()
            return original(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        work()
    copy()
    return states


def visible_files(folder):
    """By their names within the folder, without the hidden ones."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith(".")}
