"""Packs documents into sequences of one length, and serves them in the order that the seed gives."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase

from .tokenizer import pieces

Tokens = np.ndarray[Any, np.dtype[np.int32]]
_BATCH = 1 << 18  # Characters that are tokenised at once.


def pack(
    documents: Iterable[str], tokenizer: PreTrainedTokenizerBase, length: int, opening: Sequence[int] = ()
) -> Iterator[Tokens]:
    """The documents end to end, each between `opening` and the end-of-text token. The last sequence may be shorter."""
    rest = np.empty(0, np.int32)
    for batch in _batches(documents):
        texts = [text for text, *_ in batch]
        encoded = tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).input_ids
        closed = (
            [*opening] * is_first + ids + [tokenizer.eos_token_id] * is_last
            for ids, (_, is_first, is_last) in zip(encoded, batch, strict=True)
        )
        tokens = np.concatenate([rest, np.fromiter(itertools.chain.from_iterable(closed), np.int32)])
        whole = len(tokens) // length * length
        yield from tokens[:whole].reshape(-1, length)
        rest = tokens[whole:]
    if len(rest):
        yield rest


def _batches(documents: Iterable[str]) -> Iterator[list[tuple[str, bool, bool]]]:
    """Pieces of text, each with whether it starts and whether it ends its document."""
    batch, size = [], 0
    for document in documents:
        parts = list(pieces(document))
        for number, piece in enumerate(parts, start=1):
            batch.append((piece, number == 1, number == len(parts)))
            if (size := size + len(piece)) >= _BATCH:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _example(tokens: Tokens) -> dict[str, Tensor]:
    ids = torch.tensor(tokens, dtype=torch.long)
    return {"input_ids": ids, "labels": ids}


class InOrder(Dataset[dict[str, Tensor]]):
    def __init__(self, sequences: list[Tokens]) -> None:
        self.sequences = sequences

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return _example(self.sequences[index])

    def thinned_to(self, limit: int) -> "InOrder":
        """At most so many, evenly spaced."""
        count = min(limit, len(self))
        return InOrder([self.sequences[index * len(self) // count] for index in range(count)])


class Shuffled(Dataset[dict[str, Tensor]]):
    """All that a run reads: one shuffled pass over `rows` after another.

    Item i depends on the seed and i alone. So a step's batch is full and the same on any number of processes, and
    the step is all there is to know of a run's place in its data.
    """

    def __init__(self, rows: Any, count: int, seed: int) -> None:
        self._rows, self._count, self._seed = rows, count, seed
        self._epoch, self._order = -1, np.empty(0, np.uint32)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if index >= self._count:
            raise IndexError(index)
        epoch, place = divmod(index, len(self._rows))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.arange(len(self._rows), dtype=np.uint32)
            # NumPy promises that this generator's numbers never change, so old runs resume in order.
            np.random.RandomState([self._seed, epoch]).shuffle(self._order)
        return _example(self._rows[int(self._order[place])]["input_ids"])


class Streamed(IterableDataset[dict[str, Tensor]]):
    """Tokenises as it goes. `documents(seed)` is one shuffled pass over the text."""

    def __init__(
        self,
        documents: Callable[[int], Iterable[str]],
        packing: Callable[[Iterable[str]], Iterator[Tokens]],
        count: int,
        seed: int,
    ) -> None:
        self._documents, self._packing = documents, packing
        self._count, self._seed = count, seed

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        endless = (text for epoch in itertools.count() for text in self._documents((self._seed << 32) + epoch))
        return map(_example, itertools.islice(self._packing(endless), self._count))


def unigram_loss(train: Iterable[Tokens], held_out: list[Tokens], vocab_size: int) -> float:
    """The held-out loss in nats of the training text's token frequencies, with add-one smoothing."""
    counts = np.ones(vocab_size)
    for tokens in train:
        np.add.at(counts, tokens, 1)
    predicted = np.stack(held_out)[:, 1:]  # Those that the model is scored on.
    return float(-np.log(counts / counts.sum())[predicted].mean())
