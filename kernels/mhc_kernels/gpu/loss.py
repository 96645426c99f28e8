"""The cross-entropy, with one program for each token. It reads the logits twice, and writes their gradient once."""

from functools import cache

import torch
import triton
import triton.language as tl

from ..loss_arguments import CrossEntropyInputs, CrossEntropyOutputs
from .starter import Starter
from .tuning import Form, Tiling


@triton.jit(do_not_specialize=["tokens"])
def cross_entropy_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    log_sums: tl.tensor,
    d_logits: tl.tensor,
    tokens: tl.tensor,
    V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    token = tl.cast(tl.program_id(0), tl.int64)
    # Each lane keeps its own maximum, so the loop needs no reduction across threads. It starts finite, since -inf -
    # -inf is NaN.
    peaks, sums = tl.full([BLOCK_C], -3e38, tl.float32), tl.zeros([BLOCK_C], tl.float32)
    for first in range(0, V, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        values = tl.load(logits + token * V + column, column < V, other=-float("inf")).to(tl.float32)
        higher = tl.maximum(peaks, values)
        sums = sums * tl.exp(peaks - higher) + tl.exp(values - higher)
        peaks = higher
    peak = tl.max(peaks)
    total = tl.sum(sums * tl.exp(peaks - peak))
    tl.store(log_sums + token, peak + tl.log(total))

    target = tl.load(targets + token)
    factor = tl.where(target >= 0, 1 / total, 0.0)
    for first in range(0, V, BLOCK_C):
        column = first + tl.arange(0, BLOCK_C)
        values = tl.load(logits + token * V + column, column < V, other=-float("inf")).to(tl.float32)
        gradient = tl.exp(values - peak) * factor - tl.where(column == target, 1.0, 0.0)
        tl.store(d_logits + token * V + column, gradient.to(d_logits.dtype.element_ty), column < V)


class _LossStarter(Starter):
    def tilings(self, form: Form) -> list[Tiling]:
        return [Tiling(tokens=1, columns=4096, warps=8, stages=1)]


@cache
def _loss_starter(device: torch.device, vocabulary: int) -> Starter:
    """Returns the starter for one device, since a build belongs to its device."""
    return _LossStarter({"V": vocabulary})


def cross_entropy(inputs: CrossEntropyInputs, outputs: CrossEntropyOutputs) -> None:
    starter = _loss_starter(inputs.logits.device, inputs.logits.shape[-1])
    with torch.cuda.device(inputs.logits.get_device()):
        starter.start(
            Form(cross_entropy_kernel),
            lambda tokens, options: (tokens, 1, 1),
            inputs.targets.numel(),
            inputs._asdict() | outputs._asdict(),
        )
