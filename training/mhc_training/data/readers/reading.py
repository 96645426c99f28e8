"""Defines what the readers of all formats share."""

import io
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO

MAX_RECORD = 10_000_000  # Characters.
Opener = Callable[[], AbstractContextManager[IO[bytes]]]  # Each call opens the file at its start.


class ReadingError(ValueError):
    """A file or a dataset cannot be read as it stands. The message gives the place, the cause and the fix."""


@dataclass
class Reading:
    """One file as it is read: the user's options, and the notes that its reader leaves for the user."""

    name: str
    text_fields: Sequence[str] = ()
    encoding: str | None = None
    open: Opener = io.BytesIO
    quoting: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def wanted_fields(self) -> Sequence[str]:
        return self.text_fields or ["text"]

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def error(self, place: str | None, cause: str) -> ReadingError:
        return ReadingError(f"{self.name}, {place}: {cause}" if place else f"{self.name}: {cause}")

    def too_long(self, place: str) -> ReadingError:
        return self.error(place, f"this record is over the limit of {MAX_RECORD:,} characters. Split it up.")


def fold(name: str) -> str:
    return name.strip().casefold()


def listed(names: Iterable[str]) -> str:
    """Lists names for a message. Long ones are cut, since the first row of a table with no header holds documents."""
    return ", ".join(repr(name[:60]) for name in names) or "none"
