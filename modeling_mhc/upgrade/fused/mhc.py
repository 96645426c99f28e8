"""Adapts the mHC of DeepSeek-V4 and GLM, and HY-V4's form of it, whose H_res is the identity."""

from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from mhc_kernels import connect
from mhc_kernels.autograd import prepare
from mhc_kernels.reference import IDENTITY, Norm, Settings, Weights, widen

from ...connections.released import identity_weights, mhc_weights
from ...hf_compat import CACHE, LINEAR_CACHE
from ...layers.fusion import has_hooks
from .adapter import Adapter, LayerAdapter
from .parts import active_part

# A deferred write: the writer and the carry from a read, and the sublayer's output.
Deferred = tuple[connect.Writer, tuple[Tensor, ...], Tensor]


class _StreamAdapter(Adapter):
    own_norm = "input_norm"
    small_config: ClassVar = {
        "hidden_size": 4,
        "hc_mult": 2,
        "hc_sinkhorn_iters": 2,
        "hc_eps": 0.05,
        "hc_magnitude": 1.5,
        "rms_norm_eps": 0.1,
    }

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [{"hidden_states": (1, 3, 2, 4)}]


class Connection(_StreamAdapter):
    def forward(self, hidden_streams: Any, *, is_fused: bool = False, norm: Norm | None = None) -> Any:
        """Answers a fused layer as `connect.read` does, and anyone else as the stock connection does."""
        if is_fused:
            return connect.read(hidden_streams, self.weights(), self.backend, norm)
        return self.stock.forward(self, hidden_streams)

    def weights(self) -> Weights:
        return mhc_weights(self)

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return []  # A connection is fused only within its layer, so the layer's probe covers it.


class IdentityConnection(Connection):
    def weights(self) -> Weights:
        return identity_weights(self)


class Head(_StreamAdapter):
    """The learned collapse. It is the read of an identity connection whose post is unused."""

    has_light_stock_code = True

    def fused_forward(self: Any, x: Tensor) -> Tensor:
        n, settings = self.hc_mult, Settings(1, self.eps, self.own_eps(), gate=IDENTITY)
        fn, base = functional.pad(self.hc_fn, (0, 0, 0, n)), functional.pad(self.hc_base, (0, n))
        return connect.read(x, Weights(fn, base, functional.pad(self.hc_scale, (0, 2)), settings), self.backend)[0]

    @staticmethod
    def made_up_inputs(module: Any) -> list[dict[str, Any]]:
        return [{"x": (1, 3, 2, 4)}]


class _Layer(_StreamAdapter, LayerAdapter):
    connections = ("attn_hc", "ffn_hc")
    self_attn: Any
    mlp: Any

    def read(self, name: str, last: Tensor | Deferred, norm_name: str) -> Any:
        """Finishes any deferred write, and gives the sublayer's normalised input, with the writer and its carry."""
        connection, norm = active_part(self, name), active_part(self, norm_name)
        if has_hooks(connection):
            # The connection is observed or separately sharded. FSDP2 may cast its inputs and outputs.
            x, (mixed, maps), writer = connection(_written(last), is_fused=True)
            return norm(x), writer, (prepare(writer.backend, mixed.to(writer.dtype)), widen(maps))
        fused_norm = self.fusable_norm(norm, last.dtype if isinstance(last, Tensor) else last[0].dtype)
        x, carry, writer = connection(last, is_fused=True, norm=fused_norm)
        return norm(x) if fused_norm is None else x, writer, carry

    def feed_forward(self, last: Deferred, **kwargs: Any) -> Tensor:
        x, writer, carry = self.read("ffn_hc", last, "post_attention_layernorm")
        return _written((writer, carry, self.mlp(x, **kwargs)))


def _written(last: Tensor | Deferred) -> Tensor:
    if isinstance(last, Tensor):
        return last
    writer, carry, output = last
    return writer(carry, output)[0]


class DeepseekLayer(_Layer):
    def fused_forward(
        self,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        x, writer, carry = self.read("attn_hc", hidden_states, "input_layernorm")
        inputs = {
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            CACHE: cache,
            "position_embeddings": position_embeddings,
        }
        output, _ = self.self_attn(hidden_states=x, **inputs, **kwargs)
        return self.feed_forward((writer, carry, output), input_ids=input_ids)


class IndexedLayer(_Layer):
    """GLM's and HY's layers hand the tokens that their indexer chose to the next layer."""

    def fused_forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        use_cache: bool | None = False,
        position_embeddings: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        x, writer, carry = self.read("attn_hc", hidden_states, "input_layernorm")
        if _has_linear_attention(self):
            output = self.self_attn(hidden_states=x, attention_mask=attention_mask, **{LINEAR_CACHE: cache}, **kwargs)
            chosen_tokens = None
        else:
            output, _, chosen_tokens = self.self_attn(
                hidden_states=x,
                attention_mask=attention_mask,
                position_ids=position_ids,
                use_cache=use_cache,
                position_embeddings=position_embeddings,
                prev_topk_indices=prev_topk_indices,
                **{CACHE: cache},
                **kwargs,
            )
        return self.feed_forward((writer, carry, output)), chosen_tokens

    @staticmethod
    def count_results(layer: Any, name: str) -> int | None:
        return 3 if name == "self_attn" and not _has_linear_attention(layer) else None


class IdentityLayer(IndexedLayer):
    has_light_stock_code = True  # An identity connection has no Sinkhorn rounds.


def _has_linear_attention(layer: nn.Module) -> bool:
    return vars(layer).get("block_type") == "linear_attention"


DEEPSEEK = {"DecoderLayer": DeepseekLayer, "HyperConnection": Connection, "HyperHead": Head}
# GLM's head is a mean, which is already a single kernel.
GLM = {"DecoderLayer": IndexedLayer, "HyperConnection": Connection}
HY = {"DecoderLayer": IdentityLayer, "HyperConnection": IdentityConnection, "HyperHead": Head}
