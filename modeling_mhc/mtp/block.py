"""The MTP block. At each position it joins the model's state with the next token's embedding, and runs one layer.

"streams", DeepSeek-V4's    x = h_proj(hnorm(each stream)) + e_proj(enorm(embedding)), then the model's connections
"plain", DeepSeek-V3's      x = eh_proj([enorm(embedding), hnorm(final hidden state)]), then plain residual ones
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.deepseek_v3 import modeling_deepseek_v3

from mhc_kernels.connect import rms_norm

from ..connections import build_head
from ..connections.base import StreamConnection
from ..connections.collapse import mean_of_streams
from ..connections.protocol import State, as_state
from ..integrations.mixed_adapters import call_with_adapters
from ..layers.fusion import is_fusable_norm, norm_for_kernels
from ..layers.running import PassOptions, plan_layers, run_layers
from ..precision import as_input_of

# (the block's own head or None, the head's input) -> a loss or logits
Scoring = Callable[[nn.Module | None, Tensor], Tensor]


class MtpBlock(nn.Module):
    """Comes before our decoder layer among the bases. Its connections are those of a model with this one layer."""

    kind: Any
    attn_hc: Any
    self_attn: Any
    start_state: Any
    add_connections: Any

    def __init__(self, config: Any, depth: int) -> None:
        self.is_plain, width, layers = config.mtp_form == "plain", config.hidden_size, config.num_hidden_layers
        # Checkpoints number the plain block as an extra layer, and that index decides whether it has experts.
        stock_layer: Any = modeling_deepseek_v3.DeepseekV3DecoderLayer
        stock_layer.__init__(self, config, layers + depth if self.is_plain else layers - 1)
        self.self_attn.layer_idx = 0  # The block has its own KV cache.
        alone = copy.copy(config)
        alone.update({"num_hidden_layers": 1, "hc_kind": "residual" if self.is_plain else config.hc_kind})
        self.add_connections(alone, 0)
        self.hc_head = build_head(alone, self.attn_hc)

        self.enorm, self.hnorm, norm = (
            modeling_deepseek_v3.DeepseekV3RMSNorm(width, eps=config.rms_norm_eps) for _ in range(3)
        )
        if self.is_plain:
            self.eh_proj, self.shared_head = nn.Linear(2 * width, width, bias=False), nn.ModuleDict({"norm": norm})
        else:
            self.e_proj, self.h_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
            self.norm = norm
        copies = config.mtp_copies or ()
        self.embed_tokens = nn.Embedding(config.vocab_size, width) if "embed_tokens" in copies else None
        if "shared_head.head" in copies:
            self.shared_head["head"] = nn.Linear(width, config.vocab_size, bias=False)

    @torch.no_grad()
    def resize_copies(self, embedding: Any, head: Any) -> None:
        """Resizes the block's copies to the model's vocabulary. New tokens get the model's rows."""
        for own, shared in ((self.embed_tokens, embedding), (self._own_head, head)):
            if own is not None:
                rows = own.weight[: len(shared.weight)]
                rows = torch.cat([rows, shared.weight[len(rows) :].to(rows)])
                own.weight = nn.Parameter(rows, own.weight.requires_grad)

    @property
    def _own_head(self) -> Any:
        return getattr(self.shared_head, "head", None) if self.is_plain else None

    def source(self, state: State, hidden: Tensor) -> State:
        """Returns the block's input, from the last state before the collapse or from the final norm's output."""
        return (hidden,) if self.is_plain else state

    def forward(
        self,
        embeddings: Tensor,
        *source: Tensor,
        input_ids: Tensor | None,
        score: Scoring,
        is_token: Tensor | None = None,
        balance_scale: float = 1.0,
        **kwargs: Any,
    ) -> State:
        """Returns the score, the router's balance term, and then the next block's source.

        `embeddings` and `input_ids` are the next tokens', and `kwargs` go to the attention. `score` is called in here,
        since under FSDP2 the block's own head is gone afterwards.
        """
        if self.embed_tokens is not None and input_ids is not None:
            embeddings = self.embed_tokens(input_ids)
        options = PassOptions(source[0].dtype, is_token=is_token, balance_scale=balance_scale, keeps_balance_term=True)
        as_layer = super().forward
        ran = run_layers([as_layer], plan_layers([self], options), self._join(embeddings, source), [kwargs], options)

        norm = self.shared_head["norm"] if self.is_plain else self.norm
        hidden = self._normalised(norm, call_with_adapters(self.hc_head, ran.state))
        balance_term = hidden.new_zeros(()).float() if ran.balance_term is None else ran.balance_term
        return score(self._own_head, hidden), balance_term, *self.source(as_state(ran.state), hidden)

    def _join(self, embeddings: Tensor, source: State) -> State:
        embeddings, dtype = self._normalised(self.enorm, embeddings), source[0].dtype
        if self.is_plain:
            x = self.eh_proj(torch.cat([embeddings, self._normalised(self.hnorm, source[0])], -1))
        elif self.kind.hidden is mean_of_streams or issubclass(self.kind, StreamConnection):
            first, *rest = self.start_state(self.e_proj(embeddings).to(dtype))
            return first + self.h_proj(self._normalised(self.hnorm, source[0])).to(dtype), *rest
        else:  # This kind's state is not streams, so start a new state from its hidden state.
            x = self.e_proj(embeddings) + self.h_proj(self._normalised(self.hnorm, self.kind.hidden(source)))
        state: State = self.start_state(x.to(dtype))
        return state

    def _normalised(self, norm: nn.Module, x: Tensor) -> Any:
        fused_norm, x = norm_for_kernels(norm) if is_fusable_norm(norm) else None, as_input_of(norm, x)
        return norm(x) if fused_norm is None else rms_norm(x, fused_norm, self.attn_hc.backend)
