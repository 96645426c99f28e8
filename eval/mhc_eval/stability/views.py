"""Extracts what can be shown of a connection that lacks the paper's three maps, ours or Transformers' own."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_kernels.attention.reference import attention_weights
from mhc_kernels.attention_arguments import AttentionSettings
from mhc_kernels.gated.reference import GatedWeights
from mhc_kernels.reference import widen
from modeling_mhc.connections.protocol import State
from modeling_mhc.connections.released import design_of
from modeling_mhc.connections.rivals.depth_attention import ATTENTION_TITLE
from modeling_mhc.connections.rivals.gated import GatedConnection, gates_by_stream
from modeling_mhc.hf_compat import norm_eps


class View(NamedTuple):
    hidden: Tensor  # `[batch, seq, C]`
    streams: Tensor | None  # `[batch, seq, n, C]`
    weights: dict[str, Tensor]  # By title, each `[batch, seq, k]`.


def view_of(connection: Any, state: State) -> View:
    match design_of(connection):
        case "gated":
            return _of_gated_residual(connection, state[0].unflatten(-1, (connection.hc_count, -1)))
        case "attention":
            return _of_attention_residual(connection, [*state[0].unbind(-2), *state[1:]])
    with torch.autocast(state[0].device.type, state[0].dtype, enabled=state[0].itemsize == 2):
        weights = connection.weights_of(state)
    return View(connection.hidden(state), state[0] if isinstance(connection, GatedConnection) else None, weights)


def _of_gated_residual(connection: Any, streams: Tensor) -> View:
    """Returns the gates of Qwen's connection. Its linear layers are called, since LoRA may have wrapped them."""
    norm = connection.hc_norm
    projections = connection.input_mix_weight_down, connection.input_mix_weight_up, connection.block_inject_weight
    weights = GatedWeights(norm.weight, *projections, norm_eps(norm))
    return View(widen(streams).mean(-2), streams, gates_by_stream(streams, weights))


def _of_attention_residual(connection: Any, sources: list[Tensor]) -> View:
    """Returns the attention to each source. The three queries of a full-attention layer are averaged."""
    width = sources[0].shape[-1]
    settings = AttentionSettings(norm_eps(connection.norm), scale=width**-0.5)
    shares = [attention_weights(sources, query, settings) for query in connection.query.view(-1, width)]
    return View(torch.stack([*map(widen, sources)]).sum(0), None, {ATTENTION_TITLE: torch.stack(shares).mean(0)})
