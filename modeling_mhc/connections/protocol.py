"""The seam between a layer and its connections. The layer calls the branch:

    x, carry = connection.read(state)
    output = sublayer(norm(x))
    state = connection.write(carry, output)

A write has no parameters, so it can be deferred, even into the next layer, and be fused with the read that follows it.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_kernels.backends import check_backend
from mhc_kernels.connect import rms_norm
from mhc_kernels.recompute import RecomputationState
from mhc_kernels.reference import Norm

from ..precision import FullPrecisionModule, autocast_dtype

State = tuple[Tensor, ...]  # Each is `[batch, seq, ...]`.
Shown = Tensor | State  # A state as a layer's hooks see it. Streams `[batch, seq, n, C]` are a bare tensor.
Writing = Callable[[State, Tensor], State]
Reading = tuple[Tensor, State, Writing]  # The sublayer's input, the carry, and what takes that with the output.


class Pending(NamedTuple):
    """A write that has been deferred."""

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


def as_state(given: Shown) -> State:
    return (given,) if isinstance(given, Tensor) else given


def backend_or_default(backend: str | None) -> str:
    if backend is not None:
        return check_backend(backend)
    return check_backend(os.environ.get("MHC_BACKEND") or "auto", "MHC_BACKEND")


def _form_of(value: Any) -> str:
    """Returns a value's type for a message, with the types within a tuple or a list."""
    if isinstance(value, tuple | list):
        return f"{type(value).__name__}({', '.join(type(each).__name__ for each in value)})"
    return type(value).__name__


def _checked_reading(result: Any, kind: str) -> tuple[Tensor, State]:
    if type(result) is not tuple:
        mistake = "that is no plain tuple"
    elif len(result) != 2:
        mistake = f"its length is {len(result)}. All that `write` needs goes into the carry, as in `x, (a, b)`"
    elif not isinstance(result[0], Tensor):
        mistake = "its first item is no tensor"
    else:
        return result
    raise ValueError(
        f"{kind}.read must return a pair, the sublayer's input and a carry; got {_form_of(result)}, and {mistake}."
    )


def checked_state(state: Any, like: Tensor, source: str) -> State:
    if type(state) is not tuple or not state or not all(isinstance(each, Tensor) for each in state):
        raise ValueError(f"{source} must return a tuple of tensors; got {_form_of(state)}.")
    if odd := [list(each.shape) for each in state if each.shape[:2] != like.shape[:2]]:
        raise ValueError(f"{source} must return tensors [batch, seq, ...], here {list(like.shape[:2])}; got {odd[0]}.")
    return state


@dataclass(frozen=True)
class _CheckedWrite:
    write: Writing
    kind: str
    dtype: torch.dtype
    products_in: Callable[[torch.dtype, Tensor], AbstractContextManager[object]]

    def __call__(self, carry: State, output: Tensor) -> State:
        with self.products_in(self.dtype, output):
            state = checked_state(self.write(carry, output), output, f"{self.kind}.write")
        return tuple(each.to(self.dtype) if each.is_floating_point() else each for each in state)


def _products_in(dtype: torch.dtype, like: Tensor) -> AbstractContextManager[object]:
    """The parameters are float32, and only autocast lets a product take a 16-bit state with them."""
    is_needed = dtype.itemsize == 2 and not like.is_meta and not autocast_dtype(like)
    return torch.autocast(like.device.type, dtype) if is_needed else nullcontext()


class BackendModule(FullPrecisionModule):
    """A connection or a head, whose `backend` is set by the model's `set_hc_backend`."""

    def __init__(self) -> None:
        super().__init__()
        self.backend = backend_or_default(None)


class Connection(BackendModule):
    """What lies around one sublayer. A kind defines `read` and `write`. `index` counts the sublayers from 0.

    Its parameters stay in float32, and keep the initialisation that its constructor gives them. With
    `has_own_norm = True`, the sublayer has no pre-norm. `head` may be a module's class, which is built from the config
    and turns the last state into the final norm's input. By default `hidden` does that.

    `lr_scales` multiplies the learning rate of the parameters that it names, as in `{"gate": 10.0}`. Those named in
    `no_weight_decay` get none, and nor does any vector. A head may have both attributes too. They take effect in
    `mhc train`, `mhc compare` and `parameter_groups`.
    """

    has_own_norm = False
    has_maps = False  # Whether `maps` gives the paper's three.
    head: Any = None
    lr_scales: Mapping[str, float] = {}
    no_weight_decay: Collection[str] = ()
    products_in = staticmethod(_products_in)  # An engine whose compiler takes no autocast sets another.

    def __init__(self, config: Any = None, index: int = 0) -> None:
        super().__init__()
        self.hidden_size = getattr(config, "hidden_size", None)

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
        """`[batch, seq, C]`, for `hidden_states` and the final norm."""
        return state[0]

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        """For `output_hc_maps`, and the gains."""
        raise ValueError("This kind of connection has no maps to output.")

    def weights_of(self, state: State) -> dict[str, Tensor]:
        """For `mhc inspect` to draw, if it has no maps: by title, any weights `[batch, seq, k]` that it makes."""
        return {}

    def forward(
        self, state: State | Pending, norm: Norm | None = None, recomputation: RecomputationState | None = None
    ) -> Reading:
        """All between two branches. A layer calls this, and not `read`, so that FSDP2's and PEFT's wrappers run."""
        self.check_precision()
        state, kind = settled(state), type(self).__name__
        dtype = state[0].dtype
        with self.products_in(dtype, state[0]):
            result = self.read(state)
        x, carry = _checked_reading(result, kind)
        if x.shape != (shape := (*state[0].shape[:2], self.hidden_size or x.shape[-1])):
            raise ValueError(f"{kind}.read must return an input [batch, seq, C], here {[*shape]}; got {[*x.shape]}.")
        x = x.to(dtype) if norm is None else rms_norm(x.to(dtype), norm, self.backend)
        return x, carry, _CheckedWrite(self.write, kind, dtype, self.products_in)


class KernelConnection(Connection):
    """A kind that runs on kernels of its own, and not on mHC's."""

    def backend_for(self, device: torch.device, dtype: torch.dtype) -> str:
        """Gives the backend that can run on such a state. Each launch is still checked before its first use."""
        raise NotImplementedError

    def prepare_inference(self, dtype: torch.dtype, norm: Norm | None) -> set[str]:
        """Checks all that a model of this kind launches with no gradients, and gives the backends that it will use."""
        raise NotImplementedError
