"""Our subclasses of the stock routers and experts.

Autocast gets both of their precisions wrong, `load_state_dict` misses the experts, and DeepSeek-V3's never balance.
"""

import logging
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts, DeepseekV3MoE, DeepseekV3TopkRouter
from transformers.models.mixtral.modeling_mixtral import MixtralExperts, MixtralTopKRouter
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts, Qwen3MoeTopKRouter

from mhc_kernels.reference import without_autocast

from .balancing import Balancing, attach_gradient, bias_gradient, sequence_loss
from .hf_compat import change_class
from .precision import FullPrecisionModule, autocast_dtype

_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL_PARTS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}


class FullPrecisionRouter(FullPrecisionModule):
    """A router that stays in float32. In bf16 it would pick other experts, and its bias would lose steps of 0.001."""

    weight: Any

    def forward(self, hidden_states: Tensor) -> Any:
        self.check_precision()
        with without_autocast(hidden_states.device):
            return super().forward(hidden_states.to(self.weight.dtype))


class _CastExperts:
    """Stands in for the module in its own forward pass."""

    def __init__(self, experts: Any, dtype: torch.dtype) -> None:
        self.experts = experts
        self.gate_up_proj, self.down_proj = experts.gate_up_proj.to(dtype), experts.down_proj.to(dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.experts, name)


class AutocastExperts(nn.Module):
    """Experts that cast their own weights.

    Autocast does not cover `grouped_mm`, which is a single kernel only in bf16.
    """

    stock_class: Any
    down_proj: Any

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        experts: Any = self
        if (dtype := autocast_dtype(hidden_states)) is not None and self._fits_16_bits():
            experts, hidden_states = _CastExperts(self, dtype), hidden_states.to(dtype)
        return self.stock_class.forward(experts, hidden_states, top_k_index, top_k_weights)

    def _fits_16_bits(self) -> bool:
        # `grouped_mm` needs each row to be a multiple of 16 bytes.
        fits = all(size % 8 == 0 for size in self.down_proj.shape[1:])
        if not (fits or torch.compiler.is_compiling()):
            logger: Any = logging.getLogger("modeling_mhc")
            logger.warning_once(
                "Autocast leaves grouped_mm experts in their own dtype, unless hidden_size and moe_intermediate_size "
                "are multiples of 8."
            )
        return fits


class MHCDeepseekV3TopkRouter(FullPrecisionRouter, DeepseekV3TopkRouter):
    """A router that attaches the balancing gradient in training. `balancing.py` explains it."""

    config: Any
    e_score_correction_bias: Any
    sequence_loss_weight: float | None = None  # An `ExpertBalancer` sets this to override the config.

    def forward(self, hidden_states: Tensor, balancing: Balancing | None = None) -> Any:
        logits, weights, chosen = super().forward(hidden_states)
        if not torch.is_grad_enabled():
            return logits, weights, chosen

        balancing = balancing or Balancing()
        bias = self.e_score_correction_bias
        moves_bias, loss_weight = self._what_to_balance()
        if moves_bias or loss_weight:
            if balancing.is_token is None:
                is_token = torch.ones_like(chosen[:, 0], dtype=torch.bool).view(-1, hidden_states.shape[-2])
            else:
                is_token = balancing.is_token.to(chosen.device)
            term = loss_weight * sequence_loss(logits, chosen.shape[-1], is_token) if loss_weight else 0
            if moves_bias:
                term = term + torch.sum(bias * bias_gradient(chosen, is_token, len(bias)))
            assert isinstance(term, Tensor)
            weights, balancing.term = attach_gradient(weights, term, balancing.scale)
        if bias.requires_grad and not moves_bias:
            weights = weights + 0 * bias.sum()  # DDP refuses a parameter that gets no gradient at all.
        return logits, weights, chosen

    def _what_to_balance(self) -> tuple[bool, float]:
        """Returns whether the bias gets a gradient, and the weight of the sequence-wise loss."""
        if not self.training:
            return False, 0.0
        is_trained = self.weight.requires_grad  # An adapter would not save the bias of a frozen router.
        can_move = is_trained and self.e_score_correction_bias.requires_grad
        if self.sequence_loss_weight is not None:
            return can_move, self.sequence_loss_weight
        return can_move and self.config.bias_update_rate > 0, self.config.sequence_loss_weight if is_trained else 0.0

    def make_bias_trainable(self) -> None:
        """Turns the routing bias, which Transformers keeps as a buffer, into a parameter."""
        if not isinstance(self.e_score_correction_bias, nn.Parameter):
            self.e_score_correction_bias = nn.Parameter(self.e_score_correction_bias)


class MHCDeepseekV3MoE(DeepseekV3MoE):
    """An MoE that tells its router, in training, which tokens are padding."""

    def forward(self, hidden_states: Tensor, balancing: Balancing | None = None) -> Any:
        if balancing is None:
            return super().forward(hidden_states)
        _, weights, chosen = self.gate(hidden_states, balancing=balancing)
        routed = self.experts(hidden_states.flatten(0, -2), chosen, weights)
        return routed.view(hidden_states.shape) + self.shared_experts(hidden_states)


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


_OUR_SUBCLASSES = {
    each.__bases__[-1]: each for each in (*FullPrecisionRouter.__subclasses__(), *AutocastExperts.__subclasses__())
}


def adopt_moe(moe: Any) -> None:
    """Gives a stock MoE our router and experts. A part that a quantiser or Liger has replaced is left to it."""
    for part in (moe.gate, moe.experts):
        if type(part) in _OUR_SUBCLASSES:
            change_class(part, _OUR_SUBCLASSES[type(part)])
    if isinstance(moe.gate, FullPrecisionRouter):
        for tensor in (*moe.gate.parameters(), *moe.gate.buffers()):
            tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, torch.float32))
    if isinstance(moe.gate, MHCDeepseekV3TopkRouter):
        change_class(moe, MHCDeepseekV3MoE)
        moe.gate.config = moe.config
        if moe.config.bias_update_rate:
            moe.gate.make_bias_trainable()


def saved_keys(model_type: str, name: str, weight: Tensor) -> list[str]:
    """Returns the checkpoint's keys that make up one of the model's tensors, in order. Each expert has three."""
    parts = _PARTS
    if model_type == "mhc_mixtral":
        name, parts = re.sub(r"\bmlp\.", "block_sparse_moe.", name), _MIXTRAL_PARTS
    module, _, stack = name.rpartition(".")
    if not (module.endswith(".experts") and stack in parts):
        return [name]
    return [f"{module}.{index}.{part}.weight" for index in range(len(weight)) for part in parts[stack]]


def saved_pieces(weight: Tensor, count: int) -> tuple[Tensor, ...]:
    """Returns views of a tensor, one for each of its `saved_keys`."""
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
            # A shard may hold only some experts. Load those; the stacked weight is still reported as missing.
            for key, rows in zip(keys, saved_pieces(weight, len(keys)), strict=True):
                if key in state_dict:
                    rows.copy_(state_dict.pop(key).view_as(rows))
