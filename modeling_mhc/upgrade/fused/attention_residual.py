"""Adapts Inkling 2's attention residuals. A layer gets the finished blocks as one stack, and the running sum."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mhc_kernels.attention.connect import read_sources
from mhc_kernels.attention_arguments import AttentionSettings
from mhc_kernels.connect import rms_norm
from mhc_kernels.reference import Norm

from .adapter import Adapter, LayerAdapter
from .parts import active_part

_SMALL_CONFIG = {
    "hidden_size": 4,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 3,
    "loop_gate_rank": 3,
    "rms_norm_eps": 0.1,
}
_STATE = {"block_states": (1, 3, 2, 4), "partial_block_states": (1, 3, 4)}
Tensors = tuple[Tensor, ...]


class _DepthAdapter(Adapter):
    small_config: ClassVar = _SMALL_CONFIG
    own_norm, has_light_stock_code = "norm", True
    query: Tensor

    def read(
        self,
        sources: Tensors,
        queries: Tensor,
        norms: Sequence[Norm] = (),
        output: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> tuple[Tensors, Tensors]:
        """Returns each query's mixture, and the sources with `output` added to the last. Any norms share one eps."""
        scale = queries.shape[-1] ** -0.5
        settings = AttentionSettings(self.own_eps(), norms[0].eps if norms else 0.0, scale, normalises_values=True)
        weights = [norm.weight for norm in norms]
        sum_dtype = None if output is None else torch.float32
        return read_sources(
            sources, queries, weights, settings, self.backend, branch_output=output, sum_dtype=sum_dtype, dtype=dtype
        )


class Connection(_DepthAdapter):
    def forward(self, *args: Any, is_fused: bool = False, **kwargs: Any) -> Any:
        """Answers a fused layer as `read` does, and anyone else as the stock connection does."""
        return self.read(args, self.query, **kwargs) if is_fused else super().forward(*args, **kwargs)

    def fused_forward(self, block_states: Tensor, partial_block_states: Tensor) -> Tensors:
        return self.read((block_states, partial_block_states), self.query)[0]

    @staticmethod
    def small_arguments(module: Any) -> tuple[Any, ...]:
        return (1 if module.query.ndim == 1 else len(module.query),)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [_STATE]


class Messages(_DepthAdapter):
    """It reads a looped layer's four messages from the blocks of the pass before."""

    def fused_forward(self, block_states: Tensor, partial_block_states: Tensor, loop_layer_idx: int) -> Tensor:
        return torch.stack(self.read((block_states, partial_block_states), self.query[loop_layer_idx])[0], dim=-2)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [_STATE | {"loop_layer_idx": 1}]


class MessageGate(_DepthAdapter):
    """It mixes a message into a sublayer's input. Most of its passes over memory are in its two norms."""

    def fused_forward(self: Any, hidden_states: Tensor, message: Tensor) -> Tensor:
        x, message = hidden_states.float(), message.float().contiguous()
        norm = Norm(x.new_ones(x.shape[-1]), self.own_eps(), torch.float32)
        both = torch.cat([rms_norm(x, norm, self.backend), rms_norm(message, norm, self.backend)], dim=-1)
        hidden = self.down_proj(both.to(self.down_proj.weight.dtype)).float()
        forgotten, taken = self.forget_gate_proj(hidden).tanh(), self.message_gate_proj(hidden).tanh()
        return torch.addcmul((1 - forgotten) * x, taken, message)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [{"hidden_states": (1, 3, 4), "message": (1, 3, 4)}]


class Layer(LayerAdapter):
    """Sliding attention has one input, and full attention one each for its queries, keys and values."""

    small_config: ClassVar = _SMALL_CONFIG
    connections, has_light_stock_code = ("attention_input", "mlp_input"), True
    attention_type: str
    is_block_boundary: bool
    self_attn: Any
    mlp: Any
    post_attention_convolution: Any
    post_mlp_convolution: Any

    def fused_forward(
        self,
        hidden_states: Tensor,
        block_states: Tensor,
        attention_mask: Tensor | None = None,
        relative_distance: Tensor | None = None,
        conv_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        dtype, kwargs = hidden_states.dtype, kwargs | {"cache": cache, "conv_mask": conv_mask}
        inputs, sources = self.read("attention_input", (block_states, hidden_states), self.attention_norms(), dtype)
        output = self.attend(inputs, attention_mask, relative_distance, kwargs)
        (x,), sources = self.read_for_mlp(sources, output, ["post_attention_layernorm"], dtype)
        return (sources[-1].float() + self.post_mlp_convolution(self.mlp(x), **kwargs)).to(dtype)

    def attention_norms(self) -> list[str]:
        if self.attention_type == "sliding_attention":
            return ["input_layernorm"]
        return ["q_input_layernorm", "k_input_layernorm", "v_input_layernorm"]

    def attend(self, inputs: Tensors, mask: Tensor | None, distance: Tensor | None, kwargs: dict[str, Any]) -> Any:
        named = dict(zip(("hidden_states", "key_hidden_states", "value_hidden_states"), inputs, strict=False))
        output, _ = self.self_attn(**named, attention_mask=mask, relative_distance=distance, **kwargs)
        return self.post_attention_convolution(output, **kwargs)

    def read_for_mlp(
        self, sources: Tensors, output: Tensor, norms: list[str], dtype: torch.dtype
    ) -> tuple[Tensors, Tensors]:
        """Adds the attention's output to the running sum, or starts a block with it."""
        if self.is_block_boundary:
            return self.read("mlp_input", (*sources, output), norms, dtype)
        return self.read("mlp_input", sources, norms, dtype, output)

    def read(
        self,
        name: str,
        sources: Tensors,
        norms: list[str],
        dtype: torch.dtype,
        output: Tensor | None = None,
    ) -> tuple[Tensors, Tensors]:
        """Returns a sublayer's inputs after its norms, or else in float32, and the sources for the next read."""
        connection = active_part(self, name)
        if connection is None:  # The first layer takes the embedding as it is.
            return tuple(self.normalised(sources[-1], norm, dtype) for norm in norms), sources
        fused: list[Any] = [self.fusable_norm(active_part(self, norm), dtype) for norm in norms]
        if fused and all(each is not None and each.eps == fused[0].eps for each in fused):
            inputs, sources = connection(*sources, is_fused=True, norms=fused, output=output, dtype=dtype)
            return tuple(x.to(dtype) for x in inputs), sources  # FSDP2 may have cast the inputs.
        inputs, sources = connection(*sources, is_fused=True, output=output)
        if norms:
            inputs = tuple(self.normalised(x, norm, dtype) for x, norm in zip(inputs, norms, strict=True))
        return inputs, sources

    def normalised(self, x: Tensor, name: str, dtype: torch.dtype) -> Any:
        fused = self.fusable_norm(norm := active_part(self, name), dtype)
        if fused is None:
            return norm(x).to(dtype)
        return rms_norm(x, Norm(fused.weight.float(), fused.eps, dtype), self.backend)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [{"hidden_states": (1, 3, 4), "block_states": (1, 3, 2, 4)}]


class LoopedLayer(Layer):
    """In each pass but the first, gates mix messages into the sublayers' inputs, between the read and the norm."""

    def fused_forward(  # type: ignore[override]
        self: Any,
        hidden_states: Tensor,
        block_states: Tensor,
        messages: Tensor | None = None,
        attention_mask: Tensor | None = None,
        relative_distance: Tensor | None = None,
        conv_mask: Tensor | None = None,
        cache: Any = None,
        cache_offset: int = 0,
        **kwargs: Any,
    ) -> Any:
        kwargs |= {"cache": cache, "conv_mask": conv_mask, "cache_offset": cache_offset}
        if messages is None:
            return super().fused_forward(hidden_states, block_states, attention_mask, relative_distance, **kwargs)

        dtype, (*attention_messages, mlp_message) = hidden_states.dtype, messages.unbind(-2)
        mixtures, sources = self.read("attention_input", (block_states, hidden_states), [], dtype)
        gates = self.q_message_gate, self.k_message_gate, self.v_message_gate
        parts = zip(_for_qkv(mixtures), attention_messages, gates, _for_qkv(self.attention_norms()), strict=True)
        inputs = tuple(self.normalised(gate(x, message), norm, dtype) for x, message, gate, norm in parts)
        output = self.attend(inputs, attention_mask, relative_distance, kwargs)

        (x,), sources = self.read_for_mlp(sources, output, [], dtype)
        x = self.normalised(self.mlp_message_gate(x, mlp_message), "post_attention_layernorm", dtype)
        return (sources[-1].float() + self.post_mlp_convolution(self.mlp(x), **kwargs)).to(dtype)

    def attend(self, inputs: Tensors, mask: Tensor | None, distance: Tensor | None, kwargs: dict[str, Any]) -> Any:
        return super().attend(_for_qkv(inputs), mask, distance, kwargs)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [Layer.made_up_inputs(module)[0] | {"messages": shape} for shape in (None, (1, 3, 4, 4))]


def _for_qkv(values: Sequence[Any]) -> tuple[Any, ...]:
    """Returns one value each for the queries, the keys and the values, which share theirs under sliding attention."""
    return tuple(values) * (3 // len(values))


INKLING = {"SlidingDecoderLayer": Layer, "FullDecoderLayer": Layer, "BlockAttentionResidual": Connection}
INKLING_LOOP = INKLING | {
    "SlidingLoopDecoderLayer": LoopedLayer,
    "FullLoopDecoderLayer": LoopedLayer,
    "MessageAttentionResidual": Messages,
    "MessageGate": MessageGate,
}
