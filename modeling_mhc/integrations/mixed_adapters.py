"""Lets each row of a batch use its own adapter's connections, as PEFT's `adapter_names` asks.

PEFT can split a batch only for a few of torch's own modules. It would pass the names to its wrapper through a hook,
from which they are read here.
"""

from typing import Any

import torch
from torch import Tensor

from ..connections.protocol import settled


def call_with_adapters(module: Any, state: Any, *args: Any) -> Any:
    """Calls a connection or a head. If PEFT has wrapped it and the batch is mixed, each row gets its adapter's copy."""
    names = _adapter_names(module)
    if names is None:
        return module(state, *args)
    copies, state = dict(module.modules_to_save), settled(state)
    results = {name: copies.get(name, module.original_module)(state, *args) for name in dict.fromkeys(names)}

    def pick_rows(*tensors: Tensor) -> Tensor:
        if tensors[0].shape[:1] != (len(names),):
            return tensors[0]
        by_name = dict(zip(results, tensors, strict=True))
        return torch.stack([by_name[name][row] for row, name in enumerate(names)])

    if isinstance(results[names[0]], Tensor):
        return pick_rows(*results.values())
    inputs, carries, writes = zip(*results.values(), strict=True)
    return pick_rows(*inputs), tuple(map(pick_rows, *carries)), writes[0]


def _adapter_names(module: Any) -> list[str] | None:
    for hook in module._forward_pre_hooks.values():
        if "adapter_names" in getattr(hook, "keywords", ()):
            return list(hook.keywords["adapter_names"])
    return None
