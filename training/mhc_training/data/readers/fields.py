"""Takes the text out of records. The field is chosen by its name, and never by what it holds."""

from collections.abc import Collection, Iterable, Iterator

from .reading import MAX_RECORD, Reading

Record = tuple[str, object]  # Its place in the file, such as "line 3", and its value.

_CHAT_ADVICE = (
    "To tune on the replies, use examples/trl_chat.py. To take each as one text, save what "
    'tokenizer.apply_chat_template(messages, tokenize=False) gives as "text", and pass --special-tokens parse.'
)


def texts_of(reading: Reading, records: Iterable[Record]) -> Iterator[str]:
    """Yields each record's text. A record is a string or a mapping, and a null is an empty document.

    Without `--text-field`, a field of any name will do if it is the only one that the records have.
    """
    field, is_only_field = None, False
    for place, record in records:
        if isinstance(record, dict):
            if field is None and len(record) == 1 and not (reading.text_fields or matching_fields(reading, record)):
                field, is_only_field = next(iter(record)), True
                reading.note(f"text taken from {field!r}, the only field")
            if is_only_field and list(record) != [field]:
                cause = f"the fields are {listed(record)}, but the records before had only {field!r}."
                raise reading.error(place, f"{cause} Name the one that holds the text with --text-field.")
            if field not in record:
                if not matching_fields(reading, record) and any(map(_is_chat, record.values())):
                    raise reading.error(place, f"the fields {listed(record)} hold a conversation. {_CHAT_ADVICE}")
                field = choose_field(reading, place, record)
            record = record[field]
        yield _checked(reading, place, record)


def matching_fields(reading: Reading, names: Collection[str]) -> list[str]:
    """Returns the names that are a wanted field. Letter case is ignored, unless a name has the very spelling."""
    matches: set[str] = set()
    for wanted in reading.wanted_fields:
        matches.update([wanted] if wanted in names else (name for name in names if _fold(name) == _fold(wanted)))
    return [name for name in names if name in matches]


def choose_field(reading: Reading, place: str, names: Collection[str]) -> str:
    """Returns the one name that is a wanted field, and refuses none or several."""
    matches = matching_fields(reading, names)
    if not matches:
        raise reading.error(place, describe_missing_field(reading, names))
    if len(matches) > 1:
        advice = "A document is one field, so pass one --text-field." if len(set(matches)) > 1 else "Rename one."
        raise reading.error(place, f"the text could be in any of {listed(matches)}. {advice}")
    return matches[0]


def describe_missing_field(reading: Reading, names: Iterable[str]) -> str:
    return (
        f"there is no field {' or '.join(map(repr, reading.wanted_fields))}. The fields are {listed(names)}. "
        "Name the one that holds the text with --text-field, which may be repeated for files that differ."
    )


def listed(names: Iterable[str]) -> str:
    """Cuts long names, since the first row of a table with no header holds whole documents."""
    return ", ".join(repr(name[:60]) for name in names) or "none"


def _fold(name: str) -> str:
    return name.strip().casefold()


def _is_chat(value: object) -> bool:
    """This only chooses the advice for a record that is refused in any case."""
    turns = value if isinstance(value, list) else []
    return any(isinstance(turn, dict) and {"role", "from"} & set(map(_fold, turn)) for turn in turns)


def _checked(reading: Reading, place: str, text: object) -> str:
    if text is None:
        return ""
    if not isinstance(text, str):
        if _is_chat(text):
            raise reading.error(place, f"this is a conversation. {_CHAT_ADVICE}")
        raise reading.error(place, f"text was expected, but this is {type(text).__name__} {str(text)[:40]}.")
    if len(text) > MAX_RECORD:
        raise reading.too_long(place)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise reading.error(place, f"the text has half of a surrogate pair, {text[error.start]!r}.") from None
    return text
