"""Adapts Qwen4's gated residual. Its streams are flat, `[batch, seq, nC]`, and its sublayers have no pre-norm."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mhc_kernels.gated.connect import GatedReading, GatedWrite, gated_read, gated_write
from mhc_kernels.gated.reference import GatedWeights
from mhc_kernels.reference import widen

from ...hf_compat import CACHE, LINEAR_CACHE, for_ple, placed_weight
from ...layers.fusion import has_hooks
from .adapter import Adapter, LayerAdapter
from .parts import active_part, plain_weight

_SMALL_CONFIG = {"hidden_size": 4, "hc_count": 2, "hc_lowrank": 3, "rms_norm_eps": 0.1}


class Connection(Adapter):
    """The one after the last layer has no `block_inject_weight`, and only collapses the streams."""

    small_config: ClassVar = _SMALL_CONFIG
    hc_count: int
    own_norm = "hc_norm"

    def forward(self, hyper_input: Any, *, is_fused: bool = False) -> Any:
        """Answers a fused layer as `gated_read` does, and anyone else as the stock connection does."""
        return self.read(hyper_input) if is_fused else super().forward(hyper_input)

    def fused_forward(self, hyper_input: Tensor) -> Any:
        x, _, post = self.read(hyper_input)
        return x if post is None else (x, hyper_input, post.to(x.dtype))

    def read(self: Any, last: Tensor | GatedWrite) -> GatedReading:
        norm = active_part(self, "hc_norm")
        weights = GatedWeights(
            norm_weight=placed_weight(norm),
            down=self.projection("input_mix_weight_down"),
            up=self.projection("input_mix_weight_up"),
            inject=self.projection("block_inject_weight"),
            norm_eps=norm.eps,
        )
        streams = torch.unflatten(last, -1, (self.hc_count, -1)) if isinstance(last, Tensor) else last
        return gated_read(streams, weights, self.backend)

    def projection(self, name: str) -> Any:
        """Returns the weight of a plain linear layer, and otherwise the module, which the kernels then call."""
        weight = plain_weight(linear := active_part(self, name), nn.Linear)
        return linear if weight is None else weight

    @staticmethod
    def small_arguments(module: Any) -> tuple[Any, ...]:
        return (module.block_inject_weight is not None,)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [{"hyper_input": (1, 3, 8)}]


class Layer(LayerAdapter):
    small_config: ClassVar = _SMALL_CONFIG
    connections = ("attn_hyper_connection", "mlp_hyper_connection")

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Tensor | None = None,
        conv_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> Any:
        x, streams, post = self.read("attn_hyper_connection", hidden_states)
        if self.layer_type == "linear_attention":
            output = self.linear_attn(x, attention_mask=conv_mask, **{LINEAR_CACHE: cache}, **kwargs)
        else:
            inputs = {"attention_mask": attention_mask, CACHE: cache}
            output, _ = self.self_attn(x, position_embeddings, **inputs, **kwargs)
        x, streams, post = self.read("mlp_hyper_connection", GatedWrite(streams, post, output))
        return self.written(GatedWrite(streams, post, self.mlp(x)))

    def written(self, write: GatedWrite) -> Any:
        """Returns flat streams that autograd does not take for a view, since FSDP2 warns of a returned view."""
        streams = gated_write(write, self.backend)
        if not streams.requires_grad:
            return streams.flatten(-2)
        *tokens, n, width = streams.shape
        return torch.ops.aten._unsafe_view.default(streams, (*tokens, n * width))

    def read(self, name: str, last: Tensor | GatedWrite) -> Any:
        """Finishes any deferred write, and gives the sublayer's input, with the streams and post for its own write."""
        connection = active_part(self, name)
        if not has_hooks(connection):
            return connection(last, is_fused=True)
        # The connection is observed or separately sharded. FSDP2 may cast its inputs and outputs.
        x, streams, post = connection(last if isinstance(last, Tensor) else self.written(last), is_fused=True)
        return x, streams, widen(post)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [{"hidden_states": (1, 3, 8)}]


class LayerWithEmbedding(Layer):
    """The layers of the types with experts may first add an embedding of their own to the streams."""

    def fused_forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: Any,
        attention_mask: Tensor | None = None,
        conv_mask: Tensor | None = None,
        cache: Any = None,
        ple_input_ids: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        if self.ple is not None:
            embedding = self.ple(hidden_states, ple_input_ids, cache, conv_mask=conv_mask, **for_ple(kwargs))
            hidden_states = hidden_states + embedding
        return super().fused_forward(hidden_states, position_embeddings, attention_mask, conv_mask, cache, **kwargs)


QWEN = {"DecoderLayer": Layer, "GatedResidual": Connection}
QWEN_MOE = {"DecoderLayer": LayerWithEmbedding, "GatedResidual": Connection}
