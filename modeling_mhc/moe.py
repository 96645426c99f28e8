"""Stock routers and experts, mended: autocast gets both precisions wrong, and `load_state_dict` misses experts."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts, DeepseekV3TopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

from mhc_kernels.reference import without_autocast

from .precision import FullPrecisionModule, autocast_dtype

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class FullPrecisionRouter(FullPrecisionModule):
    """In bf16 its product would send some tokens to other experts, and its bias would lose its steps of 0.001."""

    weight: Any

    def forward(self, hidden_states: Tensor) -> Any:
        with without_autocast(hidden_states.device):
            return super().forward(hidden_states.to(self.weight.dtype))


class _LoweredExperts:
    """Stands in for the module in its own forward pass."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self.experts = experts
        self.gate_up_proj, self.down_proj = experts.gate_up_proj.to(dtype), experts.down_proj.to(dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.experts, name)


class AutocastExperts(nn.Module):
    """Autocast does not cover `grouped_mm`, which on a GPU is a single kernel only in bf16."""

    stock_class: Any
    down_proj: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        experts: Any = self
        if (dtype := autocast_dtype(hidden_states)) is not None and self._fits_16_bits():
            experts, hidden_states = _LoweredExperts(self, dtype), hidden_states.to(dtype)
        return self.stock_class.forward(experts, hidden_states, top_k_index, top_k_weights)

    def _fits_16_bits(self) -> bool:
        fits = all(size % 8 == 0 for size in self.down_proj.shape[1:])  # `grouped_mm` needs rows of 16 bytes.
        if not (fits or torch.compiler.is_compiling()):
            logger: Any = logging.getLogger("modeling_mhc")
            logger.warning_once(
                "Autocast leaves grouped_mm experts in their own dtype, unless hidden_size and moe_intermediate_size "
                "are multiples of 8."
            )
        return fits


class MHCDeepseekV3TopkRouter(FullPrecisionRouter, DeepseekV3TopkRouter):
    pass


class MHCQwen3MoeTopKRouter(FullPrecisionRouter, Qwen3MoeTopKRouter):
    pass


class MHCDeepseekV3Experts(AutocastExperts, DeepseekV3Experts):
    stock_class = DeepseekV3Experts


class MHCQwen3MoeExperts(AutocastExperts, Qwen3MoeExperts):
    stock_class = Qwen3MoeExperts


MOE_PARTS = {Qwen3MoeTopKRouter: MHCQwen3MoeTopKRouter, Qwen3MoeExperts: MHCQwen3MoeExperts}  # For upgrading.


def saved_expert_keys(prefix: str, name: str, count: int) -> list[str]:
    """Those that make up the stacked tensor `name`, in its order."""
    return [f"{prefix}{index}.{part}.weight" for index in range(count) for part in _PARTS[name]]


@torch.no_grad()
def stack_saved_experts(experts: Any, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A pre-hook that lets `load_state_dict` take the experts as checkpoints hold them, with three tensors for each.

    `from_pretrained` stacks them itself. Trainer resumes without it, and would go on with random experts.
    """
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
