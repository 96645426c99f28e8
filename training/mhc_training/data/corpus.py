"""A source's text made ready for a run: surveyed, split, tokenised and packed, with each slow pass cached."""

import dataclasses
import itertools
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.storage import file_lock
from modeling_mhc.processes import of_the_first

from . import cache
from .sequences import Tokens, pack
from .shards import ShardRows, open_shards
from .sources import Source, TokenShards
from .survey import STREAM_HEAD, Survey, progress, survey
from .tokenizer import bpe_tokenizer, opening_tokens, tokenizer_digest, train_bpe

_TOKENS_PER_WRITE = 1 << 20


@dataclass
class Sequences:
    corpus: "Corpus"
    opening: list[int]
    rows: Any  # To train on, each with its `input_ids`. Of a stream, only the start.
    held_out: list[Tokens]


class Corpus:
    def __init__(self, source: Source) -> None:
        self.source = source
        for part in source.parts:
            part.fetch_together()
        if isinstance(source, TokenShards):
            self._manifest, self._shards = open_shards(source.folder)
            self.survey = Survey(**self._manifest["survey"])
        elif (signature := source.signature()) is None:
            self.survey = of_the_first(lambda: survey(source))
        else:
            saved = cache.cached_json(lambda: json.dumps(dataclasses.asdict(survey(source))), "survey", signature)
            self.survey = Survey(**json.loads(saved))

    def training_text(self, task: str) -> Iterator[str]:
        """Of a stream, only the start."""
        documents = progress(self.source.documents(), task, self.survey.characters)
        size = 0
        for text in self.survey.training_text(documents):
            yield text
            if self.source.is_streamed and (size := size + len(text)) >= STREAM_HEAD:
                return

    def packing(self, tokenizer: PreTrainedTokenizerBase, opening: list[int]) -> Callable[..., Iterator[Tokens]]:
        parses = self.source.parses_special_tokens
        return partial(pack, tokenizer=tokenizer, opening=opening, parses_special_tokens=parses)

    def tokenise(self, tokenizer: PreTrainedTokenizerBase, length: int, holds_out: bool = True) -> Sequences:
        """A document starts as the tokenizer starts any text, as it will when the model is used.

        Without `holds_out`, the text that would be held out comes after the rest.
        """
        opening = opening_tokens(tokenizer)
        make = self._from_shards if isinstance(self.source, TokenShards) else self._from_text
        rows, held_out = make(tokenizer, length, opening, holds_out)
        if holds_out and len(held_out[0]) < 2:
            raise ValueError(f"{self.source.name} is too short to hold any text out.")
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
        if (self._manifest["tokenizer_digest"], self._manifest["opening"]) != (tokenizer_digest(tokenizer), opening):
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

        source = self.source
        inputs = (
            self.survey.digest,
            tokenizer_digest(tokenizer),
            length,
            opening,
            source.is_streamed,
            source.parses_special_tokens,
        )
        part = "train" if holds_out else "train, then held out" if self.survey.held_out else "as it is"
        rows = _cached_rows(training_sequences, length, part, *inputs)
        held_out = _cached_rows(held_out_sequences, length, "held out", *inputs) if holds_out else []
        return rows, [row["input_ids"] for row in held_out]


def train_tokenizer(corpora: list[Corpus], vocab_size: int, max_length: int) -> Any:
    def train() -> str:
        text = (each for corpus in corpora for each in corpus.training_text("Training the tokenizer"))
        return train_bpe(text, sum(corpus.survey.characters for corpus in corpora), vocab_size)

    digests = [corpus.survey.digest for corpus in corpora]
    return bpe_tokenizer(cache.cached_json(train, "tokenizer", *digests, vocab_size), max_length)


def _cached_rows(sequences: Callable[[], Iterator[Tokens]], length: int, *inputs: object) -> Any:
    """An Arrow table on disk, which is mapped and not read."""
    folder = cache.folder() / cache.key_of(*inputs)
    cache.folder().mkdir(parents=True, exist_ok=True)

    def load() -> Any:
        rows = datasets.Dataset.from_generator(
            lambda: ({"input_ids": tokens} for tokens in sequences()),
            features=datasets.Features(input_ids=datasets.List(datasets.Value("int32"))),
            cache_dir=str(folder),
            fingerprint=folder.name,
            writer_batch_size=max(1, _TOKENS_PER_WRITE // length),
        )
        if len(rows) != rows.info.splits["train"].num_examples:
            raise OSError(f"The table in {folder} lacks rows.")
        return rows.with_format("numpy")

    had_bars = datasets.is_progress_bar_enabled()
    datasets.disable_progress_bars()  # Ours knows the total.
    try:
        with file_lock(folder.with_suffix(".lock"), waits=True):
            with suppress(OSError, ValueError, KeyError, TypeError):  # One that is damaged is made again.
                if any(folder.rglob("*.arrow")):
                    return load()
            shutil.rmtree(folder, ignore_errors=True)
            return load()
    except datasets.exceptions.DatasetGenerationError as error:
        raise error.__cause__ or error from None
    finally:
        if had_bars:
            datasets.enable_progress_bars()
