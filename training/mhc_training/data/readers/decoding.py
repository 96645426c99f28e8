"""Turns a file's bytes into lines of text."""

import io
import math
import re
from collections.abc import Generator
from functools import partial

from charset_normalizer import CharsetMatch, from_bytes

from .reading import MAX_RECORD, Reading

_BLOCK = 1 << 16
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32"]  # The last two with their byte-order mark.
_UNDECODED = re.compile("[\udc80-\udcff]")
_MOST_CHAOS = 0.5  # Any bytes pass for Windows-1252. Above this, the library finds them to be another script's.


def _encoding_of(reading: Reading) -> str:
    with reading.open() as file:
        blocks = iter(partial(file.read, _BLOCK), b"")
        sample = bytearray(next((block for block in blocks if b"\0" in block or not block.isascii()), b""))
        while not sample[-2:].isascii() and (more := file.read(4)):  # It must not end within a character.
            sample += more
    candidates = _ENCODINGS + ["utf_16_le", "utf_16_be"] * (0 in sample)
    matches = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    best = max(
        (each for each in matches if each.encoding != "cp1252" or each.chaos < _MOST_CHAOS), key=_rank, default=None
    )
    return best.encoding if best and (best.bom or not reading.encoding) else reading.encoding or "utf_8"


def _rank(match: CharsetMatch) -> tuple[bool, int, bool]:
    """`best()` takes the Windows-1252 "Café" for UTF-16, and about 1 in 500 real UTF-8 texts for Windows-1252.

    chardet 7 gets both right in one call, but cannot be installed beside lm-eval.
    """
    return match.bom, len(str(match).encode("ascii", "ignore")) - 2 * str(match).count("\0"), match.encoding == "utf_8"


def numbered_lines(reading: Reading, limit: int = MAX_RECORD + 1) -> Generator[tuple[int, str], None, None]:
    """Each line's number and text, with any line end as "\\n". A line longer than `limit` comes in parts."""
    encoding = _encoding_of(reading)
    name = {"cp1252": "Windows-1252"}.get(encoding, encoding.upper().replace("_", "-"))
    if encoding not in ("utf_8", reading.encoding):
        reading.notes.append(f"read as {name}")
    number, starts_line = 1, True
    with reading.open() as file:
        for line in iter(partial(io.TextIOWrapper(file, encoding, "surrogateescape").readline, limit), ""):
            if "\0" in line:
                raise reading.error(f"line {number}", "there is a zero byte, so this is not text.")
            if not line.isascii() and _UNDECODED.search(line):
                advice = "Save it as UTF-8, or name its --encoding."
                raise reading.error(f"line {number}", f"this is not valid {name}. {advice}")
            yield number, line.removeprefix("\ufeff") if starts_line else line  # Joined files have one at each joint.
            starts_line = line.endswith("\n")
            number += starts_line


def whole_lines(reading: Reading) -> Generator[tuple[int, str], None, None]:
    for number, line in numbered_lines(reading):
        if len(line) > MAX_RECORD:
            raise reading.too_long(f"line {number}")
        yield number, line
