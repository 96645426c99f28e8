"""A connection's two differentiable steps, the read and the write-back, on any backend.

Left to itself, autograd would add up two stream-sized gradients, one from the read and one from the write-back.
So the read also returns `mixed`, which stands for H_res x in the graph but is only an alias of x. The write-back
does the mixing and hands its gradient to `mixed` untouched, and the read's backward writes the whole of dx once.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import ops, reference
from .reference import MapSource, Settings, Weights


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor, Tensor]:
        branch_input, maps, projection = ops.read.suited_to(streams)(backend, streams, fn, base, scale, *settings)
        ctx.save_for_backward(streams, fn, base, scale, maps, projection)
        ctx.backend, ctx.settings = backend, settings
        return streams.view_as(streams), branch_input, maps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor, d_input: Tensor, d_maps: Tensor) -> tuple[Tensor | None, ...]:
        inputs = d_mixed, d_input, d_maps, *ctx.saved_tensors
        return None, *ops.read_backward.suited_to(d_mixed)(ctx.backend, *inputs, *ctx.settings), None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, mixed: Tensor, branch_output: Tensor, maps: Tensor) -> Any:
        ctx.save_for_backward(branch_output, maps)
        ctx.backend = backend
        return ops.write.suited_to(branch_output)(backend, mixed, branch_output, maps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        return None, grad, *ops.write_backward.suited_to(grad)(ctx.backend, grad, *ctx.saved_tensors)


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


def read_streams(backend: str, streams: Tensor, source: MapSource) -> tuple[Tensor, Tensor, Tensor]:
    """`mixed`, the branch's input and the maps. `mixed` is for `write_back` alone."""
    x = prepare(backend, streams)
    if backend != "reference" and isinstance(source, Weights):
        weights = source.fn.float(), source.base.float(), source.scale.float()
        if torch.is_grad_enabled():
            return cast(tuple[Tensor, Tensor, Tensor], _Read.apply(backend, x, *weights, source.settings))
        # When decoding, autograd costs more than the kernels.
        branch_input, maps, _ = ops.read.suited_to(x)(backend, x, *weights, *source.settings)
        return x, branch_input, maps

    maps = _maps_in_torch(backend, x, source)
    if backend == "reference":
        return x, reference.read(x, maps[..., : x.shape[-2]]), maps
    if not torch.is_grad_enabled():
        return x, ops.gather.suited_to(x)(backend, x, maps), maps
    mixed, branch_input = _Gather.apply(backend, x, maps)
    return mixed, branch_input, maps


def _maps_in_torch(backend: str, x: Tensor, source: MapSource) -> Tensor:
    with reference.without_autocast(x.device):
        if isinstance(source, Weights):
            return reference.compute_maps(x, *source)
        if backend == "reference":
            return source(x, reference.project).to(x.dtype)
        return source(x, lambda x, fn, norm_eps: _Project.apply(x, fn.float(), norm_eps)).float()


def write_back(backend: str, mixed: Tensor, branch_output: Tensor, maps: Tensor, dtype: torch.dtype) -> Tensor:
    if backend == "reference":
        _, post, comb = reference.split_maps(maps, n=mixed.shape[-2])
        return reference.write(mixed, branch_output, post, comb).to(dtype)
    if not torch.is_grad_enabled():
        return cast(Tensor, ops.write.suited_to(branch_output)(backend, mixed, branch_output, maps))
    return cast(Tensor, _Write.apply(backend, mixed, branch_output, maps))
