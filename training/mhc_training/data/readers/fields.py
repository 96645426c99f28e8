"""Finds the text in records that have several fields."""

import itertools
import re
import shlex
from collections.abc import Iterable, Iterator

from .reading import MAX_RECORD, Reading

SAMPLE = 100  # Records that decide which field holds the text.
Record = tuple[str, object]  # Its place in the file, such as "line 3", and its value.

_TOKEN_FIELDS = ("input_ids", "token_ids", "tokens")
_CHAT_ADVICE = (
    "To tune on the replies, use examples/trl_chat.py. To take each as one text, save what "
    'tokenizer.apply_chat_template(messages, tokenize=False) gives as "text", and pass --special-tokens parse.'
)
_IDENTIFIER = re.compile(r"(.*[ _-])?(id|uuid|url|date|timestamp)")
_NOT_TEXT = re.compile(r"[\W\d]*|[-+]?[\d.,]+e[-+]?\d+|[\d-]+T[\d:.+Z-]+|true|false|na|n/a|nan|null|none", re.I)


def fold(name: str) -> str:
    return name.strip().casefold()


def is_text(value: object) -> bool:
    """Not a number, a date, a truth value or a stand-in for a missing one."""
    return isinstance(value, str) and not _NOT_TEXT.fullmatch(value.strip())


def matching_fields(reading: Reading, names: Iterable[str]) -> list[str]:
    wanted = reading.text_field or "text"
    matches = [name for name in names if fold(name) == fold(wanted)]
    return [name for name in matches if name == wanted] or matches


def choose_field(reading: Reading, place: str | None, columns: list[tuple[str, list[object]]]) -> str:
    """The field that was asked for, else `text` in any case, else the only one whose sampled values are text."""
    names = [name for name, _ in columns]
    listing = ", ".join(map(repr, names)) or "none"
    candidates = matching_fields(reading, names)
    if not candidates and reading.text_field:
        raise reading.error(place, f"there is no field {reading.text_field!r}. The fields are {listing}.")
    if not candidates:
        wordy = [name for name, values in columns if any(map(is_text, values))]
        candidates = [name for name in (names if len(names) == 1 else wordy) if not _IDENTIFIER.fullmatch(fold(name))]
        _check_nothing_nested(reading, place, dict(columns), candidates)
    if not candidates:
        usable = [name for name, values in columns if any(isinstance(value, str) for value in values)]
        advice = " To read one all the same, name it with --text-field." * bool(usable)
        raise reading.error(place, f"none of the fields ({listing}) holds text.{advice}")
    if len(candidates) > 1:
        choice = ", ".join(map(repr, candidates))
        advice = "Choose one with --text-field." if len(set(candidates)) > 1 else "Rename one of them."
        raise reading.error(place, f"the text could be in any of {choice}. {advice}")
    if candidates[0] != (reading.text_field or "text"):
        reading.notes.append(f"text taken from {candidates[0]!r}")
    return candidates[0]


def _check_nothing_nested(
    reading: Reading, place: str | None, columns: dict[str, list[object]], guesses: list[str]
) -> None:
    """A guess must not pass over what the records are really about."""
    guessed = max((_text_size(columns[name]) for name in guesses), default=0)
    for name, values in columns.items():
        nested = [value for value in values if isinstance(value, list | dict)]
        items = [item for value in nested if isinstance(value, list) for item in value]
        if _is_chat(items):
            raise reading.error(place, f"{name!r} holds conversations. {_CHAT_ADVICE}")
        if items and fold(name) in _TOKEN_FIELDS:
            cause = f"{name!r} holds tokens, and this command takes text."
        elif 2 * _text_size(nested) > guessed > 0:
            cause = f"text lies nested in {name!r}, where it is not read."
        else:
            continue
        advice = f" To read {guesses[0]!r} alone, pass --text-field {shlex.quote(guesses[0])}." if guesses else ""
        raise reading.error(place, cause + advice)


def _is_chat(items: object) -> bool:
    turns = items if isinstance(items, list) else []
    return any(isinstance(turn, dict) and {"role", "from"} & set(map(fold, turn)) for turn in turns)


def _text_size(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(_text_size, value.values() if isinstance(value, dict) else value))
    return len(str(value)) if is_text(value) and not str(value).startswith(("http://", "https://")) else 0


def texts_of(reading: Reading, records: Iterable[Record]) -> Iterator[str]:
    """A record is a string, or a mapping with the text in one field. A null is an empty document."""
    records = iter(records)
    head, field = _sample(records), None
    columns: dict[str, list[object]] = {}
    for _, record in head:
        for name, value in record.items() if isinstance(record, dict) else ():
            columns.setdefault(name, []).append(value)

    for place, record in itertools.chain(head, records):
        if isinstance(record, dict):
            if field is None:
                field = choose_field(reading, place, list((columns or {k: [v] for k, v in record.items()}).items()))
            if field not in record:
                raise reading.error(place, f"this record has no field {field!r}.")
            record = record[field]
        yield _checked(reading, place, record)


def _sample(records: Iterator[Record]) -> list[Record]:
    head, size = [], 0
    for record in itertools.islice(records, SAMPLE):
        head.append(record)
        if (size := size + len(str(record))) > MAX_RECORD // 10:
            break
    return head


def _checked(reading: Reading, place: str, text: object) -> str:
    if text is None:
        return ""
    if _is_chat(text):
        raise reading.error(place, f"this is a conversation. {_CHAT_ADVICE}")
    if not isinstance(text, str):
        raise reading.error(place, f"text was expected, but this is {type(text).__name__} {str(text)[:40]}.")
    if len(text) > MAX_RECORD:
        raise reading.too_long(place)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise reading.error(place, f"the text has half of a surrogate pair, {text[error.start]!r}.") from None
    return text
