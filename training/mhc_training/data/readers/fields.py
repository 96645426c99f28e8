"""Takes the text or the conversation out of records. The field is chosen by its name, and never by what it holds."""

from collections.abc import Collection, Iterable, Iterator

from .conversations import Document, conversation_fields, has_turns, read_conversation, text_of
from .reading import MAX_RECORD, Reading, fold, listed

Record = tuple[str, object]  # A location in the file, such as "line 3", and the value there.


def documents_of(reading: Reading, records: Iterable[Record]) -> Iterator[Document]:
    """Yields each record's document. A record is a string or a mapping, and a null is an empty document.

    Without `--text-field`, a field of any name will do if it is the only one that the records have.
    """
    field: str | None = None
    is_only_field = False
    holds_text: bool | None = None
    for place, record in records:
        if not isinstance(record, dict):
            document: Document = _as_text(reading, place, record)
        elif field not in record and (fields := chat_fields(reading, record)):
            document = read_conversation(reading, place, record, fields)
        else:
            if holds_text is False and field is None and not matching_fields(reading, record):
                wanted = "'messages', or 'prompt' and 'completion'"
                raise reading.error(place, f"a conversation needs {wanted}. The fields are {listed(record)}.")
            if field is None and len(record) == 1 and not (reading.text_fields or matching_fields(reading, record)):
                field, is_only_field = next(iter(record)), True
                reading.note(f"text taken from {field!r}, the only field")
            if is_only_field and list(record) != [field]:
                cause = f"the fields are {listed(record)}, but the records before had only {field!r}."
                raise reading.error(place, f"{cause} Name the one that holds the text with --text-field.")
            if field is None or field not in record:
                field = choose_field(reading, place, record)
            if has_turns(record[field]):
                document = read_conversation(reading, place, record, [field])
            else:
                document = _as_text(reading, place, record[field])
        if _checked(reading, place, text_of(document)).strip():
            if holds_text not in (None, is_text := isinstance(document, str)):
                raise reading.error(place, "text and conversations are mixed here. A run trains on one of the two.")
            holds_text = is_text
        yield document


def chat_fields(reading: Reading, names: Collection[str]) -> list[str]:
    """Returns the fields of a conversation, unless there is a text field or the user has named one."""
    return [] if reading.text_fields or matching_fields(reading, names) else conversation_fields(names)


def content_fields(reading: Reading, names: Collection[str]) -> list[str]:
    """Returns the names that are a wanted field of text, or else those of a conversation."""
    return matching_fields(reading, names) or chat_fields(reading, names)


def matching_fields(reading: Reading, names: Collection[str]) -> list[str]:
    """Returns the names that are a wanted field. Letter case is ignored, unless a name has the very spelling."""
    matches: set[str] = set()
    for wanted in reading.wanted_fields:
        matches.update([wanted] if wanted in names else (name for name in names if fold(name) == fold(wanted)))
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


def _as_text(reading: Reading, place: str, text: object) -> str:
    if text is not None and not isinstance(text, str):
        raise reading.error(place, f"text was expected, but this is {type(text).__name__} {str(text)[:40]}.")
    return text or ""


def _checked(reading: Reading, place: str, text: str) -> str:
    if len(text) > MAX_RECORD:
        raise reading.too_long(place)
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise reading.error(place, f"the text has half of a surrogate pair, {text[error.start]!r}.") from None
    return text
