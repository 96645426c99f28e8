"""Transformers' outputs, with more fields at the end.

`hc_streams`: with `output_hc_streams=True`, `[batch, seq, n, C]` before the first layer and after each one.
`hc_maps`: with `output_hc_maps=True`, one `StreamMaps` for each sublayer. Layer l has 2l and 2l + 1.
`mtp_loss`: that of multi-token prediction, without its weight, in training or with `output_mtp_loss=True`.
`mtp_inputs`, `balance_term`: what the head or the drafter asks of the decoder, with `output_` before the name.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from transformers.modeling_outputs import (
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
    QuestionAnsweringModelOutput,
    SequenceClassifierOutputWithPast,
    TokenClassifierOutput,
)

from .connections.protocol import State, StreamMaps


class MtpInputs(NamedTuple):
    """The tensors that the multi-token prediction blocks take from a pass of the decoder."""

    embeddings: Tensor
    state: State  # After the last layer.
    hidden: Tensor  # After the final norm.
    position_embeddings: tuple[Tensor, Tensor]


@dataclass
class MHCModelOutput(MoeModelOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None
    mtp_inputs: MtpInputs | None = None
    balance_term: Tensor | None = None


@dataclass
class MHCCausalLMOutput(MoeCausalLMOutputWithPast):
    hc_streams: tuple[Tensor, ...] | None = None
    hc_maps: tuple[StreamMaps, ...] | None = None
    mtp_loss: Tensor | None = None
    mtp_inputs: MtpInputs | None = None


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


TASK_OUTPUTS = {
    "AutoModelForSequenceClassification": MHCSequenceClassifierOutput,
    "AutoModelForTokenClassification": MHCTokenClassifierOutput,
    "AutoModelForQuestionAnswering": MHCQuestionAnsweringOutput,
}
