"""`use_fused_kernels`: finds the modules that have an adapter, checks them, and changes their classes."""

from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn

from ...connections.protocol import backend_or_default
from ...hf_compat import change_class, has_foreign_forward
from ..layer_checks import refused_unless_same
from .adapter import Adapter, Family, LayerAdapter, fused_class
from .families import MODEL_TYPES, TYPE_BY_SOURCE, family_in
from .probe import check_adapters

_Model = TypeVar("_Model", bound=nn.Module)


def use_fused_kernels(model: _Model, enabled: bool = True, *, backend: str | None = None) -> _Model:
    """Switches one of Transformers' own models with a residual design to our fused kernels, in place.

    The state dict does not change. A model that is refused is left unchanged.

    Args:
        model: A `deepseek_v4`, `glm5_next`, `hy_v4`, `hy_v4_vl`, `qwen4`, `qwen4_moe`, `qwen4_exp`, `inkling2` or
            `inkling2_loop`, with any head or adapter.
        enabled: Pass False to go back to Transformers' own code.
        backend: "auto", "reference", "cpu" or "triton". The default is `$MHC_BACKEND`, or else "auto".

    Returns:
        The same model.
    """
    backend, found = backend_or_default(backend), list(_adaptable_modules(model))
    if not any(issubclass(family.adapters[stock], LayerAdapter) for _, stock, family in found):
        raise ValueError(f"use_fused_kernels takes a model of {', '.join(MODEL_TYPES)}; got {type(model).__name__}.")
    if enabled:
        for module, stock, family in found:
            _check_module(module, stock, family)
        check_adapters(found)
    for module, stock, family in found:
        if enabled or issubclass(_unsharded_class(module), Adapter):
            _switch(module, fused_class(stock, family, backend) if enabled else stock)
    return model


def _adaptable_modules(model: nn.Module) -> Iterator[tuple[Any, type, Family]]:
    """Returns each module whose class is or extends one that has an adapter, with that stock class and its family."""
    for module in model.modules():
        stock = next((base for base in type(module).__mro__ if base.__module__ in TYPE_BY_SOURCE), None)
        if stock is not None:
            with refused_unless_same(stock):  # Another version of Transformers may have different classes.
                family = family_in(stock.__module__)
            if stock in family.adapters:
                yield module, stock, family


def _check_module(module: Any, stock: type, family: Family) -> None:
    own_class, adapter = _unsharded_class(module), family.adapters[stock]
    if own_class is not stock and own_class.__bases__ != (adapter, stock):
        raise ValueError(f"This model has a {own_class.__name__} where Transformers' own {stock.__name__} should be.")
    if has_foreign_forward(module):
        raise ValueError(f"Another library has replaced the forward pass of this model's {stock.__name__}.")
    for name in adapter.connections if issubclass(adapter, LayerAdapter) else ():
        # Search the submodules too, since PEFT wraps any connection in `modules_to_save`.
        outer = getattr(module, name, None)
        if outer is not None and not any(isinstance(each, tuple(family.adapters)) for each in outer.modules()):
            raise ValueError(f"This model has a {type(outer).__name__} where Transformers' own {name} should be.")


def _unsharded_class(module: nn.Module) -> type:
    """Returns a module's own class, without the mixin that FSDP2 has joined to it."""
    own_class = type(module)
    is_sharded = own_class.__bases__[0].__module__.startswith("torch.distributed.fsdp")
    return own_class.__bases__[-1] if is_sharded else own_class


def _switch(module: nn.Module, new_class: type) -> None:
    if (outer := type(module)) is not _unsharded_class(module):
        new_class = type(outer.__name__, (outer.__bases__[0], new_class), {"__deepcopy__": vars(outer)["__deepcopy__"]})
    change_class(module, new_class)
