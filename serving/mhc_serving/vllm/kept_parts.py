"""The parts of our decoder that vLLM must not replace with its own.

connections, hc_head   They stay in float32, and whole on every card, even if they hold linear layers.
routers                vLLM's would round their weights to 16 bits.
pre-norms              A step of the kernels takes one in only if it is Transformers' own.
the final norm         In an upgraded model, a hook on it collapses the streams.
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


class _HiddenRouter(nn.Module):
    """It shows vLLM no weights, so vLLM leaves the routing to it. Some versions keep it, and call it later."""

    def __init__(self, router: nn.Module) -> None:
        super().__init__()
        self.route = router.__call__

    def forward(self, hidden_states: Tensor) -> Any:
        return self.route(hidden_states)


def set_aside(decoder: Any) -> list[KeptPart]:
    parts = list(_kept_parts(decoder))
    for owner, name, module, _ in parts:
        setattr(owner, name, _HiddenRouter(module) if name == "gate" else nn.Identity())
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
