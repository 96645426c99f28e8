"""Finds what the kernels may fuse. A write is deferred, and a norm is fused, unless a hook or wrapper is attached."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from mhc_kernels.backends import FUSED_DTYPES
from mhc_kernels.reference import Norm

from ..hf_compat import CAPTURING_HOOKS, norm_eps

_FSDP2_HOOKS = "torch.distributed.fsdp."


def is_hooked(module: nn.Module, except_by: tuple[str, ...] = ()) -> bool:
    """Returns whether it has a hook, or another forward pass, as Liger and `device_map` give it.

    Forward hooks that come from the Python modules in `except_by` do not count.
    """
    return "forward" in module.__dict__ or has_hooks(module, except_by)


def has_hooks(module: nn.Module, except_by: tuple[str, ...] = ()) -> bool:
    """Returns whether a module has hooks, other than forward hooks from the Python modules in `except_by`."""
    shared = nn.modules.module
    if module._backward_hooks or module._backward_pre_hooks:
        return True
    if shared._global_forward_hooks or shared._global_forward_pre_hooks or shared._global_backward_hooks:
        return True
    if not (module._forward_pre_hooks or module._forward_hooks):
        return False
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    return not all(getattr(hook, "__module__", "").startswith(except_by) for hook in hooks)


def is_fusable_norm(norm: Any) -> bool:
    """Returns whether it is Transformers' own RMSNorm, unchanged and with no hook."""
    kind = type(norm)
    is_stock = kind.__name__.endswith("RMSNorm") and kind.forward.__module__.startswith("transformers.models.")
    return is_stock and not is_hooked(norm)


def norm_for_kernels(norm: Any, weight_offset: float = 0.0) -> Norm | None:
    """Returns a fusable norm as the kernels take it, or None if its weight is float64 or sharded.

    Call it within the layer, since FSDP2 and offloading bring the weight only then.
    """
    weight = norm.weight
    if weight.dtype not in FUSED_DTYPES or hasattr(weight, "device_mesh"):
        return None
    return Norm(weight_offset + weight.float() if weight_offset else weight, norm_eps(norm), weight.dtype)


def is_checkpointed(layer: Any) -> bool:
    return bool(layer.gradient_checkpointing and layer.training)


def has_checkpoint_wrapper(outer: nn.Module) -> bool:
    """Returns whether torch's `apply_activation_checkpointing` has wrapped this layer, or the one within it."""
    for module in outer.modules():  # `modules()` yields a wrapper before the layer inside it.
        if hasattr(type(module), "pre_norms"):
            return False
        if type(module).__name__ == "CheckpointWrapper":  # The class is in a private module, so compare names.
            return True
    return False


def is_bare_layer(layer: Any) -> bool:
    """Returns whether it is a layer of ours whose input and output no hook or wrapper can see."""
    if not hasattr(type(layer), "pre_norms"):
        return False
    return not is_hooked(layer, (CAPTURING_HOOKS, _FSDP2_HOOKS) if layer.is_sharded_plainly else (CAPTURING_HOOKS,))


def deferred_writes(layers: Sequence[nn.Module]) -> list[bool]:
    """Says for each layer whether its last write can be fused into the next layer's first read."""
    # A checkpointed layer keeps its input, and a finished state is smaller than a pending write.
    takes_pending = [is_bare_layer(layer) and not is_checkpointed(layer) for layer in layers] + [False]
    return [takes_pending[index] and takes_pending[index + 1] for index in range(len(layers))]
