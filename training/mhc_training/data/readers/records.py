"""Reads JSON Lines, JSON and Parquet."""

import io
import itertools
import json
from collections.abc import Iterator

import pyarrow.parquet as pq

from .conversations import TEMPLATE_FIELDS, Document, has_turns
from .decoding import numbered_lines, whole_lines
from .fields import Record, chat_fields, content_fields, documents_of, matching_fields
from .reading import MAX_RECORD, Reading, fold, listed

MAX_JSON = 100_000_000  # Characters. A .json file is parsed whole, in memory.
_PARQUET_BUFFER = 1 << 16  # Bytes.


def read_json_lines(reading: Reading) -> Iterator[Document]:
    def records() -> Iterator[Record]:
        for number, line in whole_lines(reading):
            if not line.strip():
                continue
            if line.startswith("["):
                raise reading.error(
                    f"line {number}",
                    "this is an array, but JSON Lines has an object or a string on each line. If the whole file is "
                    "one array, give it the extension .json.",
                )
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise reading.error(f"line {number}", _not_json(error)) from None
            yield f"line {number}", record

    return documents_of(reading, records())


def read_json(reading: Reading) -> Iterator[Document]:
    """Reads an array of records, an object that holds such an array, or one record."""
    if _is_json_lines(reading):  # C4, Spark and `datasets` all give JSON Lines this extension.
        return read_json_lines(reading)
    records = _records_in(reading, _load_json(reading))
    return documents_of(reading, ((f"record {number}", record) for number, record in enumerate(records, start=1)))


def read_parquet(reading: Reading) -> Iterator[Document]:
    def records() -> Iterator[Record]:
        with reading.open() as file:
            table = pq.ParquetFile(file, buffer_size=_PARQUET_BUFFER, pre_buffer=False)
            names = table.schema_arrow.names
            wanted = matching_fields(reading, names)
            columns = [*wanted, *(name for name in names if fold(name) in TEMPLATE_FIELDS)] if wanted else None
            batches = table.iter_batches(batch_size=64, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield f"row {number}", row

    return documents_of(reading, records())


def _not_json(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return f"this JSON cannot be read ({error})."
    if error.msg == "Extra data":
        return "this is not valid JSON (Extra data). Put each record on its own line: `jq -c . FILE > NEW.jsonl`."
    return f"this is not valid JSON ({error.msg.removesuffix(' at').removesuffix(' starting')})."


def _is_json_lines(reading: Reading) -> bool:
    """Returns whether the first line is a whole value with more after it, which one JSON document cannot be."""
    lines = list(itertools.islice((line for _, line in numbered_lines(reading) if line.strip()), 2))
    if len(lines) < 2 or len(lines[0]) > MAX_RECORD:
        return False
    try:
        json.loads(lines[0])
    except (ValueError, RecursionError):
        return False
    return True


def _load_json(reading: Reading) -> object:
    content = io.StringIO()
    for _, line in numbered_lines(reading):
        content.write(line)
        if content.tell() > MAX_JSON:
            raise reading.error(
                None,
                f"a .json file is read whole, and this one is over the limit of {MAX_JSON:,} characters. Save it as "
                "JSON Lines, which may have any size: `jq -c '.[]' FILE > NEW.jsonl`.",
            )
    text = content.getvalue()
    try:
        return json.loads(text) if text.strip() else []
    except json.JSONDecodeError as error:
        raise reading.error(f"line {error.lineno}", _not_json(error)) from None
    except (ValueError, RecursionError) as error:
        raise reading.error(None, _not_json(error)) from None


def _records_in(reading: Reading, value: object) -> list[object]:
    """Finds the records. In an object, they are the array that has the text field, is that field, or stands alone."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    if chat_fields(reading, value) or any(has_turns(value[name]) for name in matching_fields(reading, value)):
        return [value]
    with_text = matching_fields(reading, value)
    for name, items in value.items():
        if name not in with_text and isinstance(items, list) and (len(value) == 1 or _has_text_field(reading, items)):
            with_text.append(name)
    if len(with_text) > 1:
        raise reading.error(
            None, f"there is text in several parts of this object: {listed(with_text)}. Save one alone, as an array."
        )
    if with_text and isinstance(records := value[with_text[0]], list):
        return records
    return [value]


def _has_text_field(reading: Reading, items: list[object]) -> bool:
    return any(isinstance(item, dict) and content_fields(reading, item) for item in items)
