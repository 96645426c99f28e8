"""A command's output folder. It keeps a record of the files that we wrote, and no other is replaced or removed."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from .formats import FILE_LIST
from .formats.migrations import unlisted_files
from .storage import file_lock, flush, settle, write_json, write_whole

RECORD = ".mhc-files.json"
CONFIG_FILES = ("config.json", "adapter_config.json")
Files = dict[str, str | None]  # By name. A report has its digest, which shows whether the user has edited it.


def read_record(path: Path) -> dict[str, Files]:
    """By owner: "model" for a run or an upgrade, or else the command."""
    owners: dict[str, Files] = FILE_LIST.read(path)["files"] if path.exists() else {}
    if outside := [name for files in owners.values() for name in files if not is_inside(name)]:
        raise ValueError(f"{path} is damaged: it lists {outside[0]}, which is outside its folder.")
    return owners


def is_inside(name: str) -> bool:
    return bool(PurePath(name).parts) and not PurePath(name).anchor and ".." not in PurePath(name).parts


class OutputFolder:
    def __init__(self, path: Path, owner: str) -> None:
        if path.exists() and not path.is_dir():
            raise NotADirectoryError(f"{path} is a file. Choose another --output-dir.")
        self.path, self._owner = path, owner

    @property
    def files(self) -> Files:
        if (files := read_record(self.path / RECORD).get(self._owner)) is not None:
            return files
        names = unlisted_files(self.path, self._owner)
        return dict.fromkeys(name for name in names if is_inside(name) and (self.path / name).exists())

    def _record(self, files: Files) -> None:
        owners = read_record(self.path / RECORD) | {self._owner: dict(sorted(files.items()))}
        write_json(self.path / RECORD, FILE_LIST.stamped({"files": owners}))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out. Every change to the folder is made within it."""
        self.path.mkdir(parents=True, exist_ok=True)
        with file_lock(self.path / ".mhc-lock", waits=False):
            yield

    def check_free(self, names: Iterable[str]) -> None:
        ours = self.files
        for name in names:
            blocked = [parent for parent in PurePath(name).parents if (self.path / parent).is_file()]
            if blocked or (name not in ours and os.path.lexists(self.path / name)):
                raise FileExistsError(
                    f"{self.path} holds {blocked[0] if blocked else name}, which this command did not write and "
                    "would have to replace. Move it, or choose another --output-dir."
                )

    def claim(self, *names: str) -> None:
        """Comes before the writing, so that what a killed job leaves is still known as ours."""
        self.check_free(names)
        self._record(dict.fromkeys(names) | self.files)

    def release(self, *names: str) -> None:
        self._record({name: digest for name, digest in self.files.items() if name not in names})

    def remove(self, *names: str) -> None:
        for name in filter(self.files.__contains__, names):
            (self.path / name).unlink(missing_ok=True)
        self.release(*names)

    def write(self, name: str, content: str | bytes) -> None:
        self.check_free([name])
        path, files = self.path / name, self.files
        if files.get(name) and path.is_file() and (digest := _digest(path.read_bytes())) != files[name]:
            kept = path.rename(path.with_stem(f"{path.stem}.edited-{digest[:8]}"))
            logging.getLogger("modeling_mhc").warning(f"{path} had been edited. That version is now {kept.name}.")
        content = content.encode() if isinstance(content, str) else content
        self._record(files | {name: None})
        path.parent.mkdir(parents=True, exist_ok=True)
        write_whole(path, content)
        self._record(files | {name: _digest(content)})

    def write_json(self, name: str, content: object) -> None:
        self.write(name, json.dumps(content, indent=2) + "\n")

    def publish(self, save: Callable[[Path], object], replacing: Iterable[str] = ()) -> None:
        """Moves in what `save` writes, once all is on the disk. The config, which makes it a model, comes last."""
        drafts = self.path / ".mhc-draft"
        shutil.rmtree(drafts, ignore_errors=True)
        try:
            save(drafts)
            paths = sorted(filter(Path.is_file, drafts.rglob("*")), key=lambda path: path.name in CONFIG_FILES)
            names = [path.relative_to(drafts).as_posix() for path in paths]
            for path in paths:
                settle(path)
            self.check_free(names)
            self.remove(*sorted(replacing, key=lambda name: name not in CONFIG_FILES))
            self.claim(*names)
            for name in names:
                (self.path / name).parent.mkdir(exist_ok=True)
                (drafts / name).replace(self.path / name)
            flush(self.path)
        finally:
            shutil.rmtree(drafts, ignore_errors=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
