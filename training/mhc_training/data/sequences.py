"""Packs documents into sequences of one length, and turns sequences into batches.

In a conversation's sequence, a token that the loss leaves out is stored as `~id`, which is negative.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.data import Dataset, IterableDataset
from transformers import PreTrainedTokenizerBase, default_data_collator

from modeling_mhc.io.special_tokens import without_opening
from modeling_mhc.loss import IGNORED

from .boundaries import document_starts
from .readers.conversations import Document, text_of

Tokens = np.ndarray[Any, np.dtype[np.int32]]
_Batch = list[str]  # A batch holds whole documents, because cutting a text can change its token ids.
_Document = TypeVar("_Document", bound=Document)
_BATCH_CHARACTERS = 1 << 18  # About this much text is tokenised at once.


def pack(
    documents: Iterable[str],
    tokenizer: PreTrainedTokenizerBase,
    length: int,
    opening: Sequence[int] = (),
    workers: int = 1,
    parses_special_tokens: bool = False,
    repeats_special_tokens: bool = False,
) -> Iterator[Tokens]:
    """Packs the documents end to end, each between `opening` and the end-of-text token. The last row may be shorter.

    A document that spells out its opening or its end gets no second one, unless `repeats_special_tokens`.
    """
    end = tokenizer.eos_token_id

    def framed(ids: list[int]) -> list[int]:
        if parses_special_tokens and not repeats_special_tokens:
            ids = without_opening(ids, opening)
            ids = ids[:-1] if ids[-1:] == [end] else ids
        return [*opening, *ids, end]

    def encode(batch: _Batch) -> Tokens:
        encoded = tokenizer(
            batch,
            add_special_tokens=False,
            split_special_tokens=not parses_special_tokens,
            return_attention_mask=False,
            verbose=False,
        )
        return np.fromiter(itertools.chain.from_iterable(map(framed, encoded.input_ids)), np.int32)

    encode([""])  # The first call changes the tokenizer's settings, which two threads cannot do at once.
    rest, batches = np.empty(0, np.int32), batches_of(documents)
    for encoded in map(encode, batches) if workers == 1 else _map_in_threads(encode, batches, workers):
        tokens = np.concatenate([rest, encoded])
        whole = len(tokens) // length * length
        yield from tokens[:whole].reshape(-1, length)
        rest = tokens[whole:]
    if len(rest):
        yield rest


def _map_in_threads(encode: Callable[[_Batch], Tokens], batches: Iterable[_Batch], workers: int) -> Iterator[Tokens]:
    """Maps a function lazily and in order. `Executor.map` would read the whole corpus first."""
    with ThreadPoolExecutor(workers) as pool:
        waiting: deque[Future[Tokens]] = deque()
        for batch in batches:
            waiting.append(pool.submit(encode, batch))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)


def batches_of(documents: Iterable[_Document]) -> Iterator[list[_Document]]:
    batch: list[_Document] = []
    size = 0
    for document in documents:
        batch.append(document)
        if (size := size + len(text_of(document))) >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def token_ids(tokens: Tokens) -> Tokens:
    """Returns the ids of all tokens, scored or not."""
    return np.where(tokens < 0, ~tokens, tokens)


def example(tokens: Tokens) -> dict[str, Tensor]:
    ids = torch.tensor(token_ids(tokens), dtype=torch.long)
    return {"input_ids": ids, "labels": ids.masked_fill(torch.tensor(tokens < 0), IGNORED)}


def collate_padded(examples: list[dict[str, Tensor]], padding: int, multiple: int, limit: int) -> dict[str, Tensor]:
    """Puts each sequence in a row of its own, padded on the right to a `multiple` of tokens, or to the `limit`."""
    lengths = torch.tensor([len(each["input_ids"]) for each in examples])
    width = min(limit, -(-int(lengths.max()) // multiple) * multiple)

    def padded(key: str, value: int) -> Tensor:
        return torch.stack([pad(each[key], (0, width - len(each[key])), value=value) for each in examples])

    is_token = torch.arange(width) < lengths[:, None]
    return {
        "input_ids": padded("input_ids", padding),
        "labels": padded("labels", IGNORED),
        "attention_mask": is_token.long(),
    }


def collate_documents(
    examples: list[dict[str, Tensor]], end: int, opening: Sequence[int], next_turn: Sequence[int] = ()
) -> dict[str, Tensor]:
    """Makes a batch whose positions restart in each document. From those Transformers makes a block-diagonal mask."""
    batch: dict[str, Tensor] = default_data_collator(examples)
    ids = batch["input_ids"]
    starts, places = document_starts(ids, end, opening, next_turn), torch.arange(ids.shape[1])
    return batch | {"position_ids": places - (places * starts).cummax(1).values}


class InOrder(Dataset[dict[str, Tensor]]):
    def __init__(self, sequences: list[Tokens]) -> None:
        self.sequences = sequences

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return example(self.sequences[index])


class Streamed(IterableDataset[dict[str, Tensor]]):
    """Tokenises as it goes. `documents(seed)` is one shuffled pass over the text."""

    def __init__(
        self,
        documents: Callable[[int], Iterable[Any]],
        packing: Callable[[Iterable[Any]], Iterator[Tokens]],
        count: int,
        seed: int,
    ) -> None:
        self._documents, self._packing = documents, packing
        self._count, self._seed = count, seed

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        endless = (text for epoch in itertools.count() for text in self._documents((self._seed << 32) + epoch))
        return map(example, itertools.islice(self._packing(endless), self._count))


def unigram_loss(train: Iterable[Tokens], held_out: list[Tokens], vocab_size: int) -> float:
    """Returns the held-out loss in nats of the training text's token frequencies, with add-one smoothing."""
    counts = np.ones(vocab_size)
    for tokens in train:
        np.add.at(counts, tokens[tokens >= 0], 1)
    predicted = np.concatenate([tokens[1:] for tokens in held_out])
    return float(-np.log(counts / counts.sum())[predicted[predicted >= 0]].mean())
