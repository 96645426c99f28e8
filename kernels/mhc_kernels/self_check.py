"""Compares a fused backend with the float64 reference on the user's own device, before it is trusted."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial

import torch
from torch import Tensor

from . import ops
from .autograd import Write, has_fused_gate, is_fused, step, write_back
from .reference import FREE, MapSource, Norm, Settings, Weights, count_rows

_TOKENS = 37  # More than one block, and not a whole number of them.
_TRAINING_ELEMENTS = 2**23  # Enough for each program that loops over tokens to do so.
_INTERPRETED_ELEMENTS = 2**13
_SETTINGS = Settings(iters=20, eps=1e-6, norm_eps=1e-6)
_RESULTS = (
    "output",
    "streams' gradient",
    *(f"{name}'s gradient" for name in ("fn", "base", "scale", "gain")),
    "decoded token",
)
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
    """What went wrong, or None. The settings and both dtypes are compiled in, so they must be those that will run."""
    if settings is not None and not has_fused_gate(settings, n):
        settings = None

    def measure() -> list[float]:
        is_interpreted = getattr(ops.launcher(backend), "INTERPRETED", False)
        if device.type == "cuda" and not is_interpreted:
            _tune(backend, device, dtype, n, width, (settings or _SETTINGS).gate, (settings or _SETTINGS).is_delayed)
        size = min(elements, _INTERPRETED_ELEMENTS) if is_interpreted else elements
        return relative_errors(backend, device, dtype, n, width, size, settings, branch_dtype)

    # A new thread is free of the caller's grad mode, autocast, checkpointing hooks and tracing.
    with ThreadPoolExecutor(1) as pool:
        try:
            errors = pool.submit(_despite_the_disk, measure).result()
        except (torch.OutOfMemoryError, OSError):
            raise  # They say nothing about the kernels.
        except Exception as error:  # The compiler and the driver raise many types, and each means "do not use".
            return f"its self-check raised {type(error).__name__}: {error}"
    tolerance = max(_TOLERANCES[dtype], _TOLERANCES[branch_dtype or dtype])
    for name, error_size in zip(_RESULTS, errors, strict=True):
        if not error_size <= tolerance:
            return f"in its self-check the {name} was off by a relative {error_size:.1e}"
    return None


@cache
def _tune(
    backend: str, device: torch.device, dtype: torch.dtype, n: int, width: int, gate: int, is_delayed: bool
) -> None:
    """Before the first check and never after, so that what was checked is what runs."""
    ops.launcher(backend).tune(device, dtype, n, width, gate, is_delayed)


def _despite_the_disk(measure: Callable[[], list[float]]) -> list[float]:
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


def _connections(
    backend: str,
    settings: Settings,
    branch_dtype: torch.dtype | None,
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor,
) -> Tensor:
    """Every form of a step, and then maps from PyTorch. No product is torch's, which TF32 would lower."""
    dtype, n, weights = streams.dtype, streams.shape[-2], Weights(fn, base, scale, settings)
    norm = Norm(gain, 1e-6, branch_dtype or dtype)

    def own_maps(x: Tensor, _: object) -> Tensor:
        return x[..., 0, :1].to(base).tanh() + torch.linspace(-1, 1, n * (n + 2), device=x.device).to(base)

    def two_in_a_row(second: MapSource, norm: Norm | None) -> Tensor:
        first = own_maps(streams, None) if settings.is_delayed else None
        mixed, hidden, maps = step(backend, streams, weights, norm, first)
        write = Write(mixed, hidden.to(branch_dtype or dtype), maps)
        last = write if is_fused(backend, second, n) else write_back(backend, write, dtype)
        mixed, hidden, maps = step(
            backend, last, second, norm, maps if settings.is_delayed and second is weights else None
        )
        return write_back(backend, Write(mixed, hidden.to(branch_dtype or dtype), maps), dtype).to(base.dtype)

    return two_in_a_row(weights, norm) + two_in_a_row(weights, None) + two_in_a_row(own_maps, None)


def _with_gradients(connections: Callable[..., Tensor], inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = connections(*leaves)
    # Backward stays on this thread: the device's autograd thread may be the caller, waiting for us.
    with torch.autograd.set_multithreading_enabled(False):
        return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output))]


def relative_errors(
    backend: str,
    device: torch.device,
    dtype: torch.dtype,
    n: int,
    width: int,
    elements: int,
    settings: Settings | None = None,
    branch_dtype: torch.dtype | None = None,
) -> list[float]:
    """The backend takes many copies of a few tokens: it meets a training size, and the reference stays quick."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    settings = settings or _SETTINGS
    rows, copies = count_rows(n, settings.gate), max(1, elements // (_TOKENS * n * width))
    streams, noise = random(2, _TOKENS, n, width)
    streams, upstream = (
        streams.to(dtype),
        (streams + noise).to(dtype),
    )  # Or the sums over tokens could cancel to nothing.
    fn = random(n + 2, width) if settings.gate == FREE else random(rows, n * width)
    scale = torch.tensor([0.5, 1.0, 2.0]) / (8 if settings.gate == FREE else 1)
    weights = [fn / fn.shape[1] ** 0.5, random(rows), scale, (1 + random(width) / 4).to(branch_dtype or dtype)]
    fused = partial(_connections, backend, settings, branch_dtype)
    plain = partial(_connections, "reference", settings, None)
    exact = _with_gradients(plain, [tensor.double() for tensor in (streams, *weights)], upstream.double())
    expected = [*exact[:2], *(copies * gradient for gradient in exact[2:]), exact[0][:1]]

    streams, upstream = (tensor.to(device).repeat(copies, 1, 1, 1) for tensor in (streams, upstream))
    weights = [weight.to(device) for weight in weights]
    actual = _with_gradients(fused, [streams, *weights], upstream)
    with torch.no_grad():
        actual.append(fused(streams[0, :1], *weights))
    pairs = zip(actual, (tensor.to(device, torch.float32) for tensor in expected), strict=True)
    # By the worst copy, so that a fault in a few tokens is not lost among the others.
    return [float((got - want).view(-1, want.numel()).norm(dim=1).max() / want.norm()) for got, want in pairs]
