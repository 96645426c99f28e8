"""The order in which a run reads its sequences.

Item i depends on the seed and i alone. So a step's batch is full and the same on any number of processes, and the step
is all there is to know of a run's place in its data.
"""

import hashlib
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ..sequences import Tokens, example

MAX_LISTED = 1 << 22  # Above this many rows, an explicit permutation would cost each process seconds and gigabytes.
_FEISTEL_ROUNDS = 6


class Passes:
    """One shuffled pass over a source's rows after another."""

    def __init__(self, rows: Any, seed: int, source: int = 0) -> None:
        self._rows, self._seed, self._source = rows, seed, source
        self._lists = len(rows) <= MAX_LISTED
        self._epoch, self._order = -1, np.empty(0, np.uint32)

    def __getitem__(self, index: int) -> Tokens:
        epoch, place = divmod(index, len(self._rows))
        key = [self._seed, epoch, *[self._source] * (self._source > 0)]
        if self._lists and epoch != self._epoch:
            self._epoch, self._order = epoch, np.arange(len(self._rows), dtype=np.uint32)
            # NumPy promises that this generator's numbers never change, so a run resumes in order.
            np.random.RandomState(key).shuffle(self._order)
        row = int(self._order[place]) if self._lists else permuted(place, len(self._rows), key)
        tokens: Tokens = self._rows[row]["input_ids"]
        return tokens


def permuted(place: int, count: int, key: list[int]) -> int:
    """Returns one entry of a random permutation of `range(count)`, by a Feistel network with cycle walking."""
    side = math.isqrt(count - 1) + 1
    while True:
        left, right = divmod(place, side)
        for turn in range(_FEISTEL_ROUNDS):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) % side
        if (place := left * side + right) < count:
            return place


def source_and_place(index: int, shares: Sequence[Fraction]) -> tuple[int, int]:
    """Maps an item to its source and its index there. Each source's share of the items is evenly spaced."""
    left = Fraction(1)
    for source, share in enumerate(shares[:-1]):
        taken = math.floor(index * share / left)
        if math.floor((index + 1) * share / left) > taken:
            return source, taken
        index, left = index - taken, left - share
    return len(shares) - 1, index


class Shuffled(Dataset[dict[str, Tensor]]):
    """All that a run reads, from item `first` on."""

    def __init__(self, sources: list[Passes], shares: Sequence[Fraction], count: int) -> None:
        self._sources, self._shares, self._count = sources, shares, count
        self.first = 0

    def __len__(self) -> int:
        return self._count - self.first

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        if index >= len(self):
            raise IndexError(index)
        source, place = source_and_place(self.first + index, self._shares)
        return example(self._sources[source][place])
