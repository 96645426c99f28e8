"""Reads `lr_scales` and `no_weight_decay`, by which a connection or a head says how its parameters are trained."""

import math
from collections.abc import Iterable

from torch import nn


def check_optimizer_hints(module: nn.Module) -> None:
    """Refuses a name that is no parameter's, since the hint would then silently do nothing."""
    for part in module.modules():
        owner, names = type(part).__name__, dict(part.named_parameters(remove_duplicate=False))
        scales, exempt = getattr(part, "lr_scales", {}), getattr(part, "no_weight_decay", ())
        if not isinstance(scales, dict):
            raise ValueError(f"{owner}.lr_scales must be a dict from parameters' names to factors; got {scales!r}.")
        if not isinstance(exempt, tuple | list | set | frozenset):
            raise ValueError(f"{owner}.no_weight_decay must be a tuple of parameters' names; got {exempt!r}.")
        for attribute, listed in (("lr_scales", scales), ("no_weight_decay", exempt)):
            for name in listed:
                if name not in names:
                    known = ", ".join(names) or "none"
                    raise ValueError(f"{owner}.{attribute} has {name!r}, which is not among its parameters: {known}.")
        for name, scale in scales.items():
            if not (isinstance(scale, int | float) and 0 <= scale < math.inf):
                raise ValueError(f"{owner}.lr_scales[{name!r}] must be finite and at least 0; got {scale!r}.")


def declared_lr_scales(modules: Iterable[nn.Module]) -> dict[nn.Parameter, float]:
    """Returns the factor on the learning rate of each parameter for which one of these modules gives one."""
    return {
        module.get_parameter(name): scale
        for module in modules
        for name, scale in getattr(module, "lr_scales", {}).items()
    }


def exempt_from_decay(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    """Returns the parameters that these modules exempt from weight decay."""
    return {module.get_parameter(name) for module in modules for name in getattr(module, "no_weight_decay", ())}
