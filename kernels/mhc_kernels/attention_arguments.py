"""Defines the inputs and outputs of the two launches of attention residuals.

There are L sources of width C, and Q queries. The sources are those in the stack, then the blocks, and last the running
sum. An input that does not apply is None or an empty list, and an output that does not apply is empty.

A token's *statistics* `[3 + 2L, Q]` are all that the backward pass needs beside the inputs. Their rows are the highest
score, the reciprocal of the softmax's denominator, the mixture's 1 / rms, and then each source's score and 1 / rms.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# These index the rows of the statistics. Source j has the rows SCORE + 2j and INVERSE_RMS + 2j.
HIGHEST, RECIPROCAL, MIXTURE_INVERSE_RMS, SCORE, INVERSE_RMS = range(5)

MAX_BLOCK_SLOTS = 128  # Each slot takes three pointers, and a GPU kernel's arguments must fit in 4 KB.
_USUAL_BLOCK_SLOTS = 8


class AttentionSettings(NamedTuple):
    """The constants of one attention residual."""

    eps: float = 1e-6  # Added to each source's mean square.
    norm_eps: float = 1e-6  # Added to the mean square of each query's mixture, if that is normalised.
    scale: float = 1.0  # The factor on the scores.
    normalises_values: bool = False  # Whether the normalised sources are mixed, and not the sources themselves.


class AttendInputs(NamedTuple):
    """The forward launch adds the last branch's output to the running sum, and gives each query's branch input."""

    running: Tensor  # [..., C]
    branch_output: Tensor | None  # [..., C]
    stack: Tensor | None  # [..., depth, C]
    blocks: list[Tensor]  # Each [..., C], in the stack's dtype.
    queries: Tensor  # [Q, C] in float32, or [C] for one.
    norm_weights: list[Tensor]  # One [C] for each query, in one dtype.
    sum_dtype: torch.dtype
    input_dtype: torch.dtype
    settings: AttentionSettings


class AttendOutputs(NamedTuple):
    branch_inputs: list[Tensor]  # One [..., C] for each query.
    new_running: Tensor  # [..., C], if there is a branch output.
    statistics: Tensor  # [..., 3 + 2L, Q], in float32.


class AttendBackwardInputs(NamedTuple):
    """The later gradients are those that later sublayers have given the sources. This launch adds its own to them."""

    running: Tensor  # The running sum, after the branch's output was added.
    stack: Tensor | None
    blocks: list[Tensor]
    queries: Tensor
    norm_weights: list[Tensor]
    statistics: Tensor
    d_inputs: list[Tensor]
    later_d_running: Tensor | None
    later_d_stack: Tensor | None  # Either the stack and all the blocks have a later gradient, or none does.
    later_d_blocks: list[Tensor]
    running_dtype: torch.dtype  # The running sum's dtype before the branch's output was added.
    output_dtype: torch.dtype
    settings: AttentionSettings


class AttendGradients(NamedTuple):
    """The gradients of the inputs, each in the shape and dtype of its input."""

    d_running: Tensor
    d_output: Tensor  # This is `d_running` in the branch output's dtype, or empty if the two dtypes are the same.
    d_stack: Tensor
    d_blocks: list[Tensor]
    d_queries: Tensor
    d_norm_weights: list[Tensor]


def count_sources(inputs: AttendInputs | AttendBackwardInputs) -> int:
    return (0 if inputs.stack is None else inputs.stack.shape[-2]) + len(inputs.blocks) + 1


def like_finished(inputs: AttendInputs | AttendBackwardInputs, stand_in: Tensor) -> Tensor:
    """Returns a tensor in the dtype of the finished sources, which is `stand_in` if there are none."""
    return inputs.blocks[0] if inputs.blocks else stand_in if inputs.stack is None else inputs.stack


def count_queries(queries: Tensor) -> int:
    return queries.shape[0] if queries.ndim == 2 else 1


def count_block_slots(blocks: int, has_stack: bool) -> int:
    """Returns the number of blocks that a GPU kernel is built to take. One build serves all up to the paper's eight."""
    slots = 1 if has_stack and blocks <= 1 else _USUAL_BLOCK_SLOTS
    while slots < blocks:
        slots *= 4
    return slots
