"""Defines the inputs and outputs of the cross-entropy's launch. V is the size of the vocabulary."""

from typing import NamedTuple

from torch import Tensor


class CrossEntropyInputs(NamedTuple):
    logits: Tensor  # [..., V]
    targets: Tensor  # [...], in int64. A token with a negative target is not scored.


class CrossEntropyOutputs(NamedTuple):
    log_sums: Tensor  # [...], in float32: the logsumexp of each token's logits.
    d_logits: Tensor  # [..., V], in the logits' dtype: the gradient of the summed loss.
