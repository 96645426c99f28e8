"""Transformers' outputs, with more fields at the end.

`hc_streams`: with `output_hc_streams=True`, `[batch, seq, n, C]` before the first layer and after each one.
`hc_maps`: with `output_hc_maps=True`, one `StreamMaps` for each sublayer. Layer l has 2l and 2l + 1.
`mtp_loss`: that of multi-token prediction, without its weight, in training or with `output_mtp_loss=True`.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_outputs import (
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)
from transformers.utils.generic import ModelOutput

from .connections.protocol import StreamMaps


@dataclass
class MHCModelOutput(MoeModelOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


@dataclass
class MHCCausalLMOutput(MoeCausalLMOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None
    mtp_loss: Tensor | None = None


@dataclass
class MHCSequenceClassifierOutput(SequenceClassifierOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


@dataclass
class MHCTokenClassifierOutput(TokenClassifierOutput):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


@dataclass
class MHCQuestionAnsweringOutput(QuestionAnsweringModelOutput):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None


OUTPUTS = {
    "AutoModel": MHCModelOutput,
    "AutoModelForCausalLM": MHCCausalLMOutput,
    "AutoModelForSequenceClassification": MHCSequenceClassifierOutput,
    "AutoModelForTokenClassification": MHCTokenClassifierOutput,
    "AutoModelForQuestionAnswering": MHCQuestionAnsweringOutput,
}


def list_for_means(config: PreTrainedConfig, kwargs: dict[str, Any]) -> list[Tensor] | None:
    """For the layers to fill, if hidden states are asked for."""
    asked = kwargs.get("output_hidden_states")
    return [] if (config.output_hidden_states if asked is None else asked) else None


def averaged_hidden_states(output: ModelOutput, means: list[Tensor] | None) -> dict[str, Any]:
    """Transformers records the layers' streams, but tools that read `hidden_states` expect `[batch, seq, C]`.

    `means` are those of the last layers' inputs: of all through which a gradient flows.
    """
    fields = dict(output.items())
    if states := fields.get("hidden_states"):
        known = [*[None] * len(states), *(means or ()), None][-len(states) :]
        fields["hidden_states"] = tuple(
            _hidden_state(x, mean, is_first=not index)
            for index, (x, mean) in enumerate(zip(states, known, strict=True))
        )
    return fields


def _hidden_state(recorded: Tensor | None, mean: Tensor | None, is_first: bool) -> Tensor | None:
    if recorded is None or (recorded.ndim < 4 and (is_first or mean is None)):  # The embeddings, or the final norm's.
        return recorded
    return recorded.mean(-2) if mean is None else mean
