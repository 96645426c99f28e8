"""The one way into the kernels. It checks the arguments, `autograd.py` adds the gradients, and `ops.py` launches."""

import math
import operator
from typing import NamedTuple

import torch
from torch import Tensor

from .autograd import Write, is_fused, normalise, step, write_back
from .backends import FUSED_DTYPES, check_branch_dtype, choose_backend
from .recompute import RecomputationState
from .reference import FREE, Branch, MapMaker, MapSource, Norm, Projector, Settings, Weights, count_rows


def hyper_connect(
    streams: Tensor,
    branch: Branch,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    iters: int = 20,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    backend: str = "auto",
    *,
    sinkhorn_order: str = "columns_first",
    eps_placement: str = "everywhere",
    clamp_min: float | None = None,
    clamp_max: float | None = None,
) -> Tensor:
    """Runs `branch` inside one manifold-constrained hyper-connection: x' = H_res x + H_post^T branch(H_pre x).

    Args:
        streams: `[..., n, C]`, with any strides.
        branch: The sublayer with its own pre-norm, from `[..., C]` to `[..., C]`. It is called once.
        fn: The projection `[2n + n^2, nC]`, with rows ordered pre, post, comb.
        base: The logits' bias, `[2n + n^2]`.
        scale: The projection's weight in the logits of pre, post and comb, `[3]`.
        iters: Sinkhorn rounds.
        eps: Added to pre, to the softmax and to each of Sinkhorn's divisors.
        norm_eps: Added to the streams' mean square.
        backend: "auto", "reference", "cpu" or "triton". Only "auto" falls back, and it logs why.
        sinkhorn_order: Whether each round normalises H_res "columns_first" or "rows_first".
        eps_placement: "everywhere", or "divisors" to add `eps` to the divisors alone, the softmax's among them.
        clamp_min, clamp_max: Bounds on the logits of H_res.

    Returns:
        The new streams, in the shape and dtype of `streams`.
    """
    settings = checked_settings(iters, eps, norm_eps, sinkhorn_order, eps_placement, clamp_min, clamp_max)
    return connect(streams, branch, Weights(fn, base, scale, settings), backend)[0]


def connect(streams: Tensor, branch: Branch, source: MapSource, backend: str) -> tuple[Tensor, Tensor]:
    """The new streams, and the maps `[..., 2n + n^2]` that made them."""
    branch_input, carry, writer = read(streams, source, backend)
    _, maps = carry
    return writer(carry, branch(branch_input))[0], maps


class Writer(NamedTuple):
    """Finishes what one `read` began."""

    backend: str
    dtype: torch.dtype  # The streams'.
    recomputation: RecomputationState | None
    hands_on_maps: bool = False

    def __call__(self, carry: tuple[Tensor, ...], output: Tensor) -> tuple[Tensor, ...]:
        write = self.checked(carry, output)
        streams = (write_back if self.recomputation is None else self.recomputation.write_back)(
            self.backend, write, self.dtype
        )
        return (streams, write.maps) if self.hands_on_maps else (streams,)

    def checked(self, carry: tuple[Tensor, ...], output: Tensor) -> Write:
        mixed, maps = carry
        _check_output(output, mixed, self.dtype)
        if output.dtype != self.dtype:
            check_branch_dtype(self.backend, mixed.device, self.dtype, *_sizes(mixed), output.dtype)
        return Write(mixed, output, maps)


def read(
    streams: Tensor | tuple[Writer, tuple[Tensor, ...], Tensor],
    source: MapSource,
    backend: str,
    norm: Norm | None = None,
    recomputation: RecomputationState | None = None,
    read_maps: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...], Writer]:
    """Gives the branch's input `[..., C]`, the carry, and the writer that takes the carry and the branch's output.

    Args:
        streams: `[..., n, C]`, or a deferred write: the last read's writer and carry, and its branch's output.
        source: A gate's weights, or a function that computes the maps in PyTorch.
        norm: Applied to the branch's input.
        recomputation: The recomputation state. With one, the streams may not be kept for the backward pass.
        read_maps: For a delayed gate, the maps whose pre it reads with.
    """
    if isinstance(streams, Tensor):
        like, dtype = streams, streams.dtype
    else:
        writer, carry, output = streams
        (like, _), dtype = carry, writer.dtype
    _check_streams(like)
    source = _checked_weights(source, like) if isinstance(source, Weights) else _checked_maps(source, like)
    if norm is not None and (norm.gain.shape != like.shape[-1:] or norm.gain.device != like.device):
        raise ValueError(f"The norm's weight must be [{like.shape[-1]}] on {like.device}; got {list(norm.gain.shape)}.")
    settings = source.settings if isinstance(source, Weights) else None
    backend = choose_backend(_unless_exporting(backend), like.device, dtype, *_sizes(like), settings)
    if norm is not None and norm.dtype != dtype:
        check_branch_dtype(backend, like.device, dtype, *_sizes(like), norm.dtype)

    last: Tensor | Write
    if isinstance(streams, Tensor):
        last = streams
    else:
        fuses_write = writer.backend == backend and is_fused(backend, source, like.shape[-2])
        last = writer.checked(carry, output) if fuses_write else writer(carry, output)[0]
    result = (step if recomputation is None else recomputation.step)(backend, last, source, norm, read_maps)
    return (
        result.branch_input,
        (result.mixed, result.maps),
        Writer(backend, dtype, recomputation, read_maps is not None),
    )


def rms_norm(hidden: Tensor, norm: Norm, backend: str) -> Tensor:
    """Normalises `[..., C]` for a connection with no streams, as fast as a step does for one with them."""
    if hidden.device.type == "cpu" and backend != "triton" and hidden.dtype in FUSED_DTYPES:
        backend = choose_backend(
            _unless_exporting(backend), hidden.device, hidden.dtype, 1, operator.index(hidden.shape[-1])
        )
    return normalise(backend if hidden.dtype in FUSED_DTYPES else "reference", hidden, norm)


def _unless_exporting(backend: str) -> str:
    """An exported program must run without our kernels."""
    return "reference" if backend == "auto" and torch.compiler.is_exporting() else backend


def _sizes(streams: Tensor) -> tuple[int, int]:
    """`index` makes torch.compile treat both as constants."""
    return operator.index(streams.shape[-2]), operator.index(streams.shape[-1])


def checked_settings(
    iters: int,
    eps: float,
    norm_eps: float,
    sinkhorn_order: str,
    eps_placement: str,
    clamp_min: float | None,
    clamp_max: float | None,
) -> Settings:
    if not isinstance(iters, int) or iters < 1:
        raise ValueError(f"iters must be a whole number, at least 1; got {iters!r}.")
    if not (eps >= 0 and norm_eps >= 0):
        raise ValueError(f"eps and norm_eps must be at least 0; got {eps!r} and {norm_eps!r}.")
    if sinkhorn_order not in ("columns_first", "rows_first"):
        raise ValueError(f"sinkhorn_order must be columns_first or rows_first; got {sinkhorn_order!r}.")
    if eps_placement not in ("everywhere", "divisors"):
        raise ValueError(f"eps_placement must be everywhere or divisors; got {eps_placement!r}.")
    low = -math.inf if clamp_min is None else float(clamp_min)
    high = math.inf if clamp_max is None else float(clamp_max)
    if not low < high:
        raise ValueError(f"clamp_min must be below clamp_max; got {clamp_min!r} and {clamp_max!r}.")
    return Settings(
        iters=iters,
        eps=float(eps),
        norm_eps=float(norm_eps),
        rows_first=sinkhorn_order == "rows_first",
        eps_everywhere=eps_placement == "everywhere",
        clamp_min=low,
        clamp_max=high,
    )


def _check_streams(streams: Tensor) -> None:
    shape = streams.shape
    if len(shape) < 2 or shape[-2] == 0 or shape[-1] == 0:
        raise ValueError(f"streams must have shape [..., n, C] with n and C at least 1; got {list(shape)}.")
    if not streams.is_floating_point():
        raise ValueError(f"streams must be floating point; got {streams.dtype}.")


def _checked_maps(make_maps: MapMaker, streams: Tensor) -> MapMaker:
    def checked(x: Tensor, project: Projector) -> Tensor:
        n = streams.shape[-2]
        maps, expected = make_maps(x, project), (*streams.shape[:-2], n * (n + 2))
        if maps.shape != expected or maps.device != streams.device:
            raise ValueError(f"The maps must be {list(expected)} on {streams.device}; got {list(maps.shape)}.")
        return maps

    return checked


def _checked_weights(weights: Weights, streams: Tensor) -> Weights:
    fn, base, scale, settings = weights
    n, width, device = streams.shape[-2], streams.shape[-1], streams.device
    rows = count_rows(operator.index(n), settings.gate)
    fn_shape = (n + 2, width) if settings.gate == FREE else (rows, n * width)
    for name, tensor, expected in (("fn", fn, fn_shape), ("base", base, (rows,)), ("scale", scale, (3,))):
        if tensor.shape != expected:
            raise ValueError(
                f"{name} must have shape {list(expected)} for {n} streams of width {width}; got {list(tensor.shape)}."
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but streams is on {device}.")
    return weights


def _check_output(output: Tensor, streams: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(output, Tensor):
        raise TypeError(f"branch must return one tensor; got {type(output).__name__}.")
    if output.shape != (shape := (*streams.shape[:-2], streams.shape[-1])) or output.device != streams.device:
        raise ValueError(
            f"branch must return the shape and device of its input, {list(shape)} on "
            f"{streams.device}; got {list(output.shape)} on {output.device}."
        )
    # Under autocast the branch's dtype rightly differs from the streams'.
    if output.dtype != dtype and output.dtype not in FUSED_DTYPES:
        raise ValueError(f"branch returned {output.dtype} for streams of {dtype}.")
