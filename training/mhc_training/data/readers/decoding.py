"""Turns a file's bytes into lines of text. No encoding is detected, since damaged UTF-8 looks like Windows-1252."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial

from .reading import MAX_RECORD, Reading

Line = tuple[int, str]  # (line number, text)

_BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    # Test UTF-32 first, because its little-endian mark starts with UTF-16's.
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")


def numbered_lines(reading: Reading, limit: int = MAX_RECORD + 1) -> Iterator[Line]:
    """Yields each line, with any line end as "\\n". A line that is longer than `limit` comes in parts.

    The encoding is the one that a byte-order mark declares, or else `--encoding`, or else UTF-8.
    """
    with reading.open() as file:
        start = file.read(4)
        file.seek(0)
        declared = next((name for name, marks in _BYTE_ORDER_MARKS.items() if start.startswith(marks)), None)
        encoding = declared or reading.encoding or "utf-8-sig"
        # Strict decoding fails on a whole buffer at once, so it could not report the line number.
        text = io.TextIOWrapper(file, encoding, errors="surrogateescape")
        number, starts_line = 1, True
        for line in iter(partial(text.readline, limit), ""):
            if "\0" in line:
                raise reading.error(
                    f"line {number}",
                    "there is a zero byte, so this is not text. If it is UTF-16 with no byte-order mark, pass "
                    "--encoding utf-16-le or utf-16-be.",
                )
            if not line.isascii() and (escaped := _ESCAPED_BYTE.search(line)):
                raise reading.error(f"line {number}", _describe_bad_byte(escaped[0], encoding, bool(declared)))
            # Concatenated files have a byte-order mark at the start of each part.
            yield number, line.removeprefix("\ufeff") if starts_line else line
            starts_line = line.endswith("\n")
            number += starts_line


def whole_lines(reading: Reading) -> Iterator[Line]:
    """Yields each line in one piece, and refuses one that is too long for a record."""
    for number, line in numbered_lines(reading):
        if len(line) > MAX_RECORD:
            raise reading.too_long(f"line {number}")
        yield number, line


def _describe_bad_byte(escaped: str, encoding: str, is_declared: bool) -> str:
    byte = escaped.encode(errors="surrogateescape").hex()
    cause = f"the byte 0x{byte} is not valid {encoding.removesuffix('-sig').upper()}"
    if is_declared:
        return f"{cause}, which the file's byte-order mark declares. Fix this line."
    return (
        f"{cause}. Fix this line if it is damaged. Otherwise save the file as UTF-8, or name the encoding that all "
        "the files have, such as --encoding cp1252 for Western text from Windows."
    )
