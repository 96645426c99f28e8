"""A source's text made ready for a run: surveyed, split, tokenised and packed, with each slow pass cached."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import datasets
import numpy as np
import pyarrow as pa
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.special_tokens import opening_tokens
from modeling_mhc.processes import on_rank_0

from . import cache
from .chat_format import ChatFormat
from .chats import ChatCounts, chat_sequences, count_chats
from .readers.conversations import Conversation, conversations_in
from .sequences import Tokens, pack
from .shards import ShardRows, is_tokenizer_of, open_shards, repeated_token_notes, replaced_tokenizer
from .sources import Source, TokenShards
from .survey import STREAM_HEAD, Survey, progress, survey
from .tokenizer import bpe_tokenizer, tokenizer_digest, train_bpe

_TOKENS_PER_WRITE = 1 << 20
_ROWS = pa.schema({"input_ids": pa.list_(pa.int32())})
# Arrow writes this end-of-stream marker, but does not notice when it is missing.
_END_OF_TABLE = b"\xff\xff\xff\xff\0\0\0\0"


@dataclass
class Sequences:
    corpus: "Corpus"
    opening: list[int]
    rows: Any  # The training rows, each with `input_ids`. For a stream, they cover only its start.
    held_out: list[Tokens]
    chat_counts: ChatCounts | None = None  # This is set only if the rows are conversations.


class Corpus:
    def __init__(self, source: Source) -> None:
        self.source = source
        for part in source.parts:
            part.fetch_together()
        if isinstance(source, TokenShards):
            self._manifest, self._shards = open_shards(source.folder)
            self.survey = Survey(**self._manifest["survey"])
            self.survey.notes += repeated_token_notes(self._manifest, self._shards[0])
        elif (signature := source.signature()) is None:
            self.survey = on_rank_0(lambda: survey(source))
        else:
            self.survey = Survey(**cache.cached_json(lambda: dataclasses.asdict(survey(source)), "survey", signature))

    def training_text(self, task: str) -> Iterator[str]:
        """Yields the text to train on. For a stream, that is only its start."""
        documents = progress(self.source.documents(), task, self.survey.characters)
        size = 0
        for text in self.survey.training_text(documents):
            yield text
            if self.source.is_streamed and (size := size + len(text)) >= STREAM_HEAD:
                return

    def packing(self, tokenizer: PreTrainedTokenizerBase, opening: list[int]) -> Callable[..., Iterator[Tokens]]:
        return partial(
            pack,
            tokenizer=tokenizer,
            opening=opening,
            parses_special_tokens=self.source.parses_special_tokens,
            repeats_special_tokens=self.source.options.repeat_special_tokens,
        )

    def tokenise(self, tokenizer: PreTrainedTokenizerBase, length: int, holds_out: bool = True) -> Sequences:
        """Tokenises documents. Each starts as the tokenizer starts any text, as it will when the model is used.

        Without `holds_out`, the text that would be held out comes after the rest.
        """
        if self.survey.has_conversations:
            return self._from_conversations(tokenizer, length, holds_out)
        opening = opening_tokens(tokenizer)
        make = self._from_shards if isinstance(self.source, TokenShards) else self._from_text
        rows, held_out = make(tokenizer, length, opening, holds_out)
        if holds_out and len(held_out[0]) < 2:
            raise ValueError(f"{self.source.name} is too short to hold any text out. Add text, or pass --eval-data.")
        return Sequences(self, opening, rows, held_out)

    def _check_fills_a_sequence(self, tokens: int, length: int) -> None:
        if tokens < length:
            raise ValueError(
                f"{self.source.name} has {tokens:,} tokens to train or evaluate on, fewer than one sequence of "
                f"{length:,}. Add text, or lower --sequence-length."
            )

    def _from_shards(
        self, tokenizer: PreTrainedTokenizerBase, length: int, opening: list[int], holds_out: bool
    ) -> tuple[Any, list[Tokens]]:
        if not is_tokenizer_of(self._manifest, tokenizer):
            assert isinstance(self.source, TokenShards)
            if Path(tokenizer.name_or_path).resolve() == self.source.folder.resolve():
                raise replaced_tokenizer(self.source.folder)
            raise ValueError(
                f"{self.source.name} was tokenised with another tokenizer than the run's ({tokenizer.name_or_path}). "
                "Run mhc tokenize with that one, into another folder."
            )
        rows = ShardRows(self._shards[:-1] if holds_out else self._shards, length)
        self._check_fills_a_sequence(rows.tokens, length)
        held_out = ShardRows(self._shards[-1:], length)
        return rows, [held_out[index]["input_ids"] for index in range(max(1, len(held_out)) * holds_out)]

    def _from_text(
        self, tokenizer: PreTrainedTokenizerBase, length: int, opening: list[int], holds_out: bool
    ) -> tuple[Any, list[Tokens]]:
        packing = partial(self.packing(tokenizer, opening), length=length)

        def held_out_text() -> Iterator[str]:
            return self.survey.held_out_text(self.source.documents())

        def training_sequences() -> Iterator[Tokens]:
            text = itertools.chain(self.training_text("Tokenising"), () if holds_out else held_out_text())
            packed = packing(text)
            self._check_fills_a_sequence(len(first := next(packed, np.empty(0, np.int32))), length)
            yield first
            yield from (tokens for tokens in packed if len(tokens) == length)

        def held_out_sequences() -> Iterator[Tokens]:
            packed = list(packing(held_out_text()))
            return iter([tokens for tokens in packed if len(tokens) == length] or packed)

        reading = self.source.is_streamed, self.source.parses_special_tokens, self.source.options.repeat_special_tokens
        inputs = self.survey.digest, tokenizer_digest(tokenizer), opening, *reading
        part = "train" if holds_out else "train, then held out" if self.survey.held_out else "as it is"
        rows = _cached_rows(training_sequences, length, part, *inputs)
        held_out = _cached_rows(held_out_sequences, length, "held out", *inputs) if holds_out else []
        return rows, [row["input_ids"] for row in held_out]

    def _from_conversations(self, tokenizer: PreTrainedTokenizerBase, length: int, holds_out: bool) -> Sequences:
        chat_format, opening, name = ChatFormat(tokenizer, length), opening_tokens(tokenizer), self.source.name
        inputs = self.survey.digest, tokenizer_digest(tokenizer), opening, chat_format.digest, self.source.is_streamed

        def for_training() -> Iterator[Conversation]:
            documents = progress(self.source.read(), "Tokenising", self.survey.characters)
            if self.survey.is_partial:
                documents = itertools.islice(documents, self.survey.documents)
            return self.survey.training_conversations(documents) if holds_out else conversations_in(documents)

        def held_out_sequences() -> Iterator[Tokens]:
            return chat_sequences(self.survey.held_out_conversations(self.source.read()), chat_format)

        rows, counts = _cached_chat_rows(for_training, chat_format, length, "train" if holds_out else "all", *inputs)
        if not counts.sequences:
            raise ValueError(f"In {name}, no reply starts within {length:,} tokens. Raise --sequence-length.")
        held_out = _cached_rows(held_out_sequences, length, "held out", *inputs) if holds_out else []
        if holds_out and not len(held_out):
            raise ValueError(
                f"{name} has too few conversations that fit in {length:,} tokens to hold any out. Add some, raise "
                "--sequence-length, or pass --eval-data."
            )
        return Sequences(self, opening, rows, [row["input_ids"] for row in held_out], counts)


def train_tokenizer(corpora: list[Corpus], vocab_size: int, max_length: int) -> Any:
    for corpus in corpora:
        if corpus.survey.has_conversations:
            raise ValueError(f"{corpus.source.name} has conversations, which need a --model or a --tokenizer.")

    def train() -> str:
        text = (each for corpus in corpora for each in corpus.training_text("Training the tokenizer"))
        return train_bpe(text, sum(corpus.survey.characters for corpus in corpora), vocab_size)

    digests = [corpus.survey.digest for corpus in corpora]
    return bpe_tokenizer(cache.cached_json(train, "bpe", *digests, vocab_size), max_length)


def _cached_chat_rows(
    conversations: Callable[[], Iterator[Conversation]], chat_format: ChatFormat, length: int, *inputs: object
) -> tuple[Any, ChatCounts]:
    """Returns the rows and their counts, which one pass makes together."""

    def rows(counts: ChatCounts | None = None) -> Any:
        return _cached_rows(lambda: chat_sequences(conversations(), chat_format, counts), length, *inputs)

    def count() -> object:
        rows(counts := ChatCounts())
        # If the rows came from the cache, nothing was counted, so a separate pass is needed.
        return dataclasses.asdict(counts if counts.conversations else count_chats(conversations(), chat_format))

    counts = ChatCounts(**cache.cached_json(count, "counts", length, *inputs))
    return rows(), counts


def _cached_rows(sequences: Callable[[], Iterator[Tokens]], length: int, *inputs: object) -> Any:
    """Returns the rows as a memory-mapped Arrow table on disk."""

    def write(file: BinaryIO) -> None:
        rows = sequences()
        with pa.ipc.new_stream(file, _ROWS) as table:
            while batch := list(itertools.islice(rows, max(1, _TOKENS_PER_WRITE // length))):
                table.write(pa.record_batch([batch], _ROWS))

    def read(path: Path) -> Any:
        with pa.memory_map(str(path)) as file:
            if file.read_buffer()[-len(_END_OF_TABLE) :].to_pybytes() != _END_OF_TABLE:
                raise OSError(f"{path} is truncated.")
        return datasets.Dataset.from_file(str(path)).with_format("numpy")

    return cache.cached(write, read, ".arrow", length, *inputs)
