"""A command's output folder. It keeps a record of the files that we wrote, and no other is replaced or removed."""

import hashlib
import json
import logging
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath

from .formats import FILE_LIST
from .formats.migrations import unlisted_files
from .reading import descendants, exists, is_file, retrying, sha256_of
from .storage import file_lock, flush, settle, write_atomically, write_json
from .write_errors import DRAFT, naming_failed_writes

RECORD = ".mhc-files.json"
CONFIG_FILES = ("config.json", "adapter_config.json")
# File name -> digest, or None until the file is finished. The digest shows whether the user has edited the file.
Files = dict[str, str | None]

_DIGEST_LENGTH = 16
_WEIGHTS = (".safetensors", ".gguf")


def read_record(path: Path) -> dict[str, Files]:
    """Returns the recorded files by owner: "model" for a run or an upgrade, or else the command."""
    owners: dict[str, Files] = FILE_LIST.read(path)["files"] if exists(path) else {}
    if not (isinstance(owners, dict) and all(isinstance(files, dict) for files in owners.values())):
        raise ValueError(f"{path} is damaged: it does not list the files by command.")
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
        return dict.fromkeys(name for name in names if is_inside(name) and exists(self.path / name))

    def _record(self, files: Files) -> None:
        owners = read_record(self.path / RECORD)
        if owners.get(self._owner) != files:  # Skip a needless write, so that a full disk cannot prevent a removal.
            owners[self._owner] = dict(sorted(files.items()))
            write_json(self.path / RECORD, FILE_LIST.stamped({"files": owners}))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other jobs out. Every change to the folder is decided and made within it.

        A job that fails before it has written anything leaves no lock and no empty folder of its own making.
        """
        lock = self.path / ".mhc-lock"
        is_first_job, new_folders = not exists(lock), [folder for folder in lock.parents if not exists(folder)]
        self.path.mkdir(parents=True, exist_ok=True)
        with file_lock(lock, waits=False):
            try:
                yield
            except BaseException:
                if is_first_job:
                    with suppress(OSError):  # A folder that is not empty stays.
                        # Unlink while holding the lock, so that no other job can hold a lock whose file is gone.
                        lock.unlink()
                        for folder in new_folders:
                            folder.rmdir()
                raise

    def check_free(self, names: Iterable[str]) -> None:
        ours = self.files
        for name in names:
            blocked = [parent for parent in PurePath(name).parents if is_file(self.path / parent)]
            if blocked or (name not in ours and exists(self.path / name)):
                raise FileExistsError(
                    f"{self.path} holds {blocked[0] if blocked else name}, which this command did not write and "
                    "would have to replace. Move it, or choose another --output-dir."
                )

    def claim(self, *names: str) -> None:
        """Records files as ours before they are written, so that what a killed job leaves is still known as ours."""
        self.check_free(names)
        self._record(dict.fromkeys(names) | self.files)

    def release(self, *names: str) -> None:
        self._record({name: digest for name, digest in self.files.items() if name not in names})

    def remove(self, *names: str) -> None:
        """Removes the named files that are ours, in order. One that the user has edited is renamed instead."""
        files = self.files
        ours = [name for name in names if name in files]
        present = self._digests(name for name in ours if files[name])
        for name in ours:
            if present.get(name, files[name]) == files[name]:
                (self.path / name).unlink(missing_ok=True)
            else:
                self._keep_edited(name, present[name], Path.rename)
        self.release(*names)

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file atomically: at every moment it is either the old one or the new."""
        self.check_free([name])
        path, files = self.path / name, self.files
        content = content.encode() if isinstance(content, str) else content
        digest = _digest(content)
        if files.get(name) and (present := self._digests([name]).get(name, digest)) not in (files[name], digest):
            self._keep_edited(name, present, lambda _, kept: write_atomically(kept, retrying(Path.read_bytes, path)))
        self._record(files | {name: None})
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        self._record(files | {name: digest})

    def write_json(self, name: str, content: object) -> None:
        self.write(name, json.dumps(content, indent=2) + "\n")

    def publish(
        self, save: Callable[[Path], object], replacing: Iterable[str] = (), is_only_copy: bool = False
    ) -> None:
        """Moves in what `save` writes, once all is on the disk, and removes our other files among `replacing`.

        With `is_only_copy`, finished files that cannot be moved in are kept, and the error says where.
        """
        drafts, keeps_drafts = self.path / DRAFT, False
        if exists(drafts):
            shutil.rmtree(drafts)
        try:
            with naming_failed_writes(drafts):
                save(drafts)
                paths = list(filter(is_file, descendants(drafts)))
                for path in paths:
                    settle(path)
            keeps_drafts = is_only_copy
            self._move_in(drafts, _digests(drafts, [path.relative_to(drafts).as_posix() for path in paths]), replacing)
            keeps_drafts = False
        except OSError as error:
            if keeps_drafts:
                where = f"The new files that were not moved are in {drafts}. The next job in this folder deletes them."
                raise type(error)(f"{str(error).removesuffix('.')}. {where}") from error
            raise
        finally:
            if not keeps_drafts:
                shutil.rmtree(drafts, ignore_errors=True)

    def _move_in(self, drafts: Path, new: dict[str, str], replacing: Iterable[str]) -> None:
        """Moves the drafts in. The config is removed first and added last, so two models' files never pass for one."""
        self.claim(*new)
        files, present = self.files, self._digests(new)
        stale = [name for name in replacing if name in files and name not in new]
        changed = [name for name in new if present.get(name) != new[name]]
        if stale or changed:
            configs = [name for name in (*new, *stale) if name in CONFIG_FILES]
            edited = [name for name in changed if files[name] and present.get(name, files[name]) != files[name]]
            self.remove(*dict.fromkeys([*configs, *stale, *edited]))
            self._record(self.files | dict.fromkeys(new))
            for name in sorted(new, key=CONFIG_FILES.__contains__):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (drafts / name).replace(self.path / name)
            flush(self.path)
        self._record(self.files | new)

    def _digests(self, names: Iterable[str]) -> dict[str, str]:
        return _digests(self.path, [name for name in names if is_file(self.path / name)])

    def _keep_edited(self, name: str, digest: str, keep: Callable[[Path, Path], object]) -> None:
        """Sets an edited file aside. `keep` copies or moves it to its new name."""
        path, mark = self.path / name, f".edited-{digest[:8]}"
        # The mark goes after a weights file's extension, or vLLM would load the edited copy too.
        start, end = (path.name, "") if path.suffix in _WEIGHTS else (path.stem, path.suffix)
        while exists(kept := path.with_name(start + mark + end)) and not sha256_of([kept])[0].startswith(digest):
            mark += "+"  # An earlier copy with this name has itself been edited.
        keep(path, kept)
        logging.getLogger("modeling_mhc").warning(f"{path} had been edited. That version is now {kept.name}.")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def _digests(folder: Path, names: list[str]) -> dict[str, str]:
    digests = sha256_of(folder / name for name in names)
    return {name: digest[:_DIGEST_LENGTH] for name, digest in zip(names, digests, strict=True)}
