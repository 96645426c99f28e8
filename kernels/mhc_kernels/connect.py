"""The one way into the kernels. It checks the arguments, `autograd.py` adds the gradients, and `ops.py` launches."""

import math
import operator

import torch
from torch import Tensor

from .autograd import read_streams, write_back
from .backends import FUSED_DTYPES, check_branch_dtype, choose_backend
from .recompute import StreamTrail
from .reference import Branch, MapMaker, MapSource, Projector, Settings, Weights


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


def connect(
    streams: Tensor, branch: Branch, source: MapSource, backend: str, trail: StreamTrail | None = None
) -> tuple[Tensor, Tensor]:
    """The new streams, and the maps `[..., 2n + n^2]` that made them. With a `trail`, `streams` may not be kept.

    `source` is mHC's weights, or a function that computes another kind's maps in PyTorch.
    """
    _check_streams(streams)
    # `index` makes torch.compile treat both sizes as constants.
    n, width = operator.index(streams.shape[-2]), operator.index(streams.shape[-1])
    source = _checked_weights(source, streams) if isinstance(source, Weights) else _checked_maps(source, streams)
    settings = source.settings if isinstance(source, Weights) else None
    if backend == "auto" and torch.compiler.is_exporting():  # An exported program must run without our kernels.
        backend = "reference"
    backend = choose_backend(backend, streams.device, streams.dtype, n, width, settings)
    read, write = (read_streams, write_back) if trail is None else (trail.read_streams, trail.write_back)

    mixed, branch_input, maps = read(backend, streams, source)
    branch_output = _checked_call(branch, branch_input.to(streams.dtype))
    if branch_output.dtype != streams.dtype:
        check_branch_dtype(backend, streams.device, streams.dtype, n, width, branch_output.dtype)
    return write(backend, mixed, branch_output, maps, streams.dtype), maps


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
    rows_first, eps_everywhere = sinkhorn_order == "rows_first", eps_placement == "everywhere"
    return Settings(iters, float(eps), float(norm_eps), rows_first, eps_everywhere, low, high)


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
    fn, base, scale, _ = weights
    n, width, device = streams.shape[-2], streams.shape[-1], streams.device
    rows = n * (n + 2)
    for name, tensor, expected in (("fn", fn, (rows, n * width)), ("base", base, (rows,)), ("scale", scale, (3,))):
        if tensor.shape != expected:
            raise ValueError(
                f"{name} must have shape {list(expected)} for {n} streams of width {width}; got {list(tensor.shape)}."
            )
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but streams is on {device}.")
    return weights


def _checked_call(branch: Branch, branch_input: Tensor) -> Tensor:
    shape, output = branch_input.shape, branch(branch_input)
    if not isinstance(output, Tensor):
        raise TypeError(f"branch must return one tensor; got {type(output).__name__}.")
    if output.shape != shape or output.device != branch_input.device:
        raise ValueError(
            f"branch must return the shape and device of its input, {list(shape)} on "
            f"{branch_input.device}; got {list(output.shape)} on {output.device}."
        )
    # Under autocast the branch's dtype rightly differs from the streams'.
    if output.dtype != branch_input.dtype and output.dtype not in FUSED_DTYPES:
        raise ValueError(f"branch returned {output.dtype} for streams of {branch_input.dtype}.")
    return output
