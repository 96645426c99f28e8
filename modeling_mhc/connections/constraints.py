"""Connections with mHC's pre and post, and another constraint on H_res in place of Sinkhorn."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.hc_options import Option
from mhc_configuration.kinds import builds
from mhc_kernels.reference import (
    IDENTITY,
    PERMUTATIONS,
    MapSource,
    Projector,
    Settings,
    gate_logits,
    sigmoid,
)

from .base import StreamConnection, exact_gate_biases, gate_biases


class Constraint:
    """The base class of a constraint on mHC's mixing matrix. Subclass it, and name it with `register_constraint`.

    It has no weights of its own: the connection learns the logits. Calling it must turn logits `[..., *shape]`, where
    `shape` is that of `initial_logits()`, into H_res `[..., n, n]`.

    Args:
        n: The number of streams. It is kept as `self.n`.
        options: The config's `hc_options`. They are kept as `self.options`.
    """

    def __init__(self, n: int, **options: Option) -> None:
        self.n, self.options = n, options

    def initial_logits(self) -> Tensor:
        """Returns one token's logits at initialisation, in any shape. They should give H_res = I, or nearly."""
        raise NotImplementedError

    def __call__(self, logits: Tensor) -> Tensor:
        """Returns H_res `[..., n, n]`, whose entry [j, i] is the weight of old stream i in new stream j."""
        raise NotImplementedError


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Makes new tensors in float32 on the CPU, and leaves torch's random numbers as they were.

    A model may be built on the meta device or in bf16, and its other weights must not depend on its kind.
    """
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_default_dtype(dtype)


class ConstrainedConnection(StreamConnection):
    """`fn` and `base` have n rows for pre, n for post, and one for each of the constraint's logits."""

    def __init__(self, config: ModelConfig, sublayer_index: int, constraint: type[Constraint]) -> None:
        n, width = config.hc_mult, config.hidden_size
        with plain_tensors():
            instance = constraint(n, **config.hc_options)
            initial_logits = instance.initial_logits()
        rows = 2 * n + initial_logits.numel()
        super().__init__(width, sublayer_index, n, config.hc_scale_init, None, (rows, n * width), rows)
        self.constraint, self.initial_logits = instance, initial_logits
        self.eps, self.norm_eps = config.hc_eps, config.rms_norm_eps
        self.reset_parameters()

    def _initial_base(self, exact: bool) -> Tensor:
        gates, logits = gate_biases(self.num_streams, self.sublayer_index), self.initial_logits
        if exact:
            with plain_tensors():
                gates = exact_gate_biases(self.sublayer_index, self.constraint(logits[None])[0].double(), self.eps)
        return torch.cat([gates, logits.flatten()])

    def _never_mix(self) -> None:
        raise ValueError("hc_res cannot be fixed for a constraint, which would then do nothing. Use hc_kind identity.")

    def _source(self, fn: Tensor, base: Tensor, scale: Tensor) -> MapSource:
        return partial(self._make_maps, fn, base, scale)

    def _make_maps(self, fn: Tensor, base: Tensor, scale: Tensor, streams: Tensor, project: Projector) -> Tensor:
        n, tokens = self.num_streams, streams.shape[:-2]
        pre, post, logits = gate_logits(project(streams, fn, self.norm_eps), base, scale, n)
        res = self.constraint(logits.reshape(tokens + self.initial_logits.shape))
        if res.shape != (*tokens, n, n):
            name = type(self.constraint).__name__
            raise ValueError(f"The constraint {name} must return shape {[*tokens, n, n]}; got {list(res.shape)}.")
        return torch.cat([sigmoid(pre) + self.eps, 2 * sigmoid(post), res.mT.flatten(-2)], dim=-1)

    def extra_repr(self) -> str:
        return f"{type(self.constraint).__name__}, {super().extra_repr()}"


class BuiltInConstraint(StreamConnection):
    """Its gate is in the kernels. Its H_res is doubly stochastic whatever the logits."""

    gate: int

    def __init__(self, config: ModelConfig, sublayer_index: int) -> None:
        n, width = config.hc_mult, config.hidden_size
        rows = 2 * n + len(self.initial_logits(n))
        super().__init__(width, sublayer_index, n, config.hc_scale_init, None, (rows, n * width), rows)
        self.settings = Settings(1, float(config.hc_eps), float(config.rms_norm_eps), gate=self.gate)
        self.reset_parameters()

    @staticmethod
    def initial_logits(n: int) -> Tensor:
        return torch.zeros(0, device="cpu")

    def _initial_base(self, exact: bool) -> Tensor:
        n, index = self.num_streams, self.sublayer_index
        identity = torch.eye(n, device="cpu", dtype=torch.float64)
        gates = exact_gate_biases(index, identity, self.settings.eps) if exact else gate_biases(n, index)
        return torch.cat([gates, self.initial_logits(n)])


@builds("lite")
class LiteConnection(BuiltInConstraint):
    """H_res is a mixture of the n! permutations (mHC-lite, arXiv 2601.05732)."""

    gate = PERMUTATIONS

    @staticmethod
    def initial_logits(n: int) -> Tensor:
        return -8 * torch.arange(math.factorial(n), device="cpu").sign()  # The first permutation is the identity.


@builds("identity")
class IdentityConnection(BuiltInConstraint):
    """The streams never mix."""

    gate = IDENTITY
