"""The paper's block recomputation: keep the streams only at the start of each block, and rebuild the rest.

Autograd already keeps each branch's output and each token's maps. Replaying the write-backs on those gives the
streams back bit for bit, so no branch and no projection runs twice.
"""

import math
import weakref
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from .autograd import prepare, read_streams, write_back
from .reference import MapSource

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

    def in_place_of(self, x: Tensor) -> saved_tensors_hooks:
        """While active, autograd keeps this object wherever it would keep `x` or a view of it."""
        storage, offset = weakref.ref(x.untyped_storage()), x.storage_offset()

        def pack(tensor: Tensor) -> Callable[[], Tensor]:
            if tensor.untyped_storage() is not storage():
                return tensor.detach().detach  # Detached, or an output would keep its own graph alive.
            shape, strides, skip = tensor.shape, tensor.stride(), tensor.storage_offset() - offset
            return lambda: self.value.as_strided(shape, strides, self.value.storage_offset() + skip)

        return saved_tensors_hooks(pack, lambda unpack: unpack())


class StreamTrail:
    """Follows the streams through the connections of one forward pass. Its steps are those of `autograd.py`."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._last: tuple[Tensor, int, _Streams] | None = None  # The latest output, its version and its stand-in.
        self._input: _Streams | None = None  # The stand-in for what was read last.

    @_outside_compiled_graphs
    def read_streams(self, backend: str, streams: Tensor, maps: MapSource) -> tuple[Tensor, Tensor, Tensor]:
        kept = streams.detach()
        self._input = self._continue_block(streams) or _Streams(lambda: prepare(backend, kept), place_in_block=0)
        x = prepare(backend, streams)
        with self._input.in_place_of(x):
            return read_streams(backend, x, maps)

    @_outside_compiled_graphs
    def write_back(self, backend: str, x: Tensor, branch_output: Tensor, maps: Tensor, dtype: torch.dtype) -> Tensor:
        source, self._input = self._input, None
        assert source is not None
        with source.in_place_of(x):
            streams = write_back(backend, x, branch_output, maps, dtype)
        kept = branch_output.detach(), maps.detach()
        replay = _Streams(
            lambda: prepare(backend, write_back(backend, source.value, *kept, dtype)), source.place_in_block + 1
        )
        self._last = streams.detach(), streams._version, replay
        return streams

    def _continue_block(self, streams: Tensor) -> _Streams | None:
        """None if the block is full, or if a hook, a checkpointed layer or a move has come in between."""
        if self._last is None:
            return None
        output, version, replay = self._last
        unchanged = _place(streams) == _place(output) and output._version == version
        return replay if unchanged and replay.place_in_block < self._block_size else None
