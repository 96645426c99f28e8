"""Lets `load_state_dict` take the experts as checkpoints hold them, with three tensors for each.

`from_pretrained` stacks them itself. Trainer resumes through `load_state_dict(strict=False)`, and would go on with
random experts.
"""

from typing import Any

import torch
from torch import Tensor

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def saved_expert_keys(prefix: str, name: str, count: int) -> list[str]:
    """Those that make up the stacked tensor `name`, in its order."""
    return [f"{prefix}{index}.{part}.weight" for index in range(count) for part in _PARTS[name]]


@torch.no_grad()
def stack_saved_experts(experts: Any, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A pre-hook of `load_state_dict`."""
    for name in _PARTS:
        keys = saved_expert_keys(prefix, name, experts.num_experts)
        if all(key in state_dict for key in keys):
            rows = torch.cat([state_dict.pop(key) for key in keys])
            state_dict[prefix + name] = rows.unflatten(0, (experts.num_experts, -1))
        elif any(key in state_dict for key in keys):
            # One shard of a checkpoint has only some. They are loaded, and the stack is still reported as missing.
            for key, rows in zip(keys, getattr(experts, name).flatten(0, 1).chunk(len(keys)), strict=True):
                if key in state_dict:
                    rows.copy_(state_dict.pop(key).view_as(rows))
