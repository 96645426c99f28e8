"""A write is put off, or a norm taken in, only where nobody could tell."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from mhc_kernels.backends import FUSED_DTYPES
from mhc_kernels.reference import Norm

from ..hf_compat import CAPTURING_HOOKS, norm_eps

_FSDP2_HOOKS = "torch.distributed.fsdp."


def is_watched(module: nn.Module, except_by: tuple[str, ...] = ()) -> bool:
    """By a hook, or by a library that has given it another forward pass, as Liger and `device_map` do."""
    shared = nn.modules.module
    if "forward" in module.__dict__ or module._backward_hooks or module._backward_pre_hooks:
        return True
    if shared._global_forward_hooks or shared._global_forward_pre_hooks or shared._global_backward_hooks:
        return True
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return not all(getattr(hook, "__module__", "").startswith(except_by) for hook in hooks)


def as_plain_norm(norm: Any, gain_offset: float) -> Norm | None:
    """If it is Transformers' own RMSNorm, as Transformers wrote it."""
    kind = type(norm)
    if not (kind.__name__.endswith("RMSNorm") and kind.forward.__module__.startswith("transformers.models.")):
        return None
    if is_watched(norm) or (weight := norm.weight).dtype not in FUSED_DTYPES or hasattr(weight, "device_mesh"):
        return None
    return Norm(gain_offset + weight.float() if gain_offset else weight, norm_eps(norm), weight.dtype)


def layers_that_may_defer(layers: Sequence[nn.Module]) -> set[nn.Module]:
    """Those whose last write can wait for the next layer's first read."""
    is_open = [_takes_pending(layer) for layer in layers] + [False]
    waits = [is_open[index] and is_open[index + 1] for index in range(len(layers))]
    # A list that has been rearranged may hold one layer twice.
    return set(layers) - {layer for layer, may in zip(layers, waits, strict=True) if not may}


def _takes_pending(layer: Any) -> bool:
    """A checkpoint keeps a layer's input, which as a state is smaller."""
    if not getattr(type(layer), "takes_pending", False) or (layer.gradient_checkpointing and layer.training):
        return False
    return not is_watched(layer, (CAPTURING_HOOKS, _FSDP2_HOOKS) if layer.is_sharded_plainly else (CAPTURING_HOOKS,))
