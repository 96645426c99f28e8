"""Stock routers and experts, mended: autocast gets both precisions wrong, and `load_state_dict` misses experts."""

import logging
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts, DeepseekV3TopkRouter
from transformers.models.mixtral.modeling_mixtral import MixtralExperts, MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

from mhc_kernels.reference import without_autocast

from .hf_compat import change_class
from .precision import FullPrecisionModule, autocast_dtype

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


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


class MHCMixtralTopKRouter(FullPrecisionRouter, MixtralTopKRouter):
    pass


class MHCMixtralExperts(AutocastExperts, MixtralExperts):
    stock_class = MixtralExperts


_OURS = {
    each.__bases__[-1]: each for each in (*FullPrecisionRouter.__subclasses__(), *AutocastExperts.__subclasses__())
}


def adopt_moe(moe: Any) -> None:
    """A part that a quantiser or Liger has replaced is left to it."""
    for part in (moe.gate, moe.experts):
        if type(part) in _OURS:
            change_class(part, _OURS[type(part)])
    if isinstance(moe.gate, FullPrecisionRouter):
        for tensor in (*moe.gate.parameters(), *moe.gate.buffers()):  # `.to()` fails on a dry run's fake tensors.
            tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, torch.float32))


def saved_keys(model_type: str, name: str, weight: Tensor) -> list[str]:
    """Those of a checkpoint that make up one of the model's tensors, in its order. Each expert has three of its own."""
    parts = _PARTS
    if model_type == "mhc_mixtral":
        name, parts = re.sub(r"\bmlp\.", "block_sparse_moe.", name), _MIXTRAL_PARTS
    module, _, stack = name.rpartition(".")
    if not (module.endswith(".experts") and stack in parts):
        return [name]
    return [f"{module}.{index}.{part}.weight" for index in range(len(weight)) for part in parts[stack]]


def saved_pieces(weight: Tensor, count: int) -> tuple[Tensor, ...]:
    """Views, one for each of its `saved_keys`."""
    return weight.flatten(0, 1).chunk(count) if weight.ndim == 3 else (weight,)


@torch.no_grad()
def stack_saved_experts(layer: Any, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """A pre-hook that lets `load_state_dict` take a layer's experts as checkpoints hold them.

    `from_pretrained` stacks them itself. Trainer resumes without it, and would go on with random experts.
    """
    for name, weight in layer.mlp.named_parameters(f"{prefix}mlp"):
        keys = saved_keys(layer.self_attn.config.model_type, name, weight)
        if keys == [name]:
            continue
        if all(key in state_dict for key in keys):
            rows = torch.cat([state_dict.pop(key) for key in keys])
            state_dict[name] = rows.unflatten(0, (len(weight), -1)) if weight.ndim == 3 else rows
        elif any(key in state_dict for key in keys):
            # One shard of a checkpoint has only some. They are loaded, and the stack is still reported as missing.
            for key, rows in zip(keys, saved_pieces(weight, len(keys)), strict=True):
                if key in state_dict:
                    rows.copy_(state_dict.pop(key).view_as(rows))
