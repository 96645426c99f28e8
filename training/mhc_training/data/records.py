"""JSON Lines, JSON and Parquet, one record at a time."""

import json
import re
from collections.abc import Iterator
from contextlib import closing

import pyarrow.parquet as pq

from .decoding import numbered_lines, whole_lines
from .fields import Record, matching_fields, texts_of
from .reading import MAX_RECORD, Reading

_BLOCK = 1 << 16
_SPACE = re.compile(r"\s*")


def read_json_lines(reading: Reading) -> Iterator[str]:
    def records() -> Iterator[Record]:
        for number, line in whole_lines(reading):
            if line.strip():
                try:
                    yield f"line {number}", json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise reading.error(f"line {number}", _not_json(error)) from None

    with closing(numbered_lines(reading, limit=_BLOCK)) as lines:
        first = next((line for _, line in lines if line.strip()), "")
    is_misnamed_array = first.lstrip().startswith("[")
    return read_json(reading) if is_misnamed_array else texts_of(reading, records())


def read_json(reading: Reading) -> Iterator[str]:
    """An array of records, records one after another, or an object with one array of records."""
    return texts_of(reading, _JsonCursor(reading).records())


def read_parquet(reading: Reading) -> Iterator[str]:
    def records() -> Iterator[Record]:
        with reading.open() as file:
            table = pq.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
            columns = matching_fields(reading, table.schema_arrow.names) or None
            batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"row {number}", row

    return texts_of(reading, records())


def _not_json(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"this is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})."
    return f"this JSON cannot be read ({error})."


class _JsonCursor:
    """`json.load` would take the whole file into memory."""

    def __init__(self, reading: Reading) -> None:
        self._reading, self._lines = reading, numbered_lines(reading, limit=_BLOCK)
        self._text, self._position, self._line = "", 0, 1

    def records(self) -> Iterator[Record]:
        is_first = True
        while self._peek():
            if self._take("["):
                yield from self._array()
            else:
                record = self._value()
                yield from self._unwrap(*record) if is_first and not self._peek() else [record]
            is_first = False

    def _array(self) -> Iterator[Record]:
        while not self._take("]"):
            yield self._value()
            if not self._take(",") and self._peek() != "]":
                raise self._reading.error(f"line {self._line}", "this is not valid JSON (Expecting ',' or ']').")

    def _unwrap(self, place: str, value: object) -> Iterator[Record]:
        """For a file's only value."""
        if isinstance(value, dict):
            named = [value[name] for name in matching_fields(self._reading, value)]
            arrays = [each for each in named or value.values() if isinstance(each, list)]
            # An array of plain words beside other text is more likely a record's tags.
            has_text = not named and any(isinstance(each, str) for each in value.values())
            if len(arrays) == 1 and not (has_text and any(isinstance(each, str) for each in arrays[0])):
                yield from ((f"record {number}", record) for number, record in enumerate(arrays[0], start=1))
                return
        yield place, value

    def _value(self) -> Record:
        self._peek()
        place = f"line {self._line}"
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 10
                if cut_short and len(self._text) - self._position > MAX_RECORD:
                    raise self._reading.too_long(place) from None
                if not (cut_short and self._read_more()):
                    line = self._line + self._text.count("\n", self._position, error.pos)
                    raise self._reading.error(f"line {line}", _not_json(error)) from None
            except (ValueError, RecursionError) as error:
                raise self._reading.error(place, _not_json(error)) from None
            else:
                self._advance(end)
                return place, value

    def _take(self, symbol: str) -> bool:
        if found := self._peek() == symbol:
            self._position += 1
        return found

    def _peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Doubles what is left, so that a long record is parsed only a few times."""
        parts, size = [self._text[self._position :]], 0
        for _, line in self._lines:
            parts.append(line)
            if (size := size + len(line)) > max(_BLOCK, len(parts[0])):
                break
        if size:
            self._text, self._position = "".join(parts), 0
        return size > 0
