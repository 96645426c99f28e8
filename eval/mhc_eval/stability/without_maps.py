"""Measures a kind that lacks the paper's three maps: the size of its hidden state, and any weights that it shows."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from modeling_mhc.connections.protocol import settled

from .findings import readable


class DepthRecorder:
    def __init__(self) -> None:
        self._sums: dict[str, dict[int, Tensor]] = {}  # By title and sublayer.
        self._sizes: dict[int, float] = {}
        self._sublayer = self._tokens = self._length = 0

    def see_state(self, connection: Any, args: tuple[Any, ...]) -> None:
        state, place = settled(args[0]), self._sublayer
        hidden = connection.hidden(state)[0].cpu().double()
        if not hidden.isfinite().all():
            raise FloatingPointError(f"The state is not finite at sublayer {place}: the signal overflowed.")
        self._sizes[place] = self._sizes.get(place, 0) + float(hidden.square().mean(-1).sqrt().sum())
        with torch.autocast(state[0].device.type, state[0].dtype, enabled=state[0].itemsize == 2):
            shown = connection.weights_of(state)
        for title, weights in shown.items():
            sums = self._sums.setdefault(title, {})
            sums[place] = sums.get(place, 0) + weights[0].cpu().double().sum(0)
        self._sublayer, self._length = place + 1, len(hidden)

    def end_sequence(self) -> None:
        self._sublayer, self._tokens = 0, self._tokens + self._length

    def report(self) -> dict[str, Any]:
        weights = {
            title: [(total / self._tokens).tolist() for total in sums.values()] for title, sums in self._sums.items()
        }
        sizes = [total / self._tokens for total in self._sizes.values()]
        return {"tokens": self._tokens, "hidden_rms": sizes, "weights": weights}


def describe(report: dict[str, Any]) -> Iterator[str]:
    first, *_, last = map(readable, report["hidden_rms"])
    yield "This kind has no H_res, so it has no gains to measure."
    yield f"Its hidden state has an rms of {first} at the first sublayer, and {last} at the last."
    for title, rows in report["weights"].items():
        yield f"{title}: at the last sublayer, from {min(rows[-1]):.2f} to {max(rows[-1]):.2f} on average."
