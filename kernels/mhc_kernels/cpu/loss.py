"""The cross-entropy of the tokens `start` to `stop`. A token's logits stay in cache over its three passes."""

import math

from ..loss_arguments import CrossEntropyInputs, CrossEntropyOutputs
from .functions import exponential
from .gates import Slots
from .jit import inline_helper, kernel
from .memory import View, arrays, prefer_huge_pages, view
from .running import run_kernel, split_tokens
from .simd import LANES, Array, Edge, Vector, largest, load, maximum, padded_with, splat, store, total

_SUMMED_AT_ONCE = 1024  # One long float32 sum would round away the many unlikely tokens of a large vocabulary.


@inline_helper
def _logits_from(logits: Array, token: int, c: int, edge: Edge) -> Vector:
    return padded_with(load(logits, (token, c), edge), logits.shape[1] - c, -math.inf)


@kernel
def cross_entropy_of_tokens(start: int, stop: int, slots: Slots, edge: Edge, views: tuple[View, ...]) -> None:
    logits, targets, log_sums, d_logits = arrays(views)
    vocabulary = logits.shape[1]
    for token in range(start, stop):
        peaks, sums, target = splat(-math.inf), splat(0), targets[token]
        for c in range(0, vocabulary, LANES):
            peaks = maximum(peaks, _logits_from(logits, token, c, edge))
        peak = largest(peaks)
        for first in range(0, vocabulary, _SUMMED_AT_ONCE):
            part = splat(0)
            for c in range(first, min(first + _SUMMED_AT_ONCE, vocabulary), LANES):
                part += exponential(_logits_from(logits, token, c, edge) - peak)
            sums += part
        log_sums[token] = peak + math.log(total(sums))

        factor = splat((target >= 0) / total(sums))
        for c in range(0, vocabulary, LANES):
            store(d_logits, (token, c), edge, exponential(load(logits, (token, c), edge) - peak) * factor)
        if 0 <= target < vocabulary:  # An edge of target + 1 limits the load and the store to one element.
            probability = exponential(load(logits, (token, target), target + 1) - peak) * factor
            store(d_logits, (token, target), target + 1, probability - 1)


def cross_entropy(inputs: CrossEntropyInputs, outputs: CrossEntropyOutputs) -> None:
    tokens, _, vocabulary, _ = sizes = split_tokens(inputs.logits.unsqueeze(-2))
    prefer_huge_pages(outputs.d_logits)
    tensors = (
        view(inputs.logits, tokens, vocabulary),
        view(inputs.targets, tokens),
        view(outputs.log_sums, tokens),
        view(outputs.d_logits, tokens, vocabulary),
    )
    run_kernel(cross_entropy_of_tokens, sizes, tensors)
