"""The one way into the kernels. It checks the arguments, `autograd.py` adds the gradients, and `ops.py` launches."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from .autograd import Write, is_fused, normalise, step, write_back
from .backends import FUSED_DTYPES, check_write, choose_backend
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
        fn: The projection `[2n + n^2, nC]`, with rows ordered pre, post, comb. `comb` is H_res transposed.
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
    """Returns the new streams, and the maps `[..., 2n + n^2]` that made them."""
    branch_input, carry, writer = read(streams, source, backend)
    _, maps = carry
    return writer(carry, branch(branch_input))[0], maps


class Writer(NamedTuple):
    """Finishes what one `read` began."""

    backend: str
    dtype: torch.dtype  # The streams' dtype.
    recomputation: RecomputationState | None
    hands_on_maps: bool = False

    def __call__(self, carry: tuple[Tensor, ...], output: Tensor) -> tuple[Tensor, ...]:
        write = mixed, _, maps = self.checked(carry, output)
        has_backward = torch.is_grad_enabled() and (mixed.requires_grad or output.requires_grad or maps.requires_grad)
        n, width = map(operator.index, mixed.shape[-2:])
        check_write(self.backend, mixed.device, self.dtype, n, width, output.dtype, has_backward)
        streams = (write_back if self.recomputation is None else self.recomputation.write_back)(
            self.backend, write, self.dtype
        )
        return (streams, maps) if self.hands_on_maps else (streams,)

    def checked(self, carry: tuple[Tensor, ...], output: Tensor) -> Write:
        mixed, maps = carry
        _check_output(output, mixed, self.dtype)
        return Write(mixed, output, maps)


def read(
    streams: Tensor | tuple[Writer, tuple[Tensor, ...], Tensor],
    source: MapSource,
    backend: str,
    norm: Norm | None = None,
    recomputation: RecomputationState | None = None,
    read_maps: Tensor | None = None,
) -> tuple[Tensor, tuple[Tensor, ...], Writer]:
    """Returns the branch's input `[..., C]`, the carry, and the writer that takes the carry and the branch's output.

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
    (n, width), device = checked_sizes(like), like.device
    if isinstance(source, Weights):
        _check_weights(source, n, width, device)
        settings = _as_constants(source.settings) if torch.compiler.is_dynamo_compiling() else source.settings
    else:
        source, settings = _checked_maps(source, like), None
    if norm is not None and (norm.weight.shape != (width,) or norm.weight.device != device):
        raise ValueError(f"The norm's weight must be [{width}] on {device}; got {list(norm.weight.shape)}.")

    last: Tensor | Write
    if isinstance(streams, Tensor):
        last, output_dtype = streams, None
    elif is_fused(writer.backend, source, n):
        last, output_dtype = writer.checked(carry, output), output.dtype
    else:
        last, output_dtype = writer(carry, output)[0], None
    backend = choose_backend(
        backend,
        device,
        dtype,
        n,
        width,
        settings=settings,
        output_dtype=output_dtype,
        norm_weight_dtype=None if norm is None else norm.weight.dtype,
        norm_dtype=None if norm is None else norm.dtype,
        has_backward=torch.is_grad_enabled() and _needs_gradient(last, source, norm, read_maps),
    )
    # A deferred write must run on the backend that did its read.
    if output_dtype is not None and writer.backend != backend:
        last = writer(carry, output)[0]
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
            backend,
            hidden.device,
            hidden.dtype,
            1,
            operator.index(hidden.shape[-1]),
            norm_weight_dtype=norm.weight.dtype,
            norm_dtype=norm.dtype,
            has_backward=torch.is_grad_enabled(),
        )
    return normalise(backend if hidden.dtype in FUSED_DTYPES else "reference", hidden, norm)


def _as_constants(settings: Settings) -> tuple[Any, ...]:
    """Makes the values constants, since under torch.compile `choose_backend` can take no named tuple and no symbols."""
    return tuple(guard_scalar(each) for each in settings)


def _needs_gradient(last: Tensor | Write, source: MapSource, norm: Norm | None, read_maps: Tensor | None) -> bool:
    """Returns whether a step takes any tensor that requires a gradient. A function for the maps may hold one."""
    if (last.mixed if isinstance(last, Write) else last).requires_grad or not isinstance(source, Weights):
        return True
    written = (last.output, last.maps) if isinstance(last, Write) else ()
    others = (*written, source.fn, source.base, source.scale, None if norm is None else norm.weight, read_maps)
    return any(each is not None and each.requires_grad for each in others)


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


def checked_sizes(streams: Tensor) -> tuple[int, int]:
    """Returns n and C. `index` makes torch.compile treat both as constants."""
    shape = streams.shape
    if len(shape) < 2 or shape[-2] == 0 or shape[-1] == 0:
        raise ValueError(f"streams must have shape [..., n, C] with n and C at least 1; got {list(shape)}.")
    if not streams.is_floating_point():
        raise ValueError(f"streams must be floating point; got {streams.dtype}.")
    return operator.index(shape[-2]), operator.index(shape[-1])


def _checked_maps(make_maps: MapMaker, streams: Tensor) -> MapMaker:
    def checked(x: Tensor, project: Projector) -> Tensor:
        n = streams.shape[-2]
        maps, expected = make_maps(x, project), (*streams.shape[:-2], n * (n + 2))
        if maps.shape != expected or maps.device != streams.device:
            raise ValueError(f"The maps must be {list(expected)} on {streams.device}; got {list(maps.shape)}.")
        return maps

    return checked


def _check_weights(weights: Weights, n: int, width: int, device: torch.device) -> None:
    fn, base, scale, settings = weights
    rows = count_rows(n, settings.gate)
    shapes = (n + 2, width) if settings.gate == FREE else (rows, n * width), (rows,), (3,)
    if (fn.shape, base.shape, scale.shape) == shapes and fn.device == base.device == scale.device == device:
        return
    for name, tensor, expected in zip(("fn", "base", "scale"), (fn, base, scale), shapes, strict=True):
        if tensor.shape != expected:
            raise ValueError(
                f"{name} must have shape {list(expected)} for {n} streams of width {width}; got {list(tensor.shape)}."
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but streams is on {device}.")


def _check_output(output: Tensor, streams: Tensor, dtype: torch.dtype) -> None:
    if not isinstance(output, Tensor):
        raise TypeError(f"branch must return one tensor; got {type(output).__name__}.")
    *tokens, _, width = streams.shape
    if output.shape != (shape := (*tokens, width)) or output.device != streams.device:
        raise ValueError(
            f"branch must return the shape and device of its input, {list(shape)} on "
            f"{streams.device}; got {list(output.shape)} on {output.device}."
        )
    # Under autocast, the branch may return another dtype than the streams have.
    if output.dtype != dtype and output.dtype not in FUSED_DTYPES:
        raise ValueError(f"branch returned {output.dtype} for streams of {dtype}. Return the streams' dtype.")
