"""What the layers share in one forward pass: which may put off a write, the streams' trail, and what is asked for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_kernels.recompute import StreamTrail

from ..connections.collapse import mean_of_streams
from ..connections.protocol import Pending, Reading, Shown, State, StreamMaps, as_state, settled, shown
from ..precision import as_input_of
from .observers import as_plain_norm, layers_that_may_defer


class ForwardPass:
    """`means` is a list to fill, if hidden states are asked for. With no `layers`, each one finishes its own write."""

    def __init__(
        self,
        layers: Sequence[nn.Module] = (),
        block_size: int | None = None,
        dtype: torch.dtype | None = None,
        keeps_streams: bool = False,
        keeps_maps: bool = False,
        means: list[Tensor] | None = None,
    ) -> None:
        self.dtype, self.means = dtype, means
        self.deferring = set() if keeps_streams or means is not None else layers_that_may_defer(layers)
        self.trail = StreamTrail(block_size) if block_size and torch.is_grad_enabled() else None
        self.streams: list[Shown] | None = [] if keeps_streams else None
        self.maps: list[StreamMaps] | None = [] if keeps_maps else None
        self.last_hidden_state: Tensor | None = None  # Of an upgraded model's decoder, for its head.

    def start(self, owner: Any, embeddings: Tensor) -> Shown:
        return shown(owner.start_state(embeddings.to(self.dtype or embeddings.dtype)))

    def enter(self, layer: Any, given: Shown | Pending) -> State | Pending:
        if isinstance(given, Pending):
            return given
        if isinstance(given, Tensor) and given.ndim == 3:  # A stock decoder hands its first layer the embeddings.
            given = self.start(layer, given)
        if self.streams is not None and not self.streams:
            self.streams.append(given)
        state = as_state(given)
        if self.means is None:
            return state
        if len(state) == 1 and layer.kind.hidden is mean_of_streams:
            return (self._through_mean(state[0]),)
        self.means.append(layer.kind.hidden(state))
        return state

    def read(self, layer: Any, connection: nn.Module, state: State | Pending, norm: nn.Module | None) -> Reading:
        """The connection takes in the sublayer's norm, if nobody could tell."""
        norm = None if layer.kind.has_own_norm else norm
        plain = as_plain_norm(norm, layer.gain_offset)
        # A checkpointed layer already keeps nothing but its input.
        trail = None if layer.gradient_checkpointing and layer.training else self.trail
        x, carry, write = connection(state, plain, trail)
        if self.maps is not None:
            self.maps.append(layer.kind.maps(carry))
        if plain is None:
            weighted = layer.self_attn.o_proj if layer.kind.has_own_norm else layer.post_attention_layernorm
            x = as_input_of(weighted, x) if self.dtype else x
            x = x if norm is None else norm(x)
        return x, carry, write

    def leave(self, layer: nn.Module, pending: Pending) -> Shown | Pending:
        if layer in self.deferring:
            return pending
        result = shown(settled(pending))
        if self.streams is not None:
            self.streams.append(result)
        return result

    def _through_mean(self, streams: Tensor) -> Tensor:
        """The same values, with their mean on the graph: its gradient is that of adding to every stream."""
        if self.means is None or not (streams.requires_grad and torch.is_grad_enabled()):
            return streams
        mean = streams.mean(-2)
        self.means.append(visible := mean.view_as(mean))
        return streams + (visible - mean).unsqueeze(-2)

    def finish(self) -> dict[str, Any]:
        """The output's fields. It keeps nothing, since a checkpointed layer holds it and will run again."""
        fields = {"hc_streams": self.streams, "hc_maps": self.maps}
        self.trail = self.streams = self.maps = self.last_hidden_state = None
        self.means = None if self.means is None else []
        return {name: tuple(values) for name, values in fields.items() if values is not None}
