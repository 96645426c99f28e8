"""The parts of our decoder that vLLM must not replace with its own.

connections, hc_head   They stay in float32, and whole on every GPU, even if they hold linear layers.
routers                vLLM's would round their weights to 16 bits.
pre-norms              The kernels fuse one only if it is Transformers' own.
the final norm         It takes the collapsed streams, and no residual as vLLM's would.
shared experts         Only if there are none: vLLM's linear layers crash at a width of 0.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn


class KeptPart(NamedTuple):
    owner: nn.Module
    name: str
    module: nn.Module
    is_float32: bool

    def put_back(self) -> None:
        setattr(self.owner, self.name, self.module)


class _Hidden(nn.Module):
    """Hides the weights of a part of an MoE, so that vLLM does not take them over. Some versions still call it."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.run = part.__call__

    def forward(self, hidden_states: Tensor) -> Any:
        return self.run(hidden_states)


def set_aside(decoder: Any) -> list[KeptPart]:
    parts = list(_kept_parts(decoder))
    for owner, name, module, _ in parts:
        setattr(owner, name, _Hidden(module) if hasattr(owner, "experts") else nn.Identity())
    return parts


def _kept_parts(decoder: Any) -> Iterator[KeptPart]:
    yield KeptPart(decoder, "hc_head", decoder.hc_head, True)
    yield KeptPart(decoder, "norm", decoder.norm, False)
    for layer in decoder.layers:
        for name, module in layer.named_children():
            if (is_connection := module in (layer.attn_hc, layer.ffn_hc)) or module in layer.pre_norms():
                yield KeptPart(layer, name, module, is_connection)
        if hasattr(layer.mlp, "experts"):
            yield KeptPart(layer.mlp, "gate", layer.mlp.gate, True)
        if hasattr(layer.mlp, "shared_experts") and not decoder.config.n_shared_experts:
            yield KeptPart(layer.mlp, "shared_experts", layer.mlp.shared_experts, False)
