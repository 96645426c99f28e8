"""The layer that every family shares: two sublayers, with a connection around each."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from mhc_configuration.hc_fields import ModelConfig

from ..balancing import Balancing
from ..connections import build_connection
from ..connections.protocol import Pending, Reading, State, settled, shown
from ..integrations.mixed_adapters import call_with_adapters
from ..moe import MHCDeepseekV3MoE, adopt_moe, stack_saved_experts
from ..precision import as_input_of
from .fusion import norm_for_kernels
from .running import LayerPlan

_UNFUSED = LayerPlan()


class StreamLayer(nn.Module):
    """A layer with a connection around each sublayer. It comes before a stock layer among the bases."""

    norm_weight_offset = 0.0  # The constant that the pre-norms add to their weight, as in Gemma's 1 + weight.
    is_sharded_plainly = False  # True if FSDP2 shards the layer and its hooks cast no inputs or outputs.
    self_attn: Any
    mlp: Any
    input_layernorm: Any
    post_attention_layernorm: Any

    def forward(self, hidden_states: Any, *rest: Tensor, plan: LayerPlan = _UNFUSED, **kwargs: Any) -> Any:
        """Takes and returns the streams `[batch, seq, n, C]`. `kwargs` go to the attention.

        A state of several tensors arrives as `hidden_states` and `rest`. Where `plan` defers a write, the state passes
        from one layer to the next as `Pending`.
        """
        state = (hidden_states, *rest) if isinstance(hidden_states, Tensor) else hidden_states
        attention_norm, mlp_norm = self.pre_norms()
        balancing = Balancing(plan.is_token, plan.balance_scale)

        x, attention_carry, write = self.read(self.attn_hc, state, attention_norm, plan.fuses_attention_norm, plan)
        state = Pending(write, attention_carry, self.attend(x, **kwargs))

        x, mlp_carry, write = self.read(self.ffn_hc, state, mlp_norm, plan.fuses_mlp_norm, plan)
        state = Pending(write, mlp_carry, self.feed_forward(x, balancing))

        if (side_outputs := plan.side_outputs) is not None:
            side_outputs.balance_term = None if plan.returns_balance_term else balancing.term
            if side_outputs.keeps_maps:
                side_outputs.maps = self.kind.maps(attention_carry), self.kind.maps(mlp_carry)
        if plan.returns_balance_term:
            return *settled(state), x.new_zeros(()).float() if balancing.term is None else balancing.term
        return state if plan.defers_write else shown(settled(state))

    def read(
        self, connection: nn.Module, state: State | Pending, norm: Any, is_fused: bool, plan: LayerPlan
    ) -> Reading:
        """Finishes any pending write, and returns the sublayer's normalised input, with what its own write needs."""
        fused_norm = norm_for_kernels(norm, self.norm_weight_offset) if is_fused else None
        x, carry, write = call_with_adapters(connection, state, fused_norm, plan.recomputation)
        if fused_norm is not None:
            return x, carry, write
        if plan.has_stream_dtype:
            x = as_input_of(self.self_attn.o_proj if self.kind.has_own_norm else self.post_attention_layernorm, x)
        return x if norm is None or self.kind.has_own_norm else norm(x), carry, write

    def pre_norms(self) -> tuple[Any, Any]:
        return self.input_layernorm, self.post_attention_layernorm

    def attend(self, x: Tensor, **kwargs: Any) -> Any:
        return self.self_attn(hidden_states=x, **kwargs)[0]

    def feed_forward(self, x: Tensor, balancing: Balancing) -> Any:
        if self.training and isinstance(self.mlp, MHCDeepseekV3MoE):
            return self.mlp(x, balancing=balancing)
        return self.mlp(x)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and type(args[0]) is tuple:  # Reentrant checkpointing would lose the gradients of tensors in a tuple.
            args = args[0]
        return super().__call__(*args, **kwargs)

    def add_connections(self, config: ModelConfig, layer_idx: int) -> None:
        self.attn_hc = build_connection(config, 2 * layer_idx)
        self.ffn_hc = build_connection(config, 2 * layer_idx + 1)
        self.kind = type(self.attn_hc)
        self.start_state = partial(self.kind.start, config=config)
        for name, module in list(self.named_children()):
            if self.kind.has_own_norm and module in self.pre_norms():
                setattr(self, name, nn.Identity())
        if hasattr(self.mlp, "experts"):
            adopt_moe(self.mlp)
            self.register_load_state_dict_pre_hook(stack_saved_experts)
