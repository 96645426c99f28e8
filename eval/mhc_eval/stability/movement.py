"""Measures how far a model's three maps have moved from their initialisation, and how much they vary by token."""

import torch
from torch import Tensor, nn

from mhc_kernels.connect import read
from modeling_mhc.connections.base import StreamConnection
from modeling_mhc.connections.protocol import StreamMaps
from modeling_mhc.connections.residual import ResidualConnection

MAPS = StreamMaps._fields


def initial_maps(connection: nn.Module) -> StreamMaps | None:
    """Returns the maps at initialisation, which are the same for every token. Transformers' own are not known."""
    if isinstance(connection, ResidualConnection):
        return StreamMaps(torch.ones(1), torch.ones(1), torch.ones(1, 1))
    if not isinstance(connection, StreamConnection):
        return None
    streams = connection.scale.new_ones(1, connection.num_streams, connection.hidden_size)
    _, carry, _ = read(streams, connection.source(**connection.initial_values()), "reference")
    return StreamMaps(*(each[0].cpu() for each in connection.maps(carry)))


def _entries(maps: list[StreamMaps]) -> dict[str, Tensor]:
    """Returns the maps as `[..., sublayer, entry]`. H_pre is normalised, since the sublayer's norm undoes its size."""
    pre, post, res = ([each.double() for each in by_sublayer] for by_sublayer in zip(*maps, strict=True))
    shares = nn.functional.normalize(torch.stack(pre, -2), p=1, dim=-1)
    return dict(zip(MAPS, (shares, torch.stack(post, -2), torch.stack(res, -3).flatten(-2)), strict=True))


class Movement:
    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}  # The sums of each entry and of its square.
        self._tokens = 0

    def add_sequence(self, maps: list[StreamMaps]) -> None:
        for name, entries in _entries(maps).items():
            self._sums[name] = self._sums.get(name, 0) + torch.stack([entries, entries.square()]).sum(1)
        self._tokens += len(maps[0].pre)

    def report(self, starts: list[StreamMaps | None]) -> dict[str, list[float] | None]:
        """Returns each measure by sublayer, for the entry in which it is largest."""
        known = [each for each in starts if each is not None]
        start = _entries(known) if len(known) == len(starts) else None
        report = {}
        for name, sums in self._sums.items():
            mean, mean_square = sums / self._tokens
            report[f"{name}_moved"] = None if start is None else (mean - start[name]).abs().amax(-1).tolist()
            report[f"{name}_variation"] = (mean_square - mean.square()).clamp(min=0).sqrt().amax(-1).tolist()
        return report
