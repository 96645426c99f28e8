"""Recognises a user's class by what it computes: the probe runs it on fixed states with fixed weights.

Each sublayer gets a fresh state, so rounding errors do not grow with depth. The outputs of each method are summed with
fixed random signs and sizes, so a change anywhere moves the sum. Stored models hold these sums. Any change to the
numbers in this file is therefore a change of format.
"""

import copy
import hashlib
import math
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from mhc_configuration.kinds import kind_of

from .. import build_connection, build_head
from ..constraints import plain_tensors
from ..protocol import BackendModule, Connection, State, checked_state, shown

Sums = dict[str, list[float]]  # For each method, one number for each pass.

_METHODS = ("start", "read", "write", "hidden", "head")
_SIZE_FIELDS = ("hidden_size", "num_hidden_layers", "rms_norm_eps")
# The scale of each sequence's state. The smallest reveals a changed epsilon, and the largest a changed clamp.
_MAGNITUDES = (0.02, 1.0, 10.0)
_TOKENS = 4
_NARROW = 128
_TABLE_SIZE = 65_521  # A prime, so that no two rows of a matrix are alike.
_TOLERANCE = 1e-4
_JITTER = 4e-6  # About 30 times float32's rounding.


class _Pass(NamedTuple):
    width: int
    is_whole: bool = True  # If False, the pass ends after the first sublayer.
    weight_scale: float = 1.0
    is_positive: bool = False  # For a class that takes a logarithm or a root of a weight or a state.


def run_probe(config: Any) -> dict[str, Any]:
    """Returns what is stored: the config's fields that it used, the width, and the sums."""
    fields = {name: value for name, value in vars(config).items() if name.startswith("hc_") or name in _SIZE_FIELDS}
    # A narrow model is quick to build. A class that cannot be narrowed is run at its own width.
    if (width := math.lcm(_NARROW, config.num_attention_heads)) < config.hidden_size:
        with suppress(Exception):
            return {"fields": fields, "width": width, "sums": _sums(config, width)}
    return {"fields": fields, "width": config.hidden_size, "sums": _sums(config, config.hidden_size)}


def find_difference(config: Any, probe: dict[str, Any]) -> str | None:
    """Says how the config's class differs from the one that gave `probe`, if it does by more than rounding."""
    try:
        saved = copy.copy(config)
        vars(saved).update(probe["fields"])  # The caller may have overridden these fields.
        # The class may have gained options since the probe was stored.
        saved.hc_options = kind_of(config).options | probe["fields"].get("hc_options", {})
        stored, now = _table_of(probe["sums"]), _table_of(_sums(saved, probe["width"]))
        differs = (now - stored).abs() > _TOLERANCE
        # A class that rounds, sorts or computes in 16 bits amplifies noise, so measure that and widen the tolerance.
        if differs.any():
            jitters = (sign * size * _JITTER for sign in (1, -1) for size in (1, 2))
            moved = torch.stack([_table_of(_sums(saved, probe["width"], each)) - now for each in jitters])
            differs = (now - stored).abs() > _TOLERANCE + 3 * moved.abs().amax(0)
    except Exception as error:
        return f"on a fixed input, it fails with {type(error).__name__}: {str(error).rstrip('.')}"
    methods = [method for method, row in zip(_METHODS, differs, strict=True) if row.any()]
    return f"on a fixed input, it gives other results in {' and '.join(methods)}" if methods else None


def _table_of(sums: Sums) -> Tensor:
    return torch.tensor([sums[method] for method in _METHODS], dtype=torch.float64, device="cpu")


def _sums(config: Any, width: int, jitter: float = 0.0) -> Sums:
    passes = [_Pass(width), _Pass(width, weight_scale=8.0), _Pass(width, is_positive=True)]
    if width < config.hidden_size:
        passes.append(_Pass(config.hidden_size, is_whole=False))
    sums = {method: [0.0] * len(passes) for method in _METHODS}
    with _reproducible_environment():
        for number, each in enumerate(passes):
            for method, index, tensors in _outputs(config, each, _Inputs(each, jitter)):
                sums[method][number] += _weighted_sum(tensors, f"{method} {index} {number}")
    return {method: [round(value, 6) for value in values] for method, values in sums.items()}


@contextmanager
def _reproducible_environment() -> Iterator[None]:
    """Sets aside the caller's dtype, device, autocast, precision of products and random numbers."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            plain_tensors(),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            # oneDNN would multiply in bfloat16 after `set_float32_matmul_precision("medium")`.
            torch.backends.mkldnn.flags(enabled=False, deterministic=None, allow_tf32=None, fp32_precision=None),
        ):
            for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Sublayer(nn.Module):
    """Makes every call of a connection within one `forward`, for which `functional_call` replaces the weights."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.connection = connection

    def forward(self, state: State, output: Tensor) -> tuple[Tensor, State, Tensor]:
        x, carry, write = self.connection(state)
        # A stand-in for the sublayer's pre-norm, whose large epsilon keeps the scale of `x` in the result.
        x = x.clone() if self.connection.has_own_norm else nn.functional.rms_norm(x, x.shape[-1:], eps=1.0)
        state = write(carry, output)
        return x, state, self.connection.hidden(state)


class _Inputs(NamedTuple):
    """The fixed states and weights of one pass. With `jitter`, each number is off by up to that fraction."""

    spec: _Pass
    jitter: float

    def numbers(self, label: str, shape: tuple[int, ...]) -> Tensor:
        values = _fixed_numbers(label, shape)
        if self.jitter:
            values *= 1 + self.jitter * _fixed_numbers(f"jitter of {label}", shape)
        return values.abs_() if self.spec.is_positive else values

    def activations(self, label: str, shape: tuple[int, ...]) -> Tensor:
        """Returns `[batch, seq, ...]`, in which each sequence has its own magnitude."""
        return self.numbers(label, shape) * torch.tensor(_MAGNITUDES).view(-1, *[1] * (len(shape) - 1))

    def state_like(self, label: str, state: State) -> State:
        return tuple(
            self.activations(f"{label} {place}", each.shape).to(each.dtype) if each.is_floating_point() else each
            for place, each in enumerate(state)
        )

    def call(self, label: str, module: nn.Module, *args: Any) -> Any:
        """Calls the module with fixed values in place of all that a checkpoint would fill."""
        for part in module.eval().modules():
            if isinstance(part, BackendModule):
                part.backend = "reference"
        saved, tensors = module.state_dict().keys(), dict(module.named_parameters()) | dict(module.named_buffers())
        weights = {name: self._weight_like(f"{label} {name}", each) for name, each in tensors.items() if name in saved}
        if self.spec.is_whole and (empty := [name for name, each in weights.items() if not each.numel()]):
            raise ValueError(f"{empty[0]} is empty at a width of {self.spec.width}.")
        return functional_call(module, weights, args)

    def _weight_like(self, label: str, like: Tensor) -> Tensor:
        values = self.numbers(label, like.shape)
        if like.dtype == torch.bool:
            return values > 0
        if not (like.is_floating_point() or like.is_complex()):  # Zero is a valid index into anything.
            return torch.zeros(like.shape, dtype=like.dtype)
        scale = max(like.shape) ** -0.5 if like.ndim > 1 and like.numel() else self.spec.weight_scale
        return values.mul_(scale).to(like.dtype)


def _outputs(config: Any, spec: _Pass, inputs: _Inputs) -> Iterator[tuple[str, int, State]]:
    """Yields a method's name, the sublayer's index, and what the method returned."""
    config = copy.copy(config)
    vars(config)["hidden_size"] = spec.width
    shape = len(_MAGNITUDES), _TOKENS, spec.width
    for index in range(2 * config.num_hidden_layers if spec.is_whole else 1):
        connection = build_connection(config, index)
        if index == 0:
            embeddings, source = inputs.activations("embeddings", shape), f"{type(connection).__name__}.start"
            state = checked_state(type(connection).start(embeddings, config), embeddings, source)
            yield "start", index, state
        state, output = inputs.state_like(f"state {index}", state), inputs.activations(f"output {index}", shape)
        x, state, hidden = inputs.call(f"sublayer {index}", _Sublayer(connection), state, output)
        yield "read", index, (x,)
        yield "write", index, state
        yield "hidden", index, (hidden,)
    if spec.is_whole:
        last_state = shown(inputs.state_like("last state", state))
        yield "head", 0, (inputs.call("head", build_head(config, connection), last_state),)


def _weighted_sum(tensors: State, label: str) -> float:
    """Returns a number that is of the order of 1. A value that is not finite counts as 0."""
    values = torch.cat([each.flatten(1).float() for each in tensors], dim=1) / torch.tensor(_MAGNITUDES)[:, None]
    values = values.nan_to_num(0.0, 0.0, 0.0).asinh()  # asinh keeps a few large values from hiding the rest.
    return float((values * _fixed_numbers(label, values.shape)).sum(dtype=torch.float64)) / math.sqrt(values.numel())


def _fixed_numbers(label: str, shape: tuple[int, ...]) -> Tensor:
    """Returns float32 numbers from -1 to 1, which depend only on the label and the shape."""
    start, count = zlib.crc32(label.encode()) % _TABLE_SIZE, math.prod(shape)
    table = _table()[start : start + min(count, _TABLE_SIZE)]
    return torch.from_numpy(np.resize(table, count)).view(shape)


@cache
def _table() -> np.ndarray:
    """Returns the table of numbers, twice over. They come from a hash, since torch's may change with its version."""
    words = np.frombuffer(hashlib.shake_128(b"mhc probe").digest(4 * _TABLE_SIZE), dtype="<i4")
    return np.tile((words / 2**31).astype(np.float32), 2)
