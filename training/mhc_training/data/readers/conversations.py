"""Turns a record of `messages`, or of `prompt` and `completion`, into a checked conversation."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .reading import Reading, fold, listed

Message = dict[str, Any]

TEMPLATE_FIELDS = ("tools", "chat_template_kwargs")  # A record may have these beside its messages.
_ROLES = ("system", "developer", "user", "assistant", "tool")
_EXAMPLE = '{"role": "user", "content": "..."}'


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    replies: list[int]  # The indices of the assistant's messages that the loss is on.
    template_options: dict[str, Any]  # `tools`, and the record's `chat_template_kwargs`.
    is_plain_pair: bool  # Whether it was a prompt and a completion as two strings.
    place: str  # The file and line, for error messages.

    @cached_property
    def text(self) -> str:
        """A canonical text of all that decides the conversation's tokens, whatever file it came from."""
        content = [self.messages, self.replies, self.template_options, self.is_plain_pair]
        return json.dumps(content, ensure_ascii=False, default=str)

    def marked_messages(self) -> list[Message]:
        return [message | {"scored": index in self.replies} for index, message in enumerate(self.messages)]


Document = str | Conversation


def text_of(document: Document) -> str:
    """Returns the text by which a document is identified, and its size is counted."""
    return document if isinstance(document, str) else document.text


def conversations_in(documents: Iterable[Document]) -> Iterator[Conversation]:
    """Leaves out the empty documents of a source of conversations."""
    return (document for document in documents if not isinstance(document, str))


def conversation_fields(names: Iterable[str]) -> list[str]:
    """Returns the names of the fields that hold a conversation, in any letter case, or none."""
    by_folded = {fold(name): name for name in names}
    for wanted in (["messages"], ["prompt", "completion"]):
        if by_folded.keys() >= set(wanted):
            return [by_folded[name] for name in wanted]
    return []


def has_turns(value: object) -> bool:
    turns = value if isinstance(value, list) else []
    return any(isinstance(turn, dict) and {"role", "from"} & set(map(fold, turn)) for turn in turns)


def read_conversation(reading: Reading, place: str, record: Mapping[str, Any], fields: list[str]) -> Document:
    """Reads the record's `fields`: one list of messages, or a prompt and a completion. An empty record gives ""."""
    parts = [record[field] for field in fields]
    if all(part in (None, []) or (isinstance(part, str) and not part.strip()) for part in parts):
        return ""
    try:
        messages, first_scored = _messages_of(fields, parts)
        replies = [
            index
            for index, message in enumerate(messages)
            # A greeting before any prompt is context. OpenAI's format marks a reply to leave out with a weight of 0.
            if message["role"] == "assistant" and message.pop("weight", 1) and index >= max(1, first_scored)
        ]
        if not replies:
            raise ValueError(f"{fields[-1]!r} has no reply of the assistant's to train on.")
        options = _template_options({fold(name): value for name, value in record.items()})
    except ValueError as error:
        raise reading.error(place, str(error)) from None
    is_plain_pair = all(isinstance(part, str) for part in parts)
    return Conversation(messages[: replies[-1] + 1], replies, options, is_plain_pair, f"{reading.name}, {place}")


def _messages_of(fields: list[str], parts: list[Any]) -> tuple[list[Message], int]:
    """Returns all the messages, and the index of the first that may be scored."""
    if len(parts) == 1:
        if isinstance(parts[0], str):
            raise ValueError(
                f"{fields[0]!r} must be a list of messages such as {_EXAMPLE}, but it is a string. "
                f"To train on it as plain text, pass --text-field {fields[0]}."
            )
        return _checked_messages(fields[0], parts[0]), 0
    prompt, completion = (
        _checked_messages(field, [{"role": role, "content": part}] if isinstance(part, str) else part)
        for field, part, role in zip(fields, parts, ("user", "assistant"), strict=True)
    )
    return prompt + completion, len(prompt)


def _checked_messages(field: str, messages: object) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"{field!r} must be a list of messages such as {_EXAMPLE}; got {str(messages)[:40]}.")
    return [_checked_message(f"message {number} of {field!r}", each) for number, each in enumerate(messages, start=1)]


def _checked_message(name: str, given: object) -> Message:
    if not isinstance(given, dict):
        raise ValueError(f"{name} must be an object such as {_EXAMPLE}; got {str(given)[:40]}.")
    # In Parquet and Arrow, each message has a null for every key that only other messages use.
    message = {key: value for key, value in sorted((fold(key), given[key]) for key in given) if value is not None}
    if "role" not in message or not (message.keys() & {"content", "tool_calls"}):
        raise ValueError(f"{name} needs a role and a content, as in {_EXAMPLE}, but has {listed(message)}.")
    if (role := fold(str(message["role"]))) not in _ROLES:
        raise ValueError(f"{name} has the role {str(message['role'])[:40]!r}, which is none of {', '.join(_ROLES)}.")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"{name} has the weight {message['weight']!r}, and only 0 and 1 are supported.")
    return message | {"role": role, "content": _text_content(name, message.get("content", ""))}


def _text_content(name: str, content: object) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"the content of {name} must be text; got {type(content).__name__} {str(content)[:40]}.")
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError(f"the content of {name} has a part that is not text, such as an image.")
    return "".join(part["text"] for part in content)


def _template_options(record: Mapping[str, Any]) -> dict[str, Any]:
    options, tools = record.get("chat_template_kwargs") or {}, record.get("tools") or []
    if isinstance(tools, str):  # Datasets often store tools as JSON text, since their schemas differ by row.
        try:
            tools = json.loads(tools)
        except ValueError:
            raise ValueError("'tools' is a string that is not valid JSON.") from None
    if not isinstance(options, dict) or not isinstance(tools, list):
        raise ValueError("'tools' must be a list, and 'chat_template_kwargs' an object.")
    return {key: value for key, value in (options | {"tools": tools or None}).items() if value is not None}
