"""Measures a design that lacks the paper's three maps: the size of its hidden state, and any weights that it shows."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from modeling_mhc.connections.protocol import State

from .findings import describe_likeness, describe_size
from .streams import StreamSums
from .views import view_of


class DepthRecorder:
    def __init__(self) -> None:
        self._sums: dict[str, dict[int, Tensor]] = {}  # By title and sublayer.
        self._streams = StreamSums()

    def see_state(self, connection: Any, state: State) -> None:
        view, place = view_of(connection, state), self._streams.sublayer
        self._streams.add(view.hidden, view.streams)
        for title, weights in view.weights.items():
            sums = self._sums.setdefault(title, {})
            sums[place] = sums.get(place, 0) + weights[0].cpu().double().sum(0)

    def end_sequence(self) -> None:
        self._streams.end_sequence()

    def report(self) -> dict[str, Any]:
        tokens = self._streams.tokens
        weights = {title: [(total / tokens).tolist() for total in sums.values()] for title, sums in self._sums.items()}
        return self._streams.report() | {"weights": weights}


def describe(report: dict[str, Any]) -> Iterator[str]:
    yield "This design has no H_res, so it has no gains to measure."
    yield describe_size(report)
    if "stream_cosine" in report:
        yield describe_likeness(report)
    for title, rows in report["weights"].items():
        yield f"{title}: at the last sublayer, from {min(rows[-1]):.2f} to {max(rows[-1]):.2f} on average."
