"""Runs a list of layers over a state. The decoder, a pipeline stage and an MTP block all do so here.

`plan_layers` decides once for each pass what may be fused, and `run_layers` hands each layer its plan.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mhc_kernels.recompute import RecomputationState, can_recompute

from ..balancing import sum_of_terms
from ..connections.collapse import mean_of_streams
from ..connections.protocol import Shown, State, StreamMaps, as_state, shown
from .fusion import deferred_writes, has_checkpoint_wrapper, is_bare_layer, is_checkpointed, is_fusable_norm


class PassOptions(NamedTuple):
    """The settings of one forward pass, and what it is to return beside the last state."""

    stream_dtype: torch.dtype | None = None
    recompute_block_size: int | None = None
    is_token: Tensor | None = None  # `[batch, seq]`, with 0 for padding, which the routers do not count.
    balance_scale: float = 1.0
    keeps_balance_term: bool = False
    keeps_maps: bool = False
    keeps_streams: bool = False
    kept_hidden_states: Collection[int] = ()  # The indices of the layers whose input is wanted.
    hidden_state_of: Callable[[State], Tensor] = mean_of_streams


class SideOutputs:
    """Receives a layer's maps and balance term, since the layer's hooks must see nothing but its streams."""

    def __init__(self, keeps_maps: bool) -> None:
        self.keeps_maps = keeps_maps
        self.maps: tuple[StreamMaps, ...] = ()
        self.balance_term: Tensor | None = None

    def take(self) -> tuple[tuple[StreamMaps, ...], Tensor | None]:
        """Returns both and forgets them. A checkpointed layer's graph holds this object, which must not hold it."""
        taken = self.maps, self.balance_term
        self.maps, self.balance_term = (), None
        return taken


class LayerPlan(NamedTuple):
    """How one layer runs in one pass. With the defaults it fuses no norm, and returns plain streams."""

    fuses_attention_norm: bool = False
    fuses_mlp_norm: bool = False
    defers_write: bool = False  # The layer returns its last write as `Pending`, for the next layer to fuse.
    returns_balance_term: bool = False  # The layer returns the state's tensors, followed by the balance term.
    has_stream_dtype: bool = False  # The streams' dtype may differ from the weights'.
    recomputation: RecomputationState | None = None
    is_token: Tensor | None = None
    balance_scale: float = 1.0
    side_outputs: SideOutputs | None = None


class LayerOutputs(NamedTuple):
    state: Shown
    streams: tuple[Shown, ...] | None  # Before the first layer, and after each.
    maps: tuple[StreamMaps, ...] | None  # One for each sublayer.
    hidden_states: dict[int, Tensor]  # Each layer's input, by layer index.
    balance_term: Tensor | None  # Summed over the routers.


def plan_layers(layers: Sequence[nn.Module], options: PassOptions) -> list[LayerPlan]:
    """Returns each layer's plan for one forward pass."""
    needs_every_state = options.keeps_streams or options.kept_hidden_states
    deferred = [False] * len(layers) if needs_every_state else deferred_writes(layers)
    block_size = options.recompute_block_size
    recomputation = RecomputationState(block_size) if block_size and can_recompute() else None

    plans = []
    for outer, defers_write in zip(layers, deferred, strict=True):
        layer: Any = _within_wrappers(outer)
        if layer is None:
            plans.append(LayerPlan())
            continue
        attention_norm, mlp_norm = layer.pre_norms()
        # Reentrant checkpointing and torch.compile let a tensor leave a checkpointed layer only as its output.
        returns_term = options.keeps_balance_term and is_checkpointed(layer) and is_bare_layer(outer)
        has_side_outputs = options.keeps_maps or (options.keeps_balance_term and not returns_term)
        keeps_only_input = is_checkpointed(layer) or (outer is not layer and has_checkpoint_wrapper(outer))
        plans.append(
            LayerPlan(
                fuses_attention_norm=is_fusable_norm(attention_norm),
                fuses_mlp_norm=is_fusable_norm(mlp_norm),
                defers_write=defers_write,
                returns_balance_term=returns_term,
                has_stream_dtype=options.stream_dtype is not None,
                recomputation=None if keeps_only_input else recomputation,
                is_token=options.is_token,
                balance_scale=options.balance_scale,
                side_outputs=SideOutputs(options.keeps_maps) if has_side_outputs else None,
            )
        )
    return plans


def run_layers(
    layers: Sequence[Callable[..., Any]],
    plans: Sequence[LayerPlan],
    state: Any,
    attention_inputs: Sequence[dict[str, Any]],
    options: PassOptions,
) -> LayerOutputs:
    """Takes `state` through the layers. `attention_inputs` has the keywords for each one's attention."""
    all_streams = [state]
    all_maps: list[StreamMaps] = []
    balance_terms: list[Tensor | None] = []
    hidden_states = {}

    for index, (layer, plan, inputs) in enumerate(zip(layers, plans, attention_inputs, strict=True)):
        if index in options.kept_hidden_states:
            state, hidden_states[index] = _with_hidden_state(state, options.hidden_state_of)

        state = layer(state, plan=plan, **inputs)

        if plan.returns_balance_term:
            balance_terms.append(state[-1])
            state = shown(state[:-1])
        if plan.side_outputs is not None:
            maps, balance_term = plan.side_outputs.take()
            all_maps += maps
            balance_terms.append(balance_term)
        if options.keeps_streams:
            all_streams.append(state)

    return LayerOutputs(
        state=state,
        streams=tuple(all_streams) if options.keeps_streams else None,
        maps=tuple(all_maps) if options.keeps_maps else None,
        hidden_states=hidden_states,
        balance_term=sum_of_terms(balance_terms) if options.keeps_balance_term else None,
    )


def _within_wrappers(outer: nn.Module) -> nn.Module | None:
    """Returns our layer, or None if a module of the user's has taken its place."""
    if hasattr(type(outer), "pre_norms"):
        return outer
    return next((module for module in outer.modules() if hasattr(type(module), "pre_norms")), None)


def _with_hidden_state(given: Shown, hidden_state_of: Callable[[State], Tensor]) -> tuple[Shown, Tensor]:
    """Returns the same state, and its hidden state `[batch, seq, C]`.

    The streams are made to depend on their mean, whose gradient is then that of a change to every stream.
    """
    state = as_state(given)
    if len(state) > 1 or hidden_state_of is not mean_of_streams or not state[0].requires_grad:
        return given, hidden_state_of(state)
    mean = state[0].mean(-2)
    hidden_state = mean.view_as(mean)
    return state[0] + (hidden_state - mean).unsqueeze(-2), hidden_state
