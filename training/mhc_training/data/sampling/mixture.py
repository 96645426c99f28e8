"""All of a run's data: one source or several, each with its share of the sequences, and the held-out ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from typing import Any

from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase, default_data_collator

from ..boundaries import next_turn_tokens
from ..chat_format import ChatFormat
from ..chats import chat_sequences
from ..corpus import Sequences
from ..readers.conversations import Document
from ..sequences import InOrder, Streamed, Tokens, collate_documents, collate_padded, unigram_loss
from ..sources import HubDataset, Source, TokenShards
from ..survey import Survey
from . import order
from .order import Passes, Shuffled

_UNIGRAM_TOKENS = 5_000_000


def mixed_sources(source: Source, weights: str | Sequence[float] | None) -> tuple[list[Source], list[Fraction] | None]:
    """Returns the sources that are shuffled separately, and their shares.

    With no weights, text sources are one corpus.
    """
    sources = source.parts
    if weights is None:
        return sources if any(isinstance(each, TokenShards) for each in sources) else [source], None
    texts = weights.replace(",", " ").split() if isinstance(weights, str) else list(map(str, weights))
    try:
        numbers = list(map(Fraction, texts))
    except (ValueError, ZeroDivisionError):
        numbers = []
    if not numbers or min(numbers) <= 0:
        raise ValueError(f"data_weights must be numbers above 0, such as 3,1; got {weights!r}.")
    if len(numbers) != len(sources):
        raise ValueError(f"data_weights has {len(numbers)} weights, for {len(sources)} different --data.")
    return sources, [number / sum(numbers) for number in numbers]


def _spaced(available: int, count: int) -> Iterator[int]:
    return (index * available // count for index in range(count))


def _at_most(limit: int | None, available: int) -> Iterator[int]:
    return _spaced(available, min(available, limit or available))


def _shuffled_text(source: HubDataset, split: Survey, seed: int) -> Iterator[Document]:
    """Makes one shuffled pass. It is not a closure, since a spawned worker gets it as a pickle."""
    documents: Any = source.shuffled_documents(seed)
    return split.training_conversations(documents) if split.has_conversations else split.training_text(documents)


@dataclass
class Mixture:
    parts: list[Sequences]
    given_shares: list[Fraction] | None
    own_held_out: Sequences | None  # This comes from --eval-data.
    tokenizer: PreTrainedTokenizerBase
    length: int
    for_evaluation: "Mixture | None" = None  # The same data in sequences of `eval_sequence_length`.

    @property
    def rows(self) -> int:
        return sum(len(part.rows) for part in self.parts)

    @property
    def shares(self) -> list[Fraction]:
        return self.given_shares or [Fraction(len(part.rows), self.rows) for part in self.parts]

    @cached_property
    def chat_format(self) -> ChatFormat | None:
        """The format of the conversations, or None if the data is text."""
        return ChatFormat(self.tokenizer, self.length) if self.parts[0].chat_counts else None

    def tokens_by_source(self) -> list[float]:
        return [part.chat_counts.tokens if part.chat_counts else len(part.rows) * self.length for part in self.parts]

    @property
    def mean_length(self) -> float:
        """The mean number of tokens in a sequence, without padding."""
        triples = zip(self.shares, self.tokens_by_source(), self.parts, strict=True)
        return float(sum(share * Fraction(tokens) / len(part.rows) for share, tokens, part in triples))

    def describe(self) -> dict[str, object]:
        """Returns what decides the sequence at each step, besides the text and the settings."""
        is_listed = all(len(part.rows) <= order.MAX_LISTED for part in self.parts)
        described: dict[str, object] = {
            "opening": self.parts[0].opening,
            "order": "listed" if is_listed else "computed",
        }
        if self.chat_format:
            described["chat_template"] = self.chat_format.digest
        return described

    def for_training(self, count: int, seed: int) -> Dataset[Any]:
        first = self.parts[0]
        if isinstance(source := first.corpus.source, HubDataset) and source.is_streamed:
            split = replace(first.corpus.survey, held_out={}) if self.own_held_out else first.corpus.survey
            documents = partial(_shuffled_text, source, split)
            if self.chat_format:
                return Streamed(documents, partial(chat_sequences, chat_format=self.chat_format), count, seed)
            packing = partial(first.corpus.packing(self.tokenizer, first.opening), length=self.length)
            return Streamed(documents, packing, count, seed)
        passes = [Passes(part.rows, seed, number) for number, part in enumerate(self.parts)]
        return Shuffled(passes, self.shares, count)

    def collator(self, masks_documents: bool, padding_multiple: int) -> Callable[..., Any]:
        """Returns the collate function.

        Conversations never attend to each other, nor documents with `masks_documents`.
        """
        end = self.tokenizer.eos_token_id
        if self.chat_format:
            return partial(collate_padded, padding=end, multiple=padding_multiple, limit=self.length)
        if not masks_documents:
            return default_data_collator
        next_turn = next_turn_tokens(self.tokenizer)
        return partial(collate_documents, end=end, opening=self.parts[0].opening, next_turn=next_turn)

    def held_out(self, limit: int | None = None) -> InOrder:
        """Returns at most `limit` held-out sequences, evenly spaced, and in the mixture's own proportions."""
        if self.for_evaluation:
            return self.for_evaluation.held_out(limit)
        if self.own_held_out:
            rows = self.own_held_out.rows
            return InOrder([rows[index]["input_ids"] for index in _at_most(limit, len(rows))])
        pairs = list(zip(self.parts, self.shares, strict=True))
        total = min(len(part.held_out) / share for part, share in pairs)
        chosen = [
            part.held_out[index]
            for part, share in pairs
            for index in _spaced(len(part.held_out), math.ceil(share * total))
        ]
        shortest = min(chosen, key=len)
        if len(self.parts) > 1 and len(shortest) < self.length and not self.chat_format:
            name = next(part.corpus.source.name for part in self.parts if part.held_out[0] is shortest)
            raise ValueError(f"{name} is too short to hold a whole sequence out. Pass --eval-data, or add text.")
        return InOrder([chosen[index] for index in _at_most(limit, len(chosen))])

    def unigram_loss(self, held_out: list[Tokens]) -> float:
        total = min(self.rows, math.ceil(_UNIGRAM_TOKENS / self.length))
        sample = (
            part.rows[index]["input_ids"]
            for part, share in zip(self.parts, self.shares, strict=True)
            for index in _spaced(len(part.rows), math.ceil(share * total))
        )
        return unigram_loss(sample, held_out, len(self.tokenizer))
