"""The seam between a layer and its connections. The layer calls the branch:

    x, carry = connection.read(state)
    output = sublayer(norm(x))
    state = connection.write(carry, output)

A write has no parameters, so it can be put off, even into the next layer, and be fused with the read that follows it.
"""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from mhc_kernels.backends import check_backend
from mhc_kernels.connect import rms_norm
from mhc_kernels.recompute import StreamTrail
from mhc_kernels.reference import Norm

from ..precision import FullPrecisionModule

State = tuple[Tensor, ...]  # Each is `[batch, seq, ...]`.
Shown = Tensor | State  # A state as a layer's hooks see it. Streams `[batch, seq, n, C]` are a bare tensor.
Writing = Callable[[State, Tensor], State]
Reading = tuple[Tensor, State, Writing]  # The sublayer's input, the carry, and what takes that with the output.


class Pending(NamedTuple):
    """A write that has been put off."""

    write: Writing
    carry: State
    output: Tensor


class StreamMaps(NamedTuple):
    """Each token's maps, as in the paper: `new[j] = sum_i res[j, i] x[i] + post[j] F(sum_i pre[i] x[i])`."""

    pre: Tensor  # [..., n]
    post: Tensor  # [..., n]
    res: Tensor  # [..., n, n]


def settled(state: State | Pending) -> State:
    return state.write(state.carry, state.output) if isinstance(state, Pending) else state


def shown(state: State) -> Shown:
    return state[0] if len(state) == 1 and state[0].ndim == 4 else state


def backend_or_default(backend: str | None) -> str:
    if backend is not None:
        return check_backend(backend)
    return check_backend(os.environ.get("MHC_BACKEND") or "auto", "MHC_BACKEND")


class Connection(FullPrecisionModule):
    """What lies around one sublayer. A kind defines `read` and `write`. `index` counts the sublayers from 0."""

    def __init__(self, config: Any = None, index: int = 0) -> None:
        super().__init__()
        self.backend = backend_or_default(None)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        """The first state."""
        return (embeddings,)

    def read(self, state: State) -> tuple[Tensor, State]:
        """The sublayer's input `[batch, seq, C]`, and the carry, which is for `write` alone."""
        raise NotImplementedError

    def write(self, carry: State, output: Tensor) -> State:
        """The next state. It must use no parameter, since under FSDP2 they may be gone by then."""
        raise NotImplementedError

    @staticmethod
    def hidden(state: State) -> Tensor:
        """`[batch, seq, C]`, for the final norm."""
        return state[0]

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        raise ValueError("This kind of connection has no maps to output.")

    def forward(self, state: State | Pending, norm: Norm | None = None, trail: StreamTrail | None = None) -> Reading:
        """All between two branches. A layer calls this, and not `read`, so that FSDP2's and PEFT's wrappers run."""
        x, carry = self.read(settled(state))
        return x if norm is None else rms_norm(x, norm, self.backend), carry, self.write
