"""Joins the launches into one differentiable connection.

Left to itself, autograd would add up two stream-sized gradients, one from the read and one from the write-back.
So the read also returns `mixed`, which stands for H_res x in the graph but is only an alias of x. The write-back
does the mixing and hands its gradient to `mixed` untouched, and the read's backward writes the whole of dx once.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .launches import suited_to
from .reference import Branch, MapMaker, Settings, without_autocast


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: str, streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings
    ) -> tuple[Tensor, Tensor, Tensor]:
        branch_input, maps, projection = suited_to(streams).read(backend, streams, fn, base, scale, *settings)
        ctx.save_for_backward(streams, fn, base, scale, maps, projection)
        ctx.backend, ctx.settings = backend, settings
        return streams.view_as(streams), branch_input, maps

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor, d_input: Tensor, d_maps: Tensor) -> tuple[Tensor | None, ...]:
        inputs = d_mixed, d_input, d_maps, *ctx.saved_tensors
        iters, eps, _ = ctx.settings
        return None, *suited_to(d_mixed).read_backward(ctx.backend, *inputs, iters, eps), None


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, mixed: Tensor, branch_output: Tensor, maps: Tensor) -> Any:
        ctx.save_for_backward(branch_output, maps)
        ctx.backend = backend
        return suited_to(branch_output).write(backend, mixed, branch_output, maps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        return None, grad, *suited_to(grad).write_backward(ctx.backend, grad, *ctx.saved_tensors)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, streams: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(streams, maps)
        ctx.backend = backend
        return streams.view_as(streams), suited_to(streams).gather(backend, streams, maps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mixed: Tensor, d_input: Tensor) -> tuple[Tensor | None, ...]:
        return None, *suited_to(d_mixed).gather_backward(ctx.backend, d_mixed, d_input, *ctx.saved_tensors)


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
        with without_autocast(x.device):
            d_flat = (flat * d_norm.reshape(-1, 1)).addmm_(d_product, fn)
            return d_flat.view_as(x).to(x.dtype), d_product.T @ flat, None


def connect(
    backend: str, streams: Tensor, branch: Branch, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings
) -> tuple[Tensor, Tensor]:
    """Like `reference.connect`."""
    mixed, branch_input, maps = read(backend, streams, fn, base, scale, settings)
    return write(backend, mixed, branch(branch_input), maps), maps


def read(
    backend: str, streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """`mixed`, the branch's input and the maps. `mixed` is for `write` alone."""
    streams, fn, base, scale = streams.contiguous(), fn.float(), base.float(), scale.float()
    if not torch.is_grad_enabled():  # When decoding, autograd costs more than the kernels.
        branch_input, maps, _ = suited_to(streams).read(backend, streams, fn, base, scale, *settings)
        return streams, branch_input, maps
    return cast(tuple[Tensor, Tensor, Tensor], _Read.apply(backend, streams, fn, base, scale, settings))


def read_with(backend: str, streams: Tensor, make_maps: MapMaker) -> tuple[Tensor, Tensor, Tensor]:
    """Like `read`, for maps that are not mHC's."""
    streams = streams.contiguous()
    with without_autocast(streams.device):
        maps = make_maps(streams, lambda x, fn, norm_eps: _Project.apply(x, fn.float(), norm_eps)).float()
    if not torch.is_grad_enabled():
        return streams, suited_to(streams).gather(backend, streams, maps), maps
    mixed, branch_input = _Gather.apply(backend, streams, maps)
    return mixed, branch_input, maps


def write(backend: str, mixed: Tensor, branch_output: Tensor, maps: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return cast(Tensor, suited_to(branch_output).write(backend, mixed, branch_output, maps))
    return cast(Tensor, _Write.apply(backend, mixed, branch_output, maps))
