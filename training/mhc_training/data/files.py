"""Finds the files that `--data` names, and picks each one's reader."""

import glob
import itertools
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from lzma import LZMAError
from pathlib import Path, PurePath
from zipfile import BadZipFile, ZipFile

from fsspec.core import OpenFile
from fsspec.implementations.local import LocalFileSystem
from pyarrow import ArrowException

from .readers.conversations import Document
from .readers.prose import read_prose
from .readers.reading import Opener, Reading
from .readers.records import read_json, read_json_lines, read_parquet
from .readers.tables import read_table

if sys.version_info >= (3, 14):
    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError

_READERS: dict[str, Callable[[Reading], Iterator[Document]]] = {
    ".txt": read_prose,
    ".text": read_prose,
    ".md": read_prose,
    ".markdown": read_prose,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": partial(read_table, is_tsv=False),
    ".tsv": partial(read_table, is_tsv=True),
    ".parquet": read_parquet,
}
SHARDS_MANIFEST = "mhc-shards.json"
SHARDS_ADVICE = "To train on shards, give each folder of them a --data of its own"
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
_FORMATS = f"The formats are {', '.join(_READERS)}, plain or as {', '.join(_COMPRESSED)} or .zip."
_DAMAGE = (OSError, EOFError, UnicodeError, RuntimeError, zlib.error, LZMAError, ZstdError, BadZipFile, ArrowException)


@dataclass(frozen=True)
class DataFile:
    path: Path
    member: str | None = None  # The file's name inside a zip archive.

    def __str__(self) -> str:
        return str(self.path / self.member if self.member else self.path)

    @property
    def reader(self) -> Callable[[Reading], Iterator[Document]] | None:
        name = PurePath(str(self).lower())
        if name.suffix in _COMPRESSED and not self.member:
            name = name.with_suffix("")
        return _READERS.get(name.suffix)


def opened(files: Iterable[DataFile]) -> Iterator[tuple[DataFile, Opener]]:
    """Yields each file with a way to open it, valid until the next. An archive's index is read only once."""
    for path, members in itertools.groupby(files, key=lambda file: file.path):
        if path.suffix.lower() == ".zip":
            with ZipFile(path) as archive:
                yield from ((file, partial(archive.open, str(file.member))) for file in members)
        else:
            if path.suffix.lower() == ".lz4":
                import lz4  # noqa: F401  Without lz4, fsspec would silently return the compressed bytes.
            yield DataFile(path), partial(OpenFile, LocalFileSystem(), str(path), compression="infer")


def read_documents(file: DataFile, reading: Reading) -> Iterator[Document]:
    assert file.reader is not None
    try:
        yield from file.reader(reading)
    except _DAMAGE as error:
        raise reading.error(None, f"it cannot be read ({error}).") from error


def is_pattern(data: str) -> bool:
    return any(symbol in data for symbol in "*?[")


def is_saved_dataset(path: Path) -> bool:
    """Returns whether `save_to_disk` wrote this folder."""
    return (path / "dataset_dict.json").is_file() or ((path / "state.json").is_file() and any(path.glob("*.arrow")))


def root_of(data: str) -> Path:
    """Returns the path that the user named, up to any wildcard."""
    path = Path(data).expanduser()
    return path if path.exists() else Path(*itertools.takewhile(lambda part: not is_pattern(part), path.parts))


def short_path(data: str) -> str:
    """Returns a path that starts at the last name before any wildcard."""
    root = root_of(data)
    return Path(root.resolve().name, Path(data).expanduser().relative_to(root)).as_posix()


def find_files(data: str, output_dir: Path | None) -> tuple[list[DataFile], list[DataFile], list[DataFile]]:
    """Returns the files to read, in a fixed order, those left out, and any folders of shards.

    Our outputs are skipped.
    """
    path = Path(data).expanduser()
    roots = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not roots:
        raise FileNotFoundError(f"No file matches {data}." if is_pattern(data) else f"{data} does not exist.")

    files = sorted({file for root in roots for file in _files_under(root)}, key=str)
    shards = [DataFile(file.path.parent) for file in files if file.path.name == SHARDS_MANIFEST]
    if not path.is_file():
        is_output = _make_is_output(root_of(data), output_dir)
        files = [file for file in files if not is_output(file.path.absolute())]
    readable = [file for file in files if file.reader]
    if any(file.reader is not read_prose for file in readable):
        # Next to structured data files, a README.md is the dataset card and not training text.
        readable = [file for file in readable if PurePath(str(file)).name.lower() != "readme.md"]
    if shards and not readable:
        raise ValueError(f"{data} holds only folders of token shards, such as {shards[0]}. {SHARDS_ADVICE}.")
    if not readable:
        raise ValueError(f"{data} has no file of a known format. {_FORMATS}")
    return readable, sorted(set(files) - set(readable), key=str), shards


def _make_is_output(root: Path, output_dir: Path | None) -> Callable[[Path], bool]:
    # Skip the whole output folder, unless the corpus is inside it. Then skip only the files that we recorded writing.
    apart = output_dir.resolve() if output_dir and not root.resolve().is_relative_to(output_dir.resolve()) else None

    @cache
    def recorded(folder: Path) -> set[Path]:
        ours = {folder} if folder.resolve() == apart else set()
        if (folder / ".mhc-files.json").is_file():
            from modeling_mhc.io.output_folder import RECORD, read_record  # Imported late: it loads torch.

            ours |= {folder / name for files in read_record(folder / RECORD).values() for name in files}
        return ours | recorded(folder.parent) if folder != folder.parent else ours

    return lambda path: bool(ours := recorded(path.parent)) and not ours.isdisjoint((path, *path.parents))


def _files_under(path: Path) -> Iterator[DataFile]:
    if path.is_dir():
        if is_saved_dataset(path):
            raise ValueError(f"{path} is a dataset from save_to_disk. Name it as a --data of its own.")
        for child in path.iterdir():
            links_upwards = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not (_is_hidden(child.name) or links_upwards):
                yield from _files_under(child)
    elif path.suffix.lower() == ".zip":
        try:
            with ZipFile(path) as archive:
                members = [name for name in archive.namelist() if not name.endswith("/")]
        except BadZipFile as error:
            raise ValueError(f"{path}: it cannot be read ({error}).") from error
        yield from (DataFile(path, name) for name in members if not any(map(_is_hidden, PurePath(name).parts)))
    else:
        yield DataFile(path)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"
