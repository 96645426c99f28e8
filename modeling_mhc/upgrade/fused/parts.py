"""Tells whether the kernels may take a module's place, or whether something depends on its being called.

All this runs for each layer and each decoded token, so it reads a module's own tables: `nn.Module.__getattr__` is slow.
"""

from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ...hf_compat import has_only_device_hook, placed_weight
from ...layers.fusion import has_hooks

# The hooks of FSDP2 and ZeRO-3 only gather a module's weights, and work whatever its arguments are.
SHARDING_HOOKS = ("torch.distributed.fsdp.", "deepspeed.runtime.zero.", "deepspeed.utils.nvtx")


def active_part(parent: nn.Module, name: str) -> Any:
    """Returns a child, or None. Of one of PEFT's `modules_to_save`, it gives the copy that the wrapper would call.

    A wrapper with a hook comes back as it is. A hook is also how PEFT hands on the adapters of a mixed batch.
    """
    child = parent._modules.get(name)
    if type(child) is not ModulesToSaveWrapper or has_hooks(child):
        return child
    copies, active = child.modules_to_save, child.active_adapters
    is_adapted = active and not child.disable_adapters and all(adapter in copies for adapter in active)
    return copies[active[0]] if is_adapted else child.original_module


def is_hooked_or_patched(module: nn.Module, except_by: tuple[str, ...] = ()) -> bool:
    """Returns whether it has a hook or another library's forward pass. What `device_map` attaches does not count.

    Nor do the forward hooks that come from the Python modules in `except_by`.
    """
    return has_hooks(module, except_by) or ("forward" in module.__dict__ and not has_only_device_hook(module))


def plain_weight(module: Any, expected_class: type) -> Tensor | None:
    """Returns the weight of a module that need not be called, or else None.

    It must be called if it is wrapped, as by LoRA, has a hook or a bias, or has a quantised or sharded weight.
    """
    if type(module) is not expected_class:
        return None
    plain: Any = module
    if is_hooked_or_patched(plain) or plain._parameters.get("bias") is not None:
        return None
    weight = placed_weight(plain)
    return weight if type(weight) is nn.Parameter or type(weight) is Tensor else None
