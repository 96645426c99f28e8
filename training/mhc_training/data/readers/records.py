"""JSON Lines, JSON and Parquet, one record at a time."""

import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import closing

import pyarrow.parquet as pq

from .decoding import numbered_lines, whole_lines
from .fields import Record, is_text, matching_fields, texts_of
from .reading import MAX_RECORD, Reading

_BLOCK = 1 << 16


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
    if first.lstrip().startswith("["):  # A misnamed array.
        return read_json(reading)
    if len(head := list(itertools.islice(rest := records(), 2))) == 1:
        _array_of_records(reading, *head[0])
    return texts_of(reading, itertools.chain(head, rest))


def read_json(reading: Reading) -> Iterator[str]:
    """An array of records, records one after another, or an object with one array of records."""
    head = list(itertools.islice(values := _json_values(reading), 2))
    if [is_item for _, is_item in head] == [False]:
        return texts_of(reading, _unwrapped(reading, *head[0][0]))
    return texts_of(reading, (record for record, _ in itertools.chain(head, values)))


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


def _json_values(reading: Reading) -> Iterator[tuple[Record, bool]]:
    """Each outer value, or each item of it if it is an array; and whether it is such an item.

    `json.load` and `datasets` take a whole array into memory. ijson refuses the NaN that `json.dump` writes, and turns
    half a surrogate pair into "?". Neither it nor json-stream gives a record's line.
    """
    lines, decode = numbered_lines(reading, limit=_BLOCK), json.JSONDecoder().raw_decode
    text, position, line, in_array, needs_comma = "", 0, 1, False, False

    def read_more() -> bool:
        """Doubles what is left, so that a long record is parsed only a few times."""
        nonlocal text, position
        parts, size = [text[position:]], 0
        while size <= max(_BLOCK, len(parts[0])) and (part := next(lines, None)):
            parts.append(part[1])
            size += len(part[1])
        text, position = ("".join(parts), 0) if size else (text, position)
        return size > 0

    while position < len(text) or read_more():
        symbol, end = text[position], position + 1
        if symbol == "[]"[in_array]:
            in_array, needs_comma = not in_array, False
        elif needs_comma and symbol == ",":
            needs_comma = False
        elif not symbol.isspace():
            if needs_comma:
                break
            try:
                value, end = decode(text, position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(text) - 10
                if is_cut and len(text) - position > MAX_RECORD:
                    raise reading.too_long(f"line {line}") from None
                if is_cut and read_more():
                    continue
                line += text.count("\n", position, error.pos)
                raise reading.error(f"line {line}", _not_json(error)) from None
            except (ValueError, RecursionError) as error:
                raise reading.error(f"line {line}", _not_json(error)) from None
            yield (f"line {line}", value), (needs_comma := in_array)
        line, position = line + text.count("\n", position, end), end
    if in_array:
        raise reading.error(f"line {line}", "this is not valid JSON (Expecting ',' or ']').")


def _unwrapped(reading: Reading, place: str, value: object) -> Iterable[Record]:
    """For a file's only value."""
    if isinstance(value, dict):
        named = [value[name] for name in matching_fields(reading, value)]
        arrays = _array_of_records(reading, place, value) or [
            each for each in named or value.values() if isinstance(each, list)
        ]
        # An array of plain words beside other text is more likely a record's tags.
        has_text = not named and any(isinstance(each, str) for each in value.values())
        if len(arrays) == 1 and not (has_text and any(isinstance(each, str) for each in arrays[0])):
            return ((f"record {number}", record) for number, record in enumerate(arrays[0], start=1))
    return [(place, value)]


def _array_of_records(reading: Reading, place: str, value: object) -> list[list[object]]:
    """Those within a file's only value whose items have the text field. Taking one must leave no other text out."""
    if not isinstance(value, dict):
        return []
    arrays = [
        items
        for items in value.values()
        if isinstance(items, list) and any(isinstance(each, dict) and matching_fields(reading, each) for each in items)
    ]
    if arrays and len(arrays) + sum(is_text(value[name]) for name in matching_fields(reading, value)) > 1:
        raise reading.error(
            place, "there is text in several parts of this object. Save the records alone, as an array."
        )
    return arrays
