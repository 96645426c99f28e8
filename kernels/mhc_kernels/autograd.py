"""The differentiable step and write-back, on any backend.

Left to itself, autograd would add up two stream-sized gradients, one from the read and one from the write-back.
So a step returns `mixed`, which stands for H_res x in the graph but holds only x. Whatever writes it does the
mixing and hands its gradient to `mixed` untouched, and the step's backward writes the whole of dx once.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from . import ops, reference
from .arguments import (
    GatherBackwardInputs,
    GatherInputs,
    NormBackwardInputs,
    NormInputs,
    StepBackwardInputs,
    StepInputs,
    WriteBackwardInputs,
    WriteInputs,
    saved_for_backward,
)
from .derivatives import Gradients, Saved, first_order, save_named
from .reference import FREE, PERMUTATIONS, MapSource, Norm, Settings, Weights

_MAX_PERMUTATION_STREAMS = 4  # With more streams, the permutation gate's n! rows would not fit on the chip.


class Read(NamedTuple):
    """The outputs of a step."""

    mixed: Tensor  # [..., n, C]. Only a `Write` may use it.
    branch_input: Tensor  # [..., C]
    maps: Tensor  # [..., 2n + n^2]


class Write(NamedTuple):
    """A branch's output, with what the step before it gave."""

    mixed: Tensor
    output: Tensor
    maps: Tensor


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, *fields: Any) -> tuple[Tensor, Tensor, Tensor]:
        inputs = StepInputs(*fields)  # Autograd does not look for tensors within a tuple.
        outputs = ops.step.suited_to(inputs.streams)(backend, inputs)
        save_named(ctx, **saved_for_backward(inputs, outputs))
        ctx.backend, ctx.settings = backend, inputs.settings
        mixed = inputs.streams.view_as(inputs.streams) if inputs.branch_output is None else outputs.new_streams
        return mixed, outputs.branch_input, outputs.maps

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_mixed: Tensor, d_input: Tensor, d_maps: Tensor) -> Gradients:
        inputs = StepBackwardInputs(grad=d_mixed, d_input=d_input, d_maps=d_maps, settings=ctx.settings, **saved)
        gradients = ops.step_backward.suited_to(d_mixed)(ctx.backend, inputs)
        by_input = {
            "streams": gradients.d_streams,
            "branch_output": None if inputs.branch_output is None else gradients.d_output,
            "last_maps": None if inputs.last_maps is None else gradients.d_last_maps,
            "read_maps": None if inputs.read_maps is None else gradients.d_read_maps,
            "fn": gradients.d_fn,
            "base": gradients.d_base,
            "scale": gradients.d_scale,
            "norm_weight": None if inputs.norm_weight is None else gradients.d_norm_weight,
        }
        return None, *map(by_input.get, StepInputs._fields)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, mixed: Tensor, branch_output: Tensor, maps: Tensor) -> Tensor:
        save_named(ctx, streams=mixed, branch_output=branch_output, maps=maps)
        ctx.backend = backend
        return ops.write.suited_to(branch_output)(backend, WriteInputs(mixed, branch_output, maps))

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, grad: Tensor) -> Gradients:
        grad = grad.contiguous()
        gradients = ops.write_backward.suited_to(grad)(ctx.backend, WriteBackwardInputs(grad=grad, **saved))
        return None, grad, gradients.d_output, gradients.d_maps


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, streams: Tensor, norm_weight: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
        outputs = ops.normalise.suited_to(streams)("cpu", NormInputs(streams, norm_weight, eps, dtype))
        save_named(ctx, streams=streams, norm_weight=norm_weight, inverse_rms=outputs.inverse_rms)
        return outputs.branch_input

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_input: Tensor) -> Gradients:
        gradients = ops.normalise_backward.suited_to(d_input)("cpu", NormBackwardInputs(d_input=d_input, **saved))
        return gradients.d_streams, gradients.d_norm_weight, None, None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: str, streams: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
        save_named(ctx, streams=streams, maps=maps)
        ctx.backend = backend
        return streams.view_as(streams), ops.gather.suited_to(streams)(backend, GatherInputs(streams, maps))

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_mixed: Tensor, d_input: Tensor) -> Gradients:
        inputs = GatherBackwardInputs(grad=d_mixed, d_input=d_input, **saved)
        gradients = ops.gather_backward.suited_to(d_mixed)(ctx.backend, inputs)
        return None, gradients.d_streams, gradients.d_maps


class _Project(torch.autograd.Function):
    """Computes `reference.project` with no float32 copy of the streams, and writes their gradient once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fn: Tensor, norm_eps: float) -> Tensor:
        flat = x.flatten(-2).float()
        mean_square = torch.linalg.vector_norm(flat, dim=-1, keepdim=True).square() / flat.shape[-1]
        inverse_rms = torch.rsqrt(mean_square + norm_eps)
        z: Tensor = (flat @ fn.T) * inverse_rms
        save_named(ctx, x=x, fn=fn, z=z, inverse_rms=inverse_rms)
        return z

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Saved, d_z: Tensor) -> Gradients:
        x, fn, z, inverse_rms = saved["x"], saved["fn"], saved["z"], saved["inverse_rms"]
        flat = x.reshape(-1, fn.shape[1]).float()
        d_product = (d_z * inverse_rms).reshape(-1, len(fn))
        d_norm = (d_z * z).sum(-1, keepdim=True) * inverse_rms * inverse_rms / -fn.shape[1]
        with reference.without_autocast(x.device):
            d_flat = (flat * d_norm.reshape(-1, 1)).addmm_(d_product, fn)
            return d_flat.view_as(x).to(x.dtype), d_product.T @ flat, None


def prepare(backend: str, streams: Tensor) -> Tensor:
    """Returns the streams in the form that the backend saves them in."""
    return reference.widen(streams) if backend == "reference" else streams.contiguous()


def has_fused_gate(settings: Settings, n: int) -> bool:
    return settings.gate != PERMUTATIONS or n <= _MAX_PERMUTATION_STREAMS


def is_fused(backend: str, source: MapSource, n: int) -> bool:
    """Returns whether a step with these maps is one operation, into which the write before it can be fused."""
    return backend != "reference" and isinstance(source, Weights) and has_fused_gate(source.settings, n)


def step(
    backend: str, last: Tensor | Write, source: MapSource, norm: Norm | None, read_maps: Tensor | None = None
) -> Read:
    """Reads `last`, which is the streams `[..., n, C]` or, if the step `is_fused`, the write that gives them."""
    streams, output, last_maps = last if isinstance(last, Write) else (last, None, None)
    x, n = prepare(backend, streams), streams.shape[-2]
    if is_fused(backend, source, n):
        weights = cast(Weights, source)
        fn = weights.fn.float()
        inputs = StepInputs(
            streams=x,
            branch_output=output,
            last_maps=last_maps,
            # Pass a view: this is usually `last_maps` too, and torch.compile rejects the same tensor twice.
            read_maps=None if read_maps is None else read_maps.float().view_as(read_maps),
            fn=_as_one_projection(fn, n) if weights.settings.gate == FREE else fn,
            base=weights.base.float(),
            scale=weights.scale.float(),
            norm_weight=None if norm is None else norm.weight,
            input_norm_eps=0.0 if norm is None else norm.eps,
            input_dtype=streams.dtype if norm is None else norm.dtype,
            settings=weights.settings,
        )
        if torch.is_grad_enabled():
            return Read(*_Step.apply(backend, *inputs))
        # When decoding, autograd's overhead exceeds the kernels' time.
        outputs = ops.step.suited_to(x)(backend, inputs)
        return Read(x if output is None else outputs.new_streams, outputs.branch_input, outputs.maps)

    maps = _maps_in_torch(backend, x, source)
    if backend == "reference":
        hidden = reference.read(x, (maps if read_maps is None else read_maps)[..., :n]).to(streams.dtype)
    elif torch.is_grad_enabled():
        x, hidden = _Gather.apply(backend, x, maps)
    else:
        hidden = ops.gather.suited_to(x)(backend, GatherInputs(x, maps))
    return Read(x, normalise(backend, hidden, norm) if norm else hidden, maps)


def _as_one_projection(fn: Tensor, n: int) -> Tensor:
    """Returns the free gate's `[n + 2, C]` as `[2n + n^2, nC]`, in which each row is zero outside its own stream."""
    by_stream = (torch.eye(n, device=fn.device)[:, None, :, None] * fn[:, None]).flatten(-2)
    return torch.cat([by_stream[:, 0], by_stream[:, 1], by_stream[:, 2:].flatten(0, 1)])


def normalise(backend: str, hidden: Tensor, norm: Norm) -> Tensor:
    if backend != "reference" and hidden.is_cuda:  # On a GPU, torch's RMSNorm is already one kernel.
        return torch.rms_norm(hidden.to(norm.weight.dtype), hidden.shape[-1:], norm.weight, norm.eps).to(norm.dtype)
    if backend != "cpu":
        return reference.rms_norm(hidden, norm)
    inputs = NormInputs(hidden.unsqueeze(-2), norm_weight=norm.weight, input_norm_eps=norm.eps, input_dtype=norm.dtype)
    if torch.is_grad_enabled():
        return cast(Tensor, _Normalise.apply(*inputs))
    return ops.normalise.suited_to(hidden)(backend, inputs).branch_input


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
        return ops.write.suited_to(branch_output)(backend, WriteInputs(mixed, branch_output, maps))
    return cast(Tensor, _Write.apply(backend, mixed, branch_output, maps))
