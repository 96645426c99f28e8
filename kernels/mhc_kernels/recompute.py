"""The paper's block recomputation: keep the streams only at the start of each block, and rebuild the rest.

Autograd already keeps each branch's output and each token's maps. Replaying the write-backs on those gives the
streams back bit for bit, so no branch and no projection runs twice.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .autograd import Write, prepare, step, write_back
from .reference import MapSource, Norm

_outside_compiled_graphs = torch.compiler.disable(reason="mHC stream recomputation uses saved-tensor hooks")


def best_block_size(sublayers: int, n: int) -> int:
    """Minimises n L / size, the block starts kept, plus (n + 2) size, the one block being rebuilt."""
    return max(1, round(math.sqrt(n * sublayers / (n + 2))))


def _place(tensor: Tensor) -> tuple[object, ...]:
    """What `is_set_to` compares, which tensors with no data lack."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


class _Streams:
    """One connection's input, made when first needed. It is freed with the last saved tensor that needs it."""

    def __init__(self, make: Callable[[], Tensor], place_in_block: int) -> None:
        self._make, self.place_in_block = make, place_in_block

    @cached_property
    def value(self) -> Tensor:
        with torch.no_grad():
            return self._make()


class _Saved:
    """What autograd keeps in place of one tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()  # Or an output would keep its own graph alive.
        self.get: Callable[[], Tensor] = self._tensor.detach

    def give_up(self, x: Tensor, stand_in: _Streams) -> None:
        """If it is `x`, or a view of it."""
        if (own := self._tensor) is not None and own.untyped_storage() is x.untyped_storage():
            shape, strides, skip = own.shape, own.stride(), own.storage_offset() - x.storage_offset()
            self._tensor = None
            self.get = lambda: stand_in.value.as_strided(shape, strides, stand_in.value.storage_offset() + skip)


@contextmanager
def _replacing_saved() -> Iterator[list[tuple[Tensor, _Streams]]]:
    """For streams and their stand-ins, which may be named afterwards: a step makes the streams that it saves."""
    saved: list[_Saved] = []
    pairs: list[tuple[Tensor, _Streams]] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor))
        return saved[-1]

    with saved_tensors_hooks(pack, lambda each: each.get()):
        yield pairs
    for each in saved:
        for x, stand_in in pairs:
            each.give_up(x, stand_in)
    saved.clear()  # Autograd holds on to `pack`.


class StreamTrail:
    """Follows the streams through the connections of one forward pass. Its steps are those of `autograd.py`."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._last: tuple[Tensor, int, _Streams] | None = None  # The latest write, its version and its stand-in.
        self._input: _Streams | None = None  # The stand-in for what was read last.

    @_outside_compiled_graphs
    def step(
        self, backend: str, last: Tensor | Write, source: MapSource, norm: Norm | None, read_maps: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        with _replacing_saved() as pairs:
            mixed, branch_input, maps = step(backend, last, source, norm, read_maps)
            if isinstance(last, Write):
                replay: _Streams | None = self._replay(backend, last, mixed.dtype, pairs)
            else:
                replay = self._replay_of(last)
            if replay is None or replay.place_in_block >= self._block_size:
                kept = (mixed if isinstance(last, Write) else last).detach()
                replay = _Streams(lambda: prepare(backend, kept), place_in_block=0)
            self._input = replay
            pairs.append((mixed, replay))
        return mixed, branch_input, maps

    @_outside_compiled_graphs
    def write_back(self, backend: str, write: Write, dtype: torch.dtype) -> Tensor:
        with _replacing_saved() as pairs:
            streams = write_back(backend, write, dtype)
            self._last = streams.detach(), streams._version, self._replay(backend, write, dtype, pairs)
        return streams

    def _replay(self, backend: str, write: Write, dtype: torch.dtype, pairs: list[tuple[Tensor, _Streams]]) -> _Streams:
        source, self._input, self._last = self._input, None, None
        assert source is not None
        pairs.append((write.mixed, source))
        kept = write.output.detach(), write.maps.detach()
        return _Streams(
            lambda: prepare(backend, write_back(backend, Write(source.value, *kept), dtype)), source.place_in_block + 1
        )

    def _replay_of(self, streams: Tensor) -> _Streams | None:
        """None if a hook, a checkpointed layer or a move has come in between."""
        if self._last is None:
            return None
        output, version, replay = self._last
        return replay if _place(streams) == _place(output) and output._version == version else None
