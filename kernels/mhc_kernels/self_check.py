"""Compares a fused backend with the float64 reference on the user's own device, before it is trusted."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import ops
from .autograd import Read, Write, has_fused_gate, is_fused, step, write_back
from .reference import FREE, MapSource, Norm, Settings, Weights, count_rows

Errors = dict[str, float]  # Relative errors, by the name of the result.

_TOKENS = 37  # More than one block, and not a whole number of them.
_TRAINING_ELEMENTS = 2**23  # Enough for each program that loops over tokens to do so.
_INTERPRETED_ELEMENTS = 2**13
_SETTINGS = Settings(iters=20, eps=1e-6, norm_eps=1e-6)
# Wide enough for any sound order of summation. A wrong kernel, or TF32 in place of float32, is further off.
_TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2e-2, torch.float16: 5e-3}
_PAUSES = (0.5, 2, 5)  # Seconds before each further try.


def find_disagreement(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    n: int,
    width: int,
    settings: Settings | None = None,
    branch_dtype: torch.dtype | None = None,
    elements: int = _TRAINING_ELEMENTS,
) -> str | None:
    """Says what went wrong, if anything. The settings and dtypes are compiled in, so pass those that will run."""
    if settings is not None and not has_fused_gate(settings, n):
        settings = None

    def measure() -> Errors:
        is_interpreted = getattr(ops.launcher(backend), "INTERPRETED", False)
        if device.type == "cuda" and not is_interpreted:
            tuned = settings or _SETTINGS
            _tune(backend, device, dtype, n, width, gate=tuned.gate, is_delayed=tuned.is_delayed)
        size = min(elements, _INTERPRETED_ELEMENTS) if is_interpreted else elements
        return relative_errors(
            backend, device, dtype, n, width, elements=size, settings=settings, branch_dtype=branch_dtype
        )

    # A new thread is free of the caller's grad mode, autocast, checkpointing hooks and tracing.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_despite_the_disk, measure).result()
        except (torch.OutOfMemoryError, OSError):
            raise  # They say nothing about the kernels.
        except Exception as error:  # The compiler and the driver raise many types, and each means "do not use".
            return f"its self-check raised {type(error).__name__}: {error}"
    tolerance = max(_TOLERANCES[dtype], _TOLERANCES[branch_dtype or dtype])
    for name, error_size in errors.items():
        if not error_size <= tolerance:
            return f"in its self-check the {name} was off by a relative {error_size:.1e}"
    return None


@cache
def _tune(
    backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int, *, gate: int, is_delayed: bool
) -> None:
    """Tunes before the first check and never after, so that what was checked is what runs."""
    ops.launcher(backend).tune(device, dtype, n, width, gate=gate, is_delayed=is_delayed)


def _despite_the_disk(measure: Callable[[], Errors]) -> Errors:
    """A compiler's cache on a network disk fails now and then, when many processes write to it."""
    for pause in _PAUSES:
        with suppress(OSError):
            return measure()
        time.sleep(pause)
    try:
        return measure()
    except OSError as error:
        raise OSError(
            f"mHC's kernels could not be built ({error}). Set TRITON_CACHE_DIR to a folder on a local disk, "
            "or MHC_BACKEND to reference."
        ) from error


class _Inputs(NamedTuple):
    """The tensors whose gradients are checked."""

    streams: Tensor
    fn: Tensor
    base: Tensor
    scale: Tensor
    norm_weight: Tensor


def _connections(backend: str, inputs: _Inputs, settings: Settings, branch_dtype: torch.dtype | None) -> Tensor:
    """Runs every form of a step, and then maps from PyTorch. No product is torch's, which TF32 would lower."""
    streams, base = inputs.streams, inputs.base
    dtype, n = streams.dtype, streams.shape[-2]
    weights = Weights(inputs.fn, base, inputs.scale, settings)
    norm = Norm(inputs.norm_weight, eps=1e-6, dtype=branch_dtype or dtype)

    def own_maps(x: Tensor, _: object) -> Tensor:
        return x[..., 0, :1].to(base).tanh() + torch.linspace(-1, 1, n * (n + 2), device=x.device).to(base)

    def identity_branch(read: Read) -> Write:
        return Write(read.mixed, read.branch_input.to(branch_dtype or dtype), read.maps)

    def two_in_a_row(second: MapSource, norm: Norm | None) -> Tensor:
        read_maps = own_maps(streams, None) if settings.is_delayed else None
        write = identity_branch(step(backend, streams, weights, norm, read_maps))
        last = write if is_fused(backend, second, n) else write_back(backend, write, dtype)
        read_maps = write.maps if settings.is_delayed and second is weights else None
        write = identity_branch(step(backend, last, second, norm, read_maps))
        return write_back(backend, write, dtype).to(base.dtype)

    return two_in_a_row(weights, norm) + two_in_a_row(weights, None) + two_in_a_row(own_maps, None)


def _results(connections: Callable[[_Inputs], Tensor], inputs: _Inputs, upstream: Tensor) -> dict[str, Tensor]:
    """Gives the output and each gradient, under the names that a failure reports."""
    leaves = _Inputs(*(tensor.detach().requires_grad_() for tensor in inputs))
    output = connections(leaves)
    # Backward stays on this thread: the device's autograd thread may be the caller, waiting for us.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = _Inputs(*torch.autograd.grad(output, leaves, upstream.to(output)))
    return {
        "output": output.detach(),
        "streams' gradient": gradients.streams,
        "fn's gradient": gradients.fn,
        "base's gradient": gradients.base,
        "scale's gradient": gradients.scale,
        "norm weight's gradient": gradients.norm_weight,
    }


def relative_errors(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    n: int,
    width: int,
    *,
    elements: int,
    settings: Settings | None = None,
    branch_dtype: torch.dtype | None = None,
) -> Errors:
    """The backend takes many copies of a few tokens: it meets a training size, and the reference stays quick."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    settings = settings or _SETTINGS
    rows, copies = count_rows(n, settings.gate), max(1, elements // (_TOKENS * n * width))
    streams, noise = random(2, _TOKENS, n, width)
    upstream = (streams + noise).to(dtype)  # With noise alone, the sums over tokens could cancel to nothing.
    fn = random(n + 2, width) if settings.gate == FREE else random(rows, n * width)
    inputs = _Inputs(
        streams=streams.to(dtype),
        fn=fn / fn.shape[1] ** 0.5,
        base=random(rows),
        scale=torch.tensor([0.5, 1.0, 2.0]) / (8 if settings.gate == FREE else 1),
        norm_weight=(1 + random(width) / 4).to(branch_dtype or dtype),
    )

    plain = partial(_connections, "reference", settings=settings, branch_dtype=None)
    expected = _results(plain, _Inputs(*(tensor.double() for tensor in inputs)), upstream.double())
    for name in expected.keys() - {"output", "streams' gradient"}:  # A weight's gradient is a sum over the copies.
        expected[name] = copies * expected[name]
    expected["decoded token"] = expected["output"][:1]

    fused = partial(_connections, backend, settings=settings, branch_dtype=branch_dtype)
    inputs = _Inputs(*(tensor.to(device) for tensor in inputs))
    repeated = inputs._replace(streams=inputs.streams.repeat(copies, 1, 1, 1))
    actual = _results(fused, repeated, upstream.to(device).repeat(copies, 1, 1, 1))
    with torch.no_grad():
        actual["decoded token"] = fused(inputs._replace(streams=inputs.streams[:1]))
    return {name: _worst_error(actual[name], expected[name].to(device, torch.float32)) for name in expected}


def _worst_error(copies: Tensor, expected: Tensor) -> float:
    """Goes by the worst copy, so that a fault in a few tokens is not lost among the others."""
    return float((copies - expected).view(-1, expected.numel()).norm(dim=1).max() / expected.norm())
