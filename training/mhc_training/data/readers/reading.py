"""What the readers of all formats share."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import IO

MAX_RECORD = 10_000_000  # Characters.
Opener = Callable[[], AbstractContextManager[IO[bytes]]]  # From the start, at each call.


@dataclass
class Reading:
    """One file as it is read: the user's options, and what the reader had to work out for itself."""

    name: str
    text_field: str | None = None
    encoding: str | None = None
    open: Opener = io.BytesIO
    quoting: str | None = None
    notes: list[str] = field(default_factory=list)

    def error(self, place: str | None, cause: str) -> ValueError:
        return ValueError(f"{self.name}, {place}: {cause}" if place else f"{self.name}: {cause}")

    def too_long(self, place: str) -> ValueError:
        return self.error(place, f"this record is over the limit of {MAX_RECORD:,} characters. Split it up.")
