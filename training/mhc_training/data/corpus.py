"""A source's text made ready for a run: surveyed, split, tokenised and packed, with each slow pass cached."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import datasets
import numpy as np
from torch.utils.data import Dataset
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.storage import file_lock

from . import cache
from .sequences import InOrder, Shuffled, Streamed, Tokens, pack, unigram_loss
from .sources import HubDataset, Source
from .survey import STREAM_HEAD, Survey, progress, survey
from .tokenizer import bpe_tokenizer, opening_tokens, tokenizer_digest, train_bpe

_UNIGRAM_TOKENS = 5_000_000
_TOKENS_PER_WRITE = 1 << 20


class Corpus:
    def __init__(self, source: Source) -> None:
        self.source = source
        if (signature := source.signature()) is None:
            self.survey = survey(source)
        else:
            saved = cache.cached_json(lambda: json.dumps(dataclasses.asdict(survey(source))), "survey", signature)
            self.survey = Survey(**json.loads(saved))

    def _training_text(self, task: str) -> Iterator[str]:
        """Of a stream, only the start."""
        documents = progress(self.source.documents(), task, self.survey.characters)
        size = 0
        for text in self.survey.training_text(documents):
            yield text
            if self.source.is_streamed and (size := size + len(text)) >= STREAM_HEAD:
                return

    def train_tokenizer(self, vocab_size: int, max_length: int) -> Any:
        def train() -> str:
            return train_bpe(self._training_text("Training the tokenizer"), self.survey.characters, vocab_size)

        return bpe_tokenizer(cache.cached_json(train, "tokenizer", self.survey.digest, vocab_size), max_length)

    def tokenise(self, tokenizer: PreTrainedTokenizerBase, length: int, opens: bool = True) -> "Sequences":
        """With `opens`, a document starts as the tokenizer starts any text, as it will when the model is used."""
        opening = opening_tokens(tokenizer) if opens else []

        def training_sequences() -> Iterator[Tokens]:
            packed = pack(self._training_text("Tokenising"), tokenizer, length, opening)
            if (found := len(first := next(packed, np.empty(0, np.int32)))) < length:
                raise ValueError(
                    f"{self.source.name} has {found:,} tokens to train on, fewer than one sequence of {length:,}. "
                    "Add text, or lower --sequence-length."
                )
            yield first
            yield from (tokens for tokens in packed if len(tokens) == length)

        def held_out_sequences() -> Iterator[Tokens]:
            packed = list(pack(self.survey.held_out_text(self.source.documents()), tokenizer, length, opening))
            return iter([tokens for tokens in packed if len(tokens) == length] or packed)

        inputs = self.survey.digest, tokenizer_digest(tokenizer), length, opening, self.source.is_streamed
        rows = _cached_rows(training_sequences, length, "train", *inputs)
        held_out = [row["input_ids"] for row in _cached_rows(held_out_sequences, length, "held out", *inputs)]
        if len(held_out[0]) < 2:
            raise ValueError(f"{self.source.name} is too short to hold any text out.")
        return Sequences(self, tokenizer, length, opening, rows, InOrder(held_out))


@dataclass
class Sequences:
    corpus: Corpus
    tokenizer: PreTrainedTokenizerBase
    length: int
    opening: list[int]
    rows: datasets.Dataset  # To train on. Of a stream, only the start.
    held_out: InOrder

    def for_training(self, count: int, seed: int) -> Dataset[Any]:
        source, split = self.corpus.source, self.corpus.survey
        if isinstance(source, HubDataset) and source.is_streamed:

            def documents(seed: int) -> Iterator[str]:
                return split.training_text(source.shuffled_documents(seed))

            packing = partial(pack, tokenizer=self.tokenizer, length=self.length, opening=self.opening)
            return Streamed(documents, packing, count, seed)
        return Shuffled(self.rows, count, seed)

    def unigram_loss(self) -> float:
        stride = -(-len(self.rows) * self.length // _UNIGRAM_TOKENS)
        sample = (self.rows[index]["input_ids"] for index in range(0, len(self.rows), stride))
        return unigram_loss(sample, self.held_out.sequences, len(self.tokenizer))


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
