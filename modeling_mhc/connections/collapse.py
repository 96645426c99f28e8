"""Expands one hidden state `[..., C]` to streams `[..., n, C]`, and collapses them after the last layer."""

import math

import torch
from torch import Tensor, nn

from mhc_configuration import MHCDeepseekV3Config
from mhc_kernels import reference

from ..precision import FullPrecisionModule, full_precision_parameter
from .protocol import Connection, Shown, State, as_state


def expand_streams(hidden_states: Tensor, num_streams: int = 4) -> Tensor:
    """Turns one hidden state into n equal streams, before the first connection.

    Args:
        hidden_states: A tensor `[..., C]`, such as the embeddings.
        num_streams: n, the number of streams.

    Returns:
        A view `[..., n, C]`. Nothing is copied.
    """
    if num_streams < 1:
        raise ValueError(f"num_streams must be at least 1; got {num_streams}.")
    return hidden_states.unsqueeze(-2).expand(*hidden_states.shape[:-1], num_streams, -1)


def collapse_streams(streams: Tensor) -> Tensor:
    """Turns the streams into one hidden state, after the last connection.

    Args:
        streams: The residual streams, `[..., n, C]`.

    Returns:
        Their mean, `[..., C]`.
    """
    if (n := streams.shape[-2]) == 1:
        return streams.squeeze(-2)
    # Sum and then divide, since the backward pass of `mean` would divide each stream's copy of the gradient.
    return (streams.sum(-2, dtype=torch.promote_types(streams.dtype, torch.float32)) / n).to(streams.dtype)


def mean_of_streams(state: State) -> Tensor:
    return collapse_streams(state[0])


class PlainCollapse(nn.Module):
    """Returns the kind's own hidden state, which for streams is their mean."""

    def __init__(self, kind: type[Connection]) -> None:
        super().__init__()
        self.kind = kind

    def forward(self, state: Shown) -> Tensor:
        return self.kind.hidden(as_state(state))


class LearnedCollapse(FullPrecisionModule):
    """A connection's read on its own, with the parameters of Transformers' `DeepseekV4HyperHead`."""

    def __init__(self, config: MHCDeepseekV3Config) -> None:
        super().__init__()
        self.eps, self.norm_eps, self.scale_init = config.hc_eps, config.rms_norm_eps, config.hc_scale_init
        self.hc_fn = full_precision_parameter(config.hc_mult, config.hc_mult * config.hidden_size)
        self.hc_base = full_precision_parameter(config.hc_mult)
        self.hc_scale = full_precision_parameter(1)

    def initial_values(self, exact: bool = False) -> dict[str, Tensor]:
        # sigmoid(-log(n - 1)) = 1 / n, so the head starts as the mean, which also preserves a trained model's function.
        return {
            "hc_fn": torch.zeros_like(self.hc_fn),
            "hc_base": torch.full_like(self.hc_base, -math.log(len(self.hc_base) - 1)),
            "hc_scale": torch.full_like(self.hc_scale, self.scale_init),
        }

    def forward(self, streams: Tensor) -> Tensor:
        x = reference.widen(streams)
        logits = self.hc_scale * reference.project(x, self.hc_fn, self.norm_eps) + self.hc_base
        return reference.read(x, reference.sigmoid(logits) + self.eps).to(streams.dtype)
