"""Tells whether the kernels may take a module's place, or whether something depends on its being called."""

from typing import Any

from peft.utils import ModulesToSaveWrapper
from torch import Tensor, nn

from ...hf_compat import has_own_forward, placed_weight
from ...layers.fusion import has_hooks

# The hooks of FSDP2 and ZeRO-3 gather a module's weights, and don't mind what it is called with.
SHARDING_HOOKS = ("torch.distributed.fsdp.", "deepspeed.runtime.zero.", "deepspeed.utils.nvtx")


def is_watched(module: nn.Module, except_by: tuple[str, ...] = ()) -> bool:
    """Tells whether it has a hook or another library's forward pass. What `device_map` attaches does not count.

    Nor do the forward hooks that come from the Python modules in `except_by`.
    """
    return has_hooks(module, except_by) or not has_own_forward(module)


def plain_weight(module: Any, expected_class: type) -> Tensor | None:
    """Gives the weight of a module that need not be called, or else None.

    It must be called if it is wrapped, as by LoRA, if it has a hook, or if its weight is quantised or sharded.
    """
    if module is None or is_watched(module) or type(module) is not expected_class:
        return None
    weight = placed_weight(module)
    return weight if type(weight) in (nn.Parameter, Tensor) else None


def active_copy(module: Any) -> Any:
    """Gives the copy that PEFT's wrapper of one of its `modules_to_save` would call. Anything else comes back as it is.

    So does a wrapper with a hook, which is also how PEFT hands on the adapters of a mixed batch.
    """
    if type(module) is not ModulesToSaveWrapper or has_hooks(module):
        return module
    copies, active = module.modules_to_save, module.active_adapters
    is_adapted = active and not module.disable_adapters and all(name in copies for name in active)
    return copies[active[0]] if is_adapted else module.original_module
