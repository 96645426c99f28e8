"""Running sums, by sublayer, of the hidden state's size and of how alike the streams are."""

from typing import Any

import torch
from torch import Tensor, nn

_TOKENS_AT_ONCE = 32  # Larger float64 copies fragment the heap, which wasted a third of a 2 GB model's size.


class StreamSums:
    """Accumulates one sequence at a time. Only three numbers for each sublayer leave the model's device."""

    def __init__(self) -> None:
        self._sums: dict[str, dict[int, float]] = {}  # By key and sublayer.
        self.sublayer = self.tokens = self._length = 0

    def add(self, hidden: Tensor, streams: Tensor | None) -> None:
        """Takes the next sublayer's hidden state `[1, seq, C]`, and its streams `[1, seq, n, C]` if it has any."""
        if not (hidden if streams is None else streams).isfinite().all():
            raise FloatingPointError(f"The state is not finite at sublayer {self.sublayer}: the signal overflowed.")
        sizes = (_in_float64(part).square().mean(-1).sqrt().sum() for part in hidden.split(_TOKENS_AT_ONCE, 1))
        totals = {"hidden_rms": sum(sizes)}
        if streams is not None:
            parts = (_likeness(_in_float64(part)).sum((1, 2)) for part in streams.split(_TOKENS_AT_ONCE, 1))
            totals["stream_spread"], totals["stream_cosine"] = torch.stack([*parts]).sum(0)
        for key, total in totals.items():
            sums = self._sums.setdefault(key, {})
            sums[self.sublayer] = sums.get(self.sublayer, 0) + float(total)
        self.sublayer, self._length = self.sublayer + 1, hidden.shape[1]

    def end_sequence(self) -> None:
        self.sublayer, self.tokens = 0, self.tokens + self._length

    def report(self) -> dict[str, Any]:
        means = {key: [total / self.tokens for total in sums.values()] for key, sums in self._sums.items()}
        return {"tokens": self.tokens} | means


def _in_float64(x: Tensor) -> Tensor:
    """Converts to float64, since the square of a runaway signal would overflow float32.

    Apple's GPUs have no float64.
    """
    return (x.cpu() if x.is_mps else x).double()


def _likeness(x: Tensor) -> Tensor:
    """Returns, for each token, the streams' relative distance from their mean and the mean cosine of two streams."""
    n = x.shape[-2]
    spread = (x - x.mean(-2, keepdim=True)).norm(dim=(-2, -1)) / x.norm(dim=(-2, -1)).clamp(min=1e-300)
    directions = nn.functional.normalize(x, dim=-1)
    pairs = directions.sum(-2).square().sum(-1) - directions.square().sum((-2, -1))
    return torch.stack([spread, pairs / (n * (n - 1)) if n > 1 else torch.ones_like(spread)])
