"""Compares a fused path with the float64 reference on the user's own device, before `auto` trusts it."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from . import fused, reference
from .steps import prepare, read_with, write_back

_TOKENS = 37  # More than one block, and not a whole number of them.
_SETTINGS = reference.Settings(iters=20, eps=1e-6, norm_eps=1e-6)
_RESULTS = ("output", "streams' gradient", "fn's gradient", "base's gradient", "scale's gradient")
# Wide enough for any sound order of summation. A wrong kernel, or TF32 in place of float32, is further off.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 5e-3}


def find_disagreement(backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int) -> str | None:
    """What went wrong, or None."""
    # A new thread is free of the caller's grad mode, autocast, checkpointing hooks and tracing.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_relative_errors, backend, device, dtype, n, width).result()
        except Exception as error:  # The compiler and the driver raise many types, and each means "do not use".
            return f"its self-check raised {type(error).__name__}: {error}"
    for name, error_size in zip(_RESULTS, errors, strict=True):
        if not error_size <= _TOLERANCES[dtype]:
            return f"in its self-check the {name} was off by a relative {error_size:.1e}"
    return None


def _relative_errors(backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int) -> list[float]:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    rows = n * (n + 2)
    streams, upstream = random(2, _TOKENS, n, width).to(dtype)
    inputs = streams, random(rows, n * width) / (n * width) ** 0.5, random(rows), torch.tensor([0.5, 1.0, 2.0])

    def run(path: str, tensors: list[Tensor]) -> list[Tensor]:
        x, fn, base, scale = leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        connect = reference.connect if path == "reference" else partial(fused.connect, path)
        output, _ = connect(x, lambda hidden: hidden, fn, base, scale, _SETTINGS)
        # Then a second connection, with the launches that the other kinds use.
        x, hidden, maps = read_with(path, prepare(path, output), lambda x, project: project(x, fn, 1e-6).tanh() + base)
        output = write_back(path, x, hidden, maps, output.dtype)
        # Backward stays on this thread: the device's autograd thread may be the caller, waiting for us.
        with torch.autograd.set_multithreading_enabled(False):
            gradients = torch.autograd.grad(output, leaves, upstream.to(output))
        return [result.detach().cpu().double() for result in (output, *gradients)]

    expected = run("reference", [tensor.double() for tensor in inputs])
    actual = run(backend, [tensor.to(device) for tensor in inputs])
    return [float((got - want).norm() / want.norm()) for got, want in zip(actual, expected, strict=True)]
