"""What attention residuals move and keep, as `benchmarks/attention_residuals.py` counts it."""

from functools import partial

import pytest

from attention_residuals import Size, kept_activations, ours, traffic, transformers_module
from support.kernel_cases import ON_GPU, needs_triton


@needs_triton
@pytest.mark.skipif(ON_GPU, reason="The interpreter counts")
def test_a_sublayer_reads_each_source_once_each_way_and_autograd_adds_nothing():
    sources = 2
    moved = traffic(partial(ours, backend="triton", as_inkling=False), Size(tokens=1, width=16, sources=sources))
    forward, backward = sources + 1, 1 + 3 * sources  # Backward reads each source's later gradient, and writes its own.
    assert moved.from_memory == forward + backward


def test_it_keeps_a_small_part_of_what_transformers_module_does():
    pytest.importorskip("transformers.models.inkling2")
    size = Size(tokens=4, width=24, sources=3)
    assert kept_activations(partial(ours, backend="cpu"), size) == (3 + 2 * 3) / 24
    assert kept_activations(transformers_module, size) > 2 * 3
