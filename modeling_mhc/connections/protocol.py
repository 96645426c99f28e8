"""Defines the interface between a layer and its connections. The layer calls the sublayer itself:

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
Reading = tuple[Tensor, State, Writing]  # (sublayer input, carry, write function)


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
        mistake = "that is not a plain tuple"
    elif len(result) != 2:
        mistake = f"its length is {len(result)}. All that `write` needs goes into the carry, as in `x, (a, b)`"
    elif not isinstance(result[0], Tensor):
        mistake = "its first item is not a tensor"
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
    """The model runs `read` and `write` in this autocast context, so they can mix 16-bit and float32 tensors.

    Args:
        dtype: The dtype of the state.
        like: A tensor on the state's device.

    Returns:
        A context manager. It does nothing for a float32 state, or if autocast is already on.
    """
    is_needed = dtype.itemsize == 2 and not like.is_meta and not autocast_dtype(like)
    return torch.autocast(like.device.type, dtype) if is_needed else nullcontext()


class BackendModule(FullPrecisionModule):
    """A connection or a head, whose `backend` is set by the model's `set_hc_backend`."""

    def __init__(self) -> None:
        super().__init__()
        self.backend = backend_or_default(None)


class Connection(BackendModule):
    """The base class of a residual design. One instance wraps one sublayer, and a subclass defines `read` and `write`.

    A *state* is what passes from one sublayer to the next: a tuple of tensors, each `[batch, seq, ...]`. The parameters
    stay in float32, and keep the initialisation that your constructor gives them.

    Args:
        config: The model's config.
        index: The sublayer's number, from 0. Layer l's attention is 2l, and its MLP is 2l + 1.

    Attributes:
        has_own_norm: Set it to True if `read` normalises its result. The sublayer then has no pre-norm.
        has_maps: Set it to True if you define `maps`.
        head: A module class that turns the last state into `[batch, seq, C]`, for the final norm. The model builds one
            instance, as `head(config)`. By default there is none, and `hidden` is used.
        lr_scales: A dict from parameter names to factors on the learning rate, as in `{"gate": 10.0}`.
        no_weight_decay: The names of the parameters that get no weight decay. Vectors never get any.
    """

    has_own_norm = False
    has_maps = False  # Whether `maps` returns H_pre, H_post and H_res.
    head: Any = None
    lr_scales: Mapping[str, float] = {}
    no_weight_decay: Collection[str] = ()
    # The vLLM plugin replaces this, since autocast can break its graph splitting.
    products_in = staticmethod(_products_in)

    def __init__(self, config: Any = None, index: int = 0) -> None:
        super().__init__()
        self.hidden_size = getattr(config, "hidden_size", None)

    @staticmethod
    def start(embeddings: Tensor, config: Any) -> State:
        """Builds the state that enters the first sublayer.

        Args:
            embeddings: The token embeddings, `[batch, seq, C]`.
            config: The model's config.

        Returns:
            The state. By default it is `(embeddings,)`.
        """
        return (embeddings,)

    def read(self, state: State) -> tuple[Tensor, State]:
        """Computes the sublayer's input from the state.

        Args:
            state: The result of the previous `write`, or of `start`.

        Returns:
            The input `[batch, seq, C]`, and the *carry*: a tuple of the tensors that `write` will need.
        """
        raise NotImplementedError

    def write(self, carry: State, output: Tensor) -> State:
        """Combines the sublayer's output with the carry. It must use no parameters, as FSDP2 may have freed them.

        Args:
            carry: The second result of `read`.
            output: The sublayer's output, `[batch, seq, C]`.

        Returns:
            The next state.
        """
        raise NotImplementedError

    @staticmethod
    def hidden(state: State) -> Tensor:
        """Reduces a state to one hidden state, for `hidden_states` and, if there is no `head`, for the final norm.

        Args:
            state: Any state.

        Returns:
            A tensor `[batch, seq, C]`. By default it is `state[0]`.
        """
        return state[0]

    @staticmethod
    def maps(carry: State) -> StreamMaps:
        """Reports the paper's three maps, for `output_hc_maps` and for the gains. Set `has_maps` if you define it.

        Args:
            carry: The second result of `read`.

        Returns:
            A named tuple of `pre` and `post`, each `[batch, seq, n]`, and `res`, `[batch, seq, n, n]`.
        """
        raise ValueError("This kind of connection has no maps to output.")

    def weights_of(self, state: State) -> dict[str, Tensor]:
        """Reports any weights that `mhc inspect` should draw, for a connection that has no maps.

        Args:
            state: The state that enters this sublayer.

        Returns:
            A dict from a figure's title to a tensor `[batch, seq, k]`.
        """
        return {}

    def forward(
        self, state: State | Pending, norm: Norm | None = None, recomputation: RecomputationState | None = None
    ) -> Reading:
        """Runs all that lies between two sublayers.

        A layer calls this, not `read`, so that FSDP2's and PEFT's wrappers run.
        """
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
        """Returns the backend that can run on such a state. Each launch is still checked before its first use."""
        raise NotImplementedError

    def prepare_inference(self, dtype: torch.dtype, norm: Norm | None) -> set[str]:
        """Checks all that a model of this kind launches with no gradients, and gives the backends that it will use."""
        raise NotImplementedError
