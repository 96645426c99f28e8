"""Tokenises conversations into rows of their own, and counts what had to be cut."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .chat_format import ChatFormat
from .readers.conversations import Conversation
from .sequences import Tokens, batches_of, token_ids


@dataclass
class ChatCounts:
    conversations: int = 0
    cut: int = 0  # Counts the conversations that were truncated or left out.
    left_out: int = 0  # Counts the conversations whose first reply starts beyond the sequence length.
    sequences: int = 0
    tokens: int = 0
    scored_tokens: int = 0

    def describe(self, length: int) -> list[str]:
        lines = [f"{self.scored_tokens:,} of {self.tokens:,} tokens are the assistant's, and are scored"]
        if self.sequences > self.conversations - self.left_out:
            lines.append(
                f"The chat template rewrites earlier turns, so {self.conversations:,} conversations make "
                f"{self.sequences:,} sequences"
            )
        if self.cut:
            lines.append(
                f"{self.cut:,} of {self.conversations:,} conversations are cut at {length:,} tokens, and "
                f"{self.left_out:,} of those are left out because no reply fits. A higher --sequence-length keeps more"
            )
        return lines


def chat_sequences(
    conversations: Iterable[Conversation], chat_format: ChatFormat, counts: ChatCounts | None = None
) -> Iterator[Tokens]:
    """Yields each conversation's sequences, and adds to `counts` as it goes."""
    counts = counts or ChatCounts()
    for encoded in itertools.chain.from_iterable(map(chat_format.encode, batches_of(conversations))):
        counts.conversations += 1
        counts.cut += encoded.is_cut
        counts.left_out += not encoded.sequences
        for tokens in encoded.sequences:
            counts.sequences += 1
            counts.tokens += len(tokens)
            counts.scored_tokens += int((tokens[1:] >= 0).sum())
            yield tokens


def count_chats(conversations: Iterable[Conversation], chat_format: ChatFormat) -> ChatCounts:
    deque(chat_sequences(conversations, chat_format, counts := ChatCounts()), maxlen=0)
    return counts


def marked_pieces(tokens: Tokens, tokenizer: Any) -> list[dict[str, str]]:
    """Decodes a sequence into its stretches of `context` and of `scored` text."""
    pairs = zip((tokens >= 0).tolist(), token_ids(tokens).tolist(), strict=True)
    return [
        {"scored" if is_scored else "context": tokenizer.decode([token for _, token in stretch])}
        for is_scored, stretch in itertools.groupby(pairs, key=lambda pair: pair[0])
    ]
