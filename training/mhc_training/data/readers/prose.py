"""Text and Markdown: a file is one document, unless it is very long."""

import re
from collections.abc import Iterator

from .decoding import numbered_lines
from .reading import Reading

MAX_DOCUMENT = 1_000_000  # Characters.
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")


def cut_point(text: str, limit: int) -> int:
    """Returns where to end a part of at most `limit` characters: before a blank line, else a line end, else a space."""
    for boundary in ("\n\n", "\n", " "):
        if (place := text.rfind(boundary, limit // 2, limit)) > 0:
            return place
    return limit


def read_prose(reading: Reading) -> Iterator[str]:
    lines: list[str] = []
    size, parts = 0, 1
    for _, line in numbered_lines(reading, limit=MAX_DOCUMENT // 2):
        lines.append(line)
        size += len(line)
        while size > MAX_DOCUMENT:
            text = "".join(lines)
            cut = cut_point(text, MAX_DOCUMENT)
            yield _trim(text[:cut])
            lines, size, parts = [text[cut:]], size - cut, parts + 1
    yield _trim("".join(lines))
    if parts > 1:
        reading.note(f"cut into {parts:,} documents")


def _trim(text: str) -> str:
    """Strips the text, but keeps the first line's indentation."""
    return _LEADING_BLANK_LINES.sub("", text).rstrip()
