"""The differentiable step and write-back, on any backend.

Left to itself, autograd would add up two stream-sized gradients, one from the read and one from the write-back.
So a step returns `mixed`, which stands for H_res x in the graph but holds only x. Whatever writes it does the
mixing and hands its gradient to `mixed` untouched, and the step's backward writes the whole of dx once.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import ops, reference
from .reference import FREE, PERMUTATIONS, MapSource, Norm, Settings, Weights

_MOST_FUSED_PERMUTED = 4  # Streams. The n! rows of more would not fit on the chip.


class Write(NamedTuple):
    """A branch's output, with what the step before it gave."""

    mixed: Tensor
    output: Tensor
    maps: Tensor


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: str,
        streams: Tensor,
        output: Tensor | None,
        last_maps: Tensor | None,
        read_maps: Tensor | None,
        fn: Tensor,
        base: Tensor,
        scale: Tensor,
        gain: Tensor | None,
        gain_eps: float,
        input_dtype: torch.dtype,
        settings: Settings,
    ) -> tuple[Tensor, Tensor, Tensor]:
        inputs = output, last_maps, read_maps, fn, base, scale, gain
        launch = ops.step.suited_to(streams)
        written, branch_input, maps, projection = launch(backend, streams, *inputs, gain_eps, input_dtype, *settings)
        both_streams = (streams, None) if output is None else (written, streams)
        ctx.save_for_backward(*both_streams, *inputs, maps, projection)
        ctx.backend, ctx.settings, ctx.writes, ctx.normalises = backend, settings, output is not None, gain is not None
        return streams.view_as(streams) if output is None else written, branch_input, maps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor, d_input: Tensor, d_maps: Tensor) -> tuple[Tensor | None, ...]:
        launch = ops.step_backward.suited_to(d_mixed)
        d_streams, d_output, d_last_maps, d_read_maps, *of_weights, d_gain = launch(
            ctx.backend, d_mixed, d_input, d_maps, *ctx.saved_tensors, *ctx.settings
        )
        of_write = (d_output, d_last_maps) if ctx.writes else (None, None)
        of_read = d_read_maps if ctx.settings.is_delayed else None
        return None, d_streams, *of_write, of_read, *of_weights, d_gain if ctx.normalises else None, None, None, None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, mixed: Tensor, branch_output: Tensor, maps: Tensor) -> Any:
        ctx.save_for_backward(mixed, branch_output, maps)
        ctx.backend = backend
        return ops.write.suited_to(branch_output)(backend, mixed, branch_output, maps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        return None, grad, *ops.write_backward.suited_to(grad)(ctx.backend, grad, *ctx.saved_tensors)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stream: Tensor, gain: Tensor, eps: float, dtype: torch.dtype) -> Any:
        result, inverse_rms = ops.normalise.suited_to(stream)("cpu", stream, gain, eps, dtype)
        ctx.save_for_backward(stream, gain, inverse_rms)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stream, *others = ctx.saved_tensors
        return *ops.normalise_backward.suited_to(grad)("cpu", stream, grad, *others), None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, streams: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(streams, maps)
        ctx.backend = backend
        return streams.view_as(streams), ops.gather.suited_to(streams)(backend, streams, maps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor, d_input: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ops.gather_backward.suited_to(d_mixed)(ctx.backend, d_mixed, d_input, *ctx.saved_tensors)


class _Project(torch.autograd.Function):
    """`reference.project`, which keeps no float32 copy of the streams and writes their gradient once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
        flat = x.flatten(-2).float()
        mean_square = torch.linalg.vector_norm(flat, dim=-1, keepdim=True).square() / flat.shape[-1]
        inverse_rms = torch.rsqrt(mean_square + norm_eps)
        z: Tensor = (flat @ fn.T) * inverse_rms
        ctx.save_for_backward(x, fn, z, inverse_rms)
        return z

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_z: Tensor) -> tuple[Tensor | None, ...]:
        x, fn, z, inverse_rms = ctx.saved_tensors
        flat = x.reshape(-1, fn.shape[1]).float()
        d_product = (d_z * inverse_rms).reshape(-1, len(fn))
        d_norm = (d_z * z).sum(-1, keepdim=True) * inverse_rms * inverse_rms / -fn.shape[1]
        with reference.without_autocast(x.device):
            d_flat = (flat * d_norm.reshape(-1, 1)).addmm_(d_product, fn)
            return d_flat.view_as(x).to(x.dtype), d_product.T @ flat, None


def prepare(backend: str, streams: Tensor) -> Tensor:
    """The streams in the form that the backend saves them in."""
    return reference.widen(streams) if backend == "reference" else streams.contiguous()


def has_fused_gate(settings: Settings, n: int) -> bool:
    return settings.gate != PERMUTATIONS or n <= _MOST_FUSED_PERMUTED


def is_fused(backend: str, source: MapSource, n: int) -> bool:
    """Whether a step with these maps is one operation, which can take in the write before it."""
    return backend != "reference" and isinstance(source, Weights) and has_fused_gate(source.settings, n)


def step(
    backend: str, last: Tensor | Write, source: MapSource, norm: Norm | None, read_maps: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`mixed`, the branch's input and the maps. `last` is the streams or, if it `is_fused`, the write that gives them.

    `mixed` is for a `Write` alone.
    """
    streams, output, last_maps = last if isinstance(last, Write) else (last, None, None)
    x, n = prepare(backend, streams), streams.shape[-2]
    if is_fused(backend, source, n):
        fn, base, scale, settings = cast(Weights, source)
        weights = (
            _as_one_projection(fn.float(), n) if settings.gate == FREE else fn.float(),
            base.float(),
            scale.float(),
        )
        # A view, since torch.compile takes no tensor twice, and these are usually `last_maps`.
        read_maps = None if read_maps is None else read_maps.float().view_as(read_maps)
        inputs = backend, x, output, last_maps, read_maps, *weights, *(norm or (None, 0.0, streams.dtype))
        if torch.is_grad_enabled():
            return cast(tuple[Tensor, Tensor, Tensor], _Step.apply(*inputs, settings))
        # When decoding, autograd costs more than the kernels.
        written, branch_input, maps, _ = ops.step.suited_to(x)(*inputs, *settings)
        return x if output is None else written, branch_input, maps

    maps = _maps_in_torch(backend, x, source)
    if backend == "reference":
        hidden = reference.read(x, (maps if read_maps is None else read_maps)[..., :n]).to(streams.dtype)
    elif torch.is_grad_enabled():
        x, hidden = _Gather.apply(backend, x, maps)
    else:
        hidden = ops.gather.suited_to(x)(backend, x, maps)
    return x, normalise(backend, hidden, norm) if norm else hidden, maps


def _as_one_projection(fn: Tensor, n: int) -> Tensor:
    """The free gate's `[n + 2, C]` as `[2n + n^2, nC]`, in which each row is zero outside its own stream."""
    by_stream = (torch.eye(n, device=fn.device)[:, None, :, None] * fn[:, None]).flatten(-2)
    return torch.cat([by_stream[:, 0], by_stream[:, 1], by_stream[:, 2:].flatten(0, 1)])


def normalise(backend: str, hidden: Tensor, norm: Norm) -> Tensor:
    if backend != "reference" and hidden.is_cuda:  # Torch's own is one kernel there.
        return torch.rms_norm(hidden.to(norm.gain.dtype), hidden.shape[-1:], norm.gain, norm.eps).to(norm.dtype)
    if backend != "cpu":
        return reference.rms_norm(hidden, norm)
    if torch.is_grad_enabled():
        return cast(Tensor, _Normalise.apply(hidden.unsqueeze(-2), *norm))
    return cast(Tensor, ops.normalise.suited_to(hidden)(backend, hidden.unsqueeze(-2), *norm)[0])


def _maps_in_torch(backend: str, x: Tensor, source: MapSource) -> Tensor:
    with reference.without_autocast(x.device):
        if isinstance(source, Weights):
            return reference.compute_maps(reference.widen(x), *source)
        if backend == "reference":
            return source(x, reference.project).to(x.dtype)
        return source(x, lambda x, fn, norm_eps: _Project.apply(x, fn.float(), norm_eps)).float()


def write_back(backend: str, write: Write, dtype: torch.dtype) -> Tensor:
    mixed, branch_output, maps = write
    if backend == "reference":
        _, post, comb = reference.split_maps(maps, n=mixed.shape[-2])
        return reference.write(mixed, branch_output, post, comb).to(dtype)
    if not torch.is_grad_enabled():
        return cast(Tensor, ops.write.suited_to(branch_output)(backend, mixed, branch_output, maps))
    return cast(Tensor, _Write.apply(backend, mixed, branch_output, maps))
