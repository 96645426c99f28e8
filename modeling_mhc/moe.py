"""Stock routers and experts, each in the precision that it needs: autocast gets both of them wrong."""

import logging
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts, DeepseekV3TopkRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

from mhc_kernels.reference import without_autocast

from .precision import FullPrecisionModule, autocast_dtype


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
