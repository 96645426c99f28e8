"""Defines the base of the adapters. One is mixed into a Transformers class, and gives it a fused forward pass."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar

import torch
from torch import nn

from mhc_kernels.backends import FUSED_DTYPES
from mhc_kernels.reference import Norm

from ...hf_compat import change_class, norm_eps, with_cache_argument
from .observing import OBSERVING_HOOKS
from .parts import SHARDING_HOOKS, active_part, is_hooked_or_patched, plain_weight

_logger: Any = logging.getLogger("modeling_mhc")
_FEW_TOKENS = 4
_HARMLESS_ON_A_CONNECTION = (*SHARDING_HOOKS, OBSERVING_HOOKS)


@dataclass(frozen=True)
class Family:
    """The classes of one model type that have adapters."""

    adapters: Mapping[type, type["Adapter"]] = field(compare=False)
    norm_class: type
    norm_keeps_dtype: bool  # Whether the norm returns its input's dtype even if its weight's dtype is wider.


class Adapter(nn.Module):
    """A mixin that comes before a stock class and adds no state, so switching a module only changes its class."""

    stock: ClassVar[Any]
    family: ClassVar[Family]
    backend: ClassVar[str]
    has_light_stock_code: ClassVar[bool] = False
    own_norm: ClassVar[str]  # The name of a connection's own norm, which the kernels compute themselves.

    # The probe builds a miniature of the stock module from this config.
    # Its constants are large, so that a misplaced one changes the result.
    small_config: ClassVar[Mapping[str, Any]] = {}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_quicker_as_stock(args):
            return self.stock.forward(self, *args, **kwargs)
        if self.can_fuse():
            return self.fused_forward(*args, **with_cache_argument(kwargs))
        if not torch.compiler.is_compiling():
            _logger.warning_once(
                f"A {self.stock.__name__} runs Transformers' own slower code, because a hook or wrapper is attached to "
                "a connection or to one of its parts."
            )
        return self.stock.forward(self, *args, **kwargs)

    def is_quicker_as_stock(self, args: tuple[Any, ...]) -> bool:
        """Returns whether a CPU would take longer to reach the kernels than to run a design's few stock operations."""
        if not self.has_light_stock_code or self.backend != "auto" or not args or torch.is_grad_enabled():
            return False
        return not torch.compiler.is_compiling() and args[0].is_cpu and args[0].shape[:2].numel() <= _FEW_TOKENS

    def can_fuse(self) -> bool:
        """Returns whether the modules that the kernels take the place of are free of hooks and wrappers."""
        norm = active_part(self, self.own_norm)
        harmless_hooks = () if norm._parameters else SHARDING_HOOKS
        return type(norm).__module__ == self.stock.__module__ and not is_hooked_or_patched(norm, harmless_hooks)

    def fused_forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the stock forward pass does. The cache comes as `cache` in every version."""
        raise NotImplementedError

    @staticmethod
    def small_arguments(module: Any) -> tuple[Any, ...]:
        """Returns what the constructor of a stock module like this one takes after the config."""
        return ()

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        """Returns the arguments that decide the result, for each call of the probe.

        A tuple is the shape of a tensor.
        """
        raise NotImplementedError

    def own_eps(self) -> float:
        return norm_eps(active_part(self, self.own_norm))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Supports pickling, although the class has no name by which pickle could find it."""
        return _blank, (self.stock, self.family, self.backend), self.__getstate__()


class LayerAdapter(Adapter):
    """A decoder layer's adapter. It fuses the pre-norms into the reads, and a write into the read after it."""

    connections: ClassVar[tuple[str, ...]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Fuses a new layer's parts.

        Transformers makes a multi-token prediction block from the class of the last layer.
        """
        super().__init__(*args, **kwargs)
        fuse_parts(self, self.family, self.backend)

    def can_fuse(self) -> bool:
        for name in self.connections:
            connection = active_part(self, name)
            if connection is None:
                continue
            if not isinstance(connection, Adapter) or is_hooked_or_patched(connection, _HARMLESS_ON_A_CONNECTION):
                return False
            if not connection.can_fuse():
                return False
        return True

    def fusable_norm(self, norm: nn.Module, dtype: torch.dtype) -> Norm | None:
        """Returns a pre-norm for an input of this dtype as the kernels take it, or None if it has to be called."""
        weight = plain_weight(norm, self.family.norm_class)
        if weight is None or weight.dtype not in FUSED_DTYPES:
            return None
        if weight.dtype != dtype and not self.family.norm_keeps_dtype:
            dtype = torch.promote_types(dtype, weight.dtype)
        return Norm(weight, norm_eps(norm), dtype)

    @staticmethod
    def count_results(layer: Any, name: str) -> int | None:
        """Returns the length of the tuple that a sublayer returns, or None if it returns a tensor."""
        return 2 if name == "self_attn" else None


@cache
def fused_class(stock: Any, family: Family, backend: str) -> type[Adapter]:
    """Joins a stock class and its adapter. It keeps the stock name, by which `device_map` and FSDP find layers."""
    fields = {"stock": stock, "family": family, "backend": backend, "__module__": __name__}
    return type(stock.__name__, (family.adapters[stock], stock), fields)


def fuse_parts(module: Any, family: Family, backend: str) -> None:
    """Switches each module within this one that is of a stock class with an adapter. It checks nothing."""
    for part in module.modules():
        if part.__class__ in family.adapters:
            change_class(part, fused_class(part.__class__, family, backend))


def _blank(stock: Any, family: Family, backend: str) -> Adapter:
    return object.__new__(fused_class(stock, family, backend))
