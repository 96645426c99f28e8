"""Turns a file's bytes into lines of text, in whatever encoding it was saved."""

import codecs
import io
import re
from collections.abc import Generator
from functools import partial

from .reading import MAX_RECORD, Reading

# UTF-32's marks come first, since one of them starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_UNDECODED = re.compile("[\udc00-\udcff]")
_DECODED = re.compile("[^\x00-\x7f\udc00-\udcff]")
# Western text has its accents here and there. Cyrillic, Greek or CJK text has whole words of them.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def _keep_bytes(error: UnicodeError) -> tuple[str, int]:
    """Like `surrogateescape`, but for any byte, so that a fault can be reported with its line."""
    assert isinstance(error, UnicodeDecodeError)
    return "".join(chr(0xDC00 + byte) for byte in error.object[error.start : error.end]), error.end


codecs.register_error("mhc-keep-bytes", _keep_bytes)


def _declared_encoding(head: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: the high half of each ASCII character is zero.
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 8 * min(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def numbered_lines(reading: Reading, limit: int = MAX_RECORD + 1) -> Generator[tuple[int, str], None, None]:
    """Each line's number and text, with any line end as "\\n". A line longer than `limit` comes in parts."""
    with reading.open() as file:
        encoding = _declared_encoding(file.read(1024)) or reading.encoding
    if encoding is not None and encoding.startswith(("utf-16", "utf-32")):
        reading.notes.append(f"read as {encoding.upper()}")

    number, starts_line, seen_utf8, seen_windows = 1, True, False, False
    with io.TextIOWrapper(reading.open(), encoding or "utf-8", errors="mhc-keep-bytes") as text:
        for line in iter(partial(text.readline, limit), ""):
            if "\0" in line:
                raise reading.error(f"line {number}", "there is a zero byte, so this is not text.")
            if not line.isascii():
                undecoded = _UNDECODED.search(line)
                if undecoded and not seen_windows and encoding is None:
                    reading.notes.append("read as Windows-1252")
                seen_windows |= bool(undecoded)
                seen_utf8 = seen_utf8 or bool(_DECODED.search(line))
                if seen_windows and (encoding or seen_utf8 or _NOT_WESTERN.search(line)):
                    raise reading.error(f"line {number}", _describe_fault(encoding, seen_utf8))
                if undecoded:
                    line = line.encode("ascii", "surrogateescape").decode("cp1252")
                elif starts_line:
                    line = line.removeprefix("\ufeff")  # Files that were joined have one at each joint.
            yield number, line
            starts_line = line.endswith("\n")
            number += starts_line


def _describe_fault(encoding: str | None, seen_utf8: bool) -> str:
    if encoding:
        return f"these bytes are not valid {encoding}."
    fault = "only part of the file is UTF-8" if seen_utf8 else "this is neither UTF-8 nor Windows-1252"
    return f"{fault}. Save it as UTF-8, or name its encoding with --encoding."


def whole_lines(reading: Reading) -> Generator[tuple[int, str], None, None]:
    for number, line in numbered_lines(reading):
        if len(line) > MAX_RECORD:
            raise reading.too_long(f"line {number}")
        yield number, line
