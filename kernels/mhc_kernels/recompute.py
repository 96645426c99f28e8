"""The paper's block recomputation: keep the streams only at the start of each block, and rebuild the rest.

Autograd already keeps each branch's output and each token's maps. Replaying the write-backs on those gives the
streams back bit for bit, so no branch and no projection runs twice.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .autograd import Read, Write, prepare, step, write_back
from .derivatives import is_under_torch_func
from .reference import MapSource, Norm

_outside_compiled_graphs = torch.compiler.disable(reason="mHC stream recomputation uses saved-tensor hooks")


def best_block_size(sublayers: int, n: int) -> int:
    """Returns the size that minimises n L / size, for the streams kept, plus (n + 2) size, for the block rebuilt."""
    return max(1, round(math.sqrt(n * sublayers / (n + 2))))


def can_recompute() -> bool:
    """Returns whether autograd is saving tensors, and takes hooks for them. Under torch.func it takes none."""
    return torch.is_grad_enabled() and not is_under_torch_func()


def _place(tensor: Tensor) -> tuple[object, ...]:
    """Returns what `is_set_to` compares, in a way that also works for fake tensors."""
    return tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()


class _Streams:
    """One connection's input, made when first needed. It is freed with the last saved tensor that needs it."""

    def __init__(self, make: Callable[[], Tensor], source: "_Streams | None" = None) -> None:
        self._make, self._source = make, source  # `make` uses the value of `source`.
        self._value: Tensor | None = None
        self.place_in_block: int = 0 if source is None else source.place_in_block + 1

    @property
    def value(self) -> Tensor:
        """Rebuilds the streams.

        Earlier ones come first, in a loop, since a long block would pass the recursion limit.
        """
        missing: list[_Streams] = []
        streams: _Streams | None = self
        while streams is not None and streams._value is None:
            missing.append(streams)
            streams = streams._source
        for streams in reversed(missing):
            with torch.no_grad():
                streams._value = streams._make()
        assert self._value is not None
        return self._value


class _Saved:
    """The object that autograd keeps in place of one tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor: Tensor | None = tensor.detach()  # Otherwise an output would keep its own graph alive.
        self.get: Callable[[], Tensor] = self._tensor.detach

    def give_up(self, x: Tensor, stand_in: _Streams) -> None:
        """Drops the tensor in favour of `stand_in`, if it is `x` or a view of `x`."""
        if (own := self._tensor) is not None and own.untyped_storage() is x.untyped_storage():
            shape, strides, skip = own.shape, own.stride(), own.storage_offset() - x.storage_offset()
            self._tensor = None
            self.get = lambda: stand_in.value.as_strided(shape, strides, stand_in.value.storage_offset() + skip)


class _Replacement(NamedTuple):
    """Streams that autograd is not to keep, and what rebuilds them."""

    streams: Tensor
    stand_in: _Streams


class _Written(NamedTuple):
    """The streams that a write gave, their version counter at the time, and what rebuilds them."""

    streams: Tensor
    version: int
    stand_in: _Streams


@contextmanager
def _replacing_saved() -> Iterator[list[_Replacement]]:
    """Yields a list to add replacements to. They take effect at the end, as a step makes the streams that it saves."""
    saved: list[_Saved] = []
    replacements: list[_Replacement] = []

    def pack(tensor: Tensor) -> _Saved:
        saved.append(_Saved(tensor))
        return saved[-1]

    with saved_tensors_hooks(pack, lambda each: each.get()):
        yield replacements
    for each in saved:
        for replacement in replacements:
            each.give_up(replacement.streams, replacement.stand_in)
    saved.clear()  # Autograd holds on to `pack`.


class RecomputationState:
    """The recomputation state of one forward pass. Its `step` and `write_back` wrap those of `autograd.py`."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._last_written: _Written | None = None
        self._last_read: _Streams | None = None

    @_outside_compiled_graphs
    def step(
        self, backend: str, last: Tensor | Write, source: MapSource, norm: Norm | None, read_maps: Tensor | None
    ) -> Read:
        with _replacing_saved() as replacements:
            result = step(backend, last, source, norm, read_maps)
            if isinstance(last, Write):
                replay: _Streams | None = self._replay(backend, last, result.mixed.dtype, replacements)
            else:
                replay = self._replay_of(last)
            if replay is None or replay.place_in_block >= self._block_size:
                kept = (result.mixed if isinstance(last, Write) else last).detach()
                replay = _Streams(lambda: prepare(backend, kept))
            self._last_read = replay
            replacements.append(_Replacement(result.mixed, replay))
        return result

    @_outside_compiled_graphs
    def write_back(self, backend: str, write: Write, dtype: torch.dtype) -> Tensor:
        with _replacing_saved() as replacements:
            streams = write_back(backend, write, dtype)
            replay = self._replay(backend, write, dtype, replacements)
            self._last_written = _Written(streams.detach(), version=streams._version, stand_in=replay)
        return streams

    def _replay(self, backend: str, write: Write, dtype: torch.dtype, replacements: list[_Replacement]) -> _Streams:
        """Returns the stand-in for the result of `write`, which writes again on the streams that were read last."""
        source, self._last_read, self._last_written = self._last_read, None, None
        assert source is not None
        replacements.append(_Replacement(write.mixed, source))
        output, maps = write.output.detach(), write.maps.detach()

        def write_again() -> Tensor:
            return prepare(backend, write_back(backend, Write(source.value, output, maps), dtype))

        return _Streams(write_again, source)

    def _replay_of(self, streams: Tensor) -> _Streams | None:
        """Returns the last write's stand-in, or None if a hook, a checkpointed layer or a move has come in between."""
        if (written := self._last_written) is None:
            return None
        is_unchanged = _place(streams) == _place(written.streams) and written.streams._version == written.version
        return written.stand_in if is_unchanged else None
