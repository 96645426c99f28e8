"""Finds the files that `--data` names, and picks each one's decompressor and reader."""

import bz2
import glob
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import IO, Any, cast

import pyarrow as pa

from .prose import read_prose
from .reading import Reading
from .records import read_json, read_json_lines, read_parquet
from .tables import read_table

_READERS: dict[str, Callable[[Reading], Iterator[str]]] = {
    ".txt": read_prose,
    ".text": read_prose,
    ".md": read_prose,
    ".markdown": read_prose,
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json,
    ".csv": partial(read_table, usual_delimiter=","),
    ".tsv": partial(read_table, usual_delimiter="\t"),
    ".parquet": read_parquet,
}
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(str(path), compression="zstd"),
    ".lz4": lambda path: pa.input_stream(str(path), compression="lz4"),
}
_FORMATS = f"The formats are {', '.join(_READERS)}, plain or as {', '.join(_DECOMPRESSORS)} or .zip."
_DAMAGE = (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException, RuntimeError)


@dataclass(frozen=True)
class DataFile:
    path: Path
    member: str | None = None  # Its name inside a zip archive.

    def __str__(self) -> str:
        return str(self.path / self.member if self.member else self.path)

    @property
    def reader(self) -> Callable[[Reading], Iterator[str]] | None:
        name = PurePath(str(self).lower())
        if name.suffix in _DECOMPRESSORS and not self.member:
            name = name.with_suffix("")
        return _READERS.get(name.suffix)

    def open(self) -> IO[bytes]:
        if self.member:
            with zipfile.ZipFile(self.path) as archive:
                return archive.open(self.member)  # It outlives the archive's own handle.
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower())
        return cast(IO[bytes], decompress(self.path)) if decompress else self.path.open("rb")

    def documents(self, reading: Reading) -> Iterator[str]:
        assert self.reader is not None
        try:
            yield from self.reader(reading)
        except _DAMAGE as error:
            raise reading.error(None, f"it cannot be read ({error}).") from error


def is_pattern(data: str) -> bool:
    return any(symbol in data for symbol in "*?[")


def find_files(data: str) -> tuple[list[DataFile], list[DataFile]]:
    """The files to read, in a fixed order, and those that are left out."""
    path = Path(data).expanduser()
    roots = [path] if path.exists() else list(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not roots:
        raise FileNotFoundError(f"No file matches {data}." if is_pattern(data) else f"{data} does not exist.")

    files = sorted({file for root in roots for file in _files_under(root)}, key=str)
    readable = [file for file in files if file.reader]
    if any(file.reader is not read_prose for file in readable):
        # Beside records, this is a dataset's card.
        readable = [file for file in readable if PurePath(str(file)).name.lower() != "readme.md"]
    if not readable:
        raise ValueError(f"{data} has no file of a known format. {_FORMATS}")
    return readable, sorted(set(files) - set(readable), key=str)


def _files_under(path: Path) -> Iterator[DataFile]:
    if path.is_dir():
        for child in path.iterdir():
            links_upwards = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not (_is_hidden(child.name) or links_upwards):
                yield from _files_under(child)
    elif path.suffix.lower() == ".zip":
        try:
            with zipfile.ZipFile(path) as archive:
                members = [name for name in archive.namelist() if not name.endswith("/")]
        except zipfile.BadZipFile as error:
            raise ValueError(f"{path}: it cannot be read ({error}).") from error
        yield from (DataFile(path, name) for name in members if not any(map(_is_hidden, PurePath(name).parts)))
    else:
        yield DataFile(path)


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name == "__MACOSX"
