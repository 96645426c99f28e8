import os

import numpy as np
import pytest
import torch


@pytest.fixture(autouse=True)
def _poison_fresh_memory():
    """Fills every `torch.empty` with NaN, so that an unwritten or unmasked lane shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(autouse=True)
def _round_like_a_gpu(monkeypatch):
    """Triton's interpreter truncates to bf16. The kernels do nothing else in bf16, so only the cast needs fixing."""
    if not os.environ.get("TRITON_INTERPRET"):
        return
    try:
        from triton.language import bfloat16
        from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
    except ImportError:
        return
    truncating = InterpreterBuilder.cast_impl

    def rounding(builder, source, target):
        if target.scalar != bfloat16:
            return truncating(builder, source, target)
        return TensorHandle(torch.tensor(source.data).bfloat16().view(torch.int16).numpy().view(np.uint16), bfloat16)

    monkeypatch.setattr(InterpreterBuilder, "cast_impl", rounding)
