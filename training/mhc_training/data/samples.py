"""The start of a source as tokens, for the commands that inspect a model."""

from collections.abc import Iterator
from typing import Any

from modeling_mhc.io.special_tokens import encode_prompt, opening_tokens

from .chat_format import ChatFormat
from .chats import chat_sequences
from .readers.conversations import conversations_in
from .sequences import token_ids
from .sources import Source

# This token limit is high so that a long prompt does not drop a conversation. It is split later, like text.
_LONGEST_CONVERSATION = 1 << 17
_CHARACTERS_PER_TOKEN = 50  # This generous bound avoids tokenising the whole of a long document.


def sample_sequences(source: Source, tokenizer: Any, length: int, tokens: int) -> Iterator[list[int]]:
    """Yields the first `tokens` tokens of any source, each document in sequences of its own, of at most `length`."""
    if source.holds_conversations:
        sequences = chat_sequences(conversations_in(source.read()), ChatFormat(tokenizer, _LONGEST_CONVERSATION))
        documents = (token_ids(each).tolist() for each in sequences)
    else:
        tokenizer.split_special_tokens, opening = not source.parses_special_tokens, opening_tokens(tokenizer)
        texts = (text[: tokens * _CHARACTERS_PER_TOKEN] for text in source.documents() if text.strip())
        documents = (encode_prompt(tokenizer, text, opening) for text in texts)
    left = tokens
    for document in documents:
        ids = document[:left]
        yield from (ids[start : start + length] for start in range(0, len(ids), length))
        if not (left := left - len(ids)):
            return
