"""The launches that make up a fused connection, as functions and as torch operators.

This file allocates the outputs, and a backend's launcher fills them. With n streams of width C and m = 2n + n^2:

    launch           takes                                        gives
    read             streams [..., n, C]                          branch input [..., C], maps, projection
    write            streams, branch output [..., C], maps        new streams
    write_backward   new streams' gradient, branch output, maps   gradients of the branch output and of post
    read_backward    those of new streams, branch input and maps  gradients of the streams, fn, base and scale

A connection that computes its maps in PyTorch has these two in place of the read:

    gather           streams, maps                                branch input
    gather_backward  gradients of new streams and branch input    gradients of the streams, and of pre and comb

`maps` is `[..., m]`: pre, post, comb. `projection` is `[..., m + 1]`: z, then 1 / rms. Both are float32.
"""

import zlib
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


class Launcher(Protocol):
    """A backend's module. Each launch takes its inputs, contiguous and not empty, and then the outputs to fill."""

    read: Callable[..., None]
    write: Callable[..., None]
    write_backward: Callable[..., None]
    read_backward: Callable[..., None]
    gather: Callable[..., None]
    gather_backward: Callable[..., None]
    tune: Callable[[torch.device, torch.dtype, int, int], None]  # For streams of that n and C. Only on a card.

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Why the kernels cannot run on such tensors, if there is a reason."""


@cache
def launcher(backend: str) -> Launcher:
    """Imported on first use, since Numba and Triton are slow to load and may be absent."""
    if backend == "cpu":
        from .cpu import launch as cpu_launch

        return cast(Launcher, cpu_launch)
    from .gpu import launch as gpu_launch

    return cast(Launcher, gpu_launch)


def _read_outputs(backend: str, streams: Tensor, fn: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    *tokens, n, width = streams.shape
    rows = n * (n + 2)
    return streams.new_empty((*tokens, width)), fn.new_empty((*tokens, rows)), fn.new_empty((*tokens, rows + 1))


def read(
    backend: str, streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, iters: int, eps: float, norm_eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _read_outputs(backend, streams, fn)
    if streams.numel():
        launcher(backend).read(*_packed(streams, fn, base, scale), iters, eps, norm_eps, *outputs)
    return outputs


def _write_outputs(backend: str, streams: Tensor, *_: object) -> Tensor:
    return _packed_like(streams)


def write(backend: str, streams: Tensor, branch_output: Tensor, maps: Tensor) -> Tensor:
    new_streams = _write_outputs(backend, streams)
    if streams.numel():
        launcher(backend).write(*_packed(streams, branch_output, maps), new_streams)
    return new_streams


def _write_backward_outputs(backend: str, grad: Tensor, branch_output: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    return _packed_like(branch_output), _packed_like(maps)


def write_backward(backend: str, grad: Tensor, branch_output: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """The maps' gradient is zero outside post: `read_backward` has the streams at hand and adds comb's."""
    outputs = _write_backward_outputs(backend, grad, branch_output, maps)
    if grad.numel():
        launcher(backend).write_backward(*_packed(grad, branch_output, maps), *outputs)
    return outputs


def _read_backward_outputs(
    backend: str,
    grad: Tensor,
    d_input: Tensor,
    d_maps: Tensor,
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _packed_like(streams), _packed_like(fn), _packed_like(base), _packed_like(scale)


def read_backward(
    backend: str,
    grad: Tensor,
    d_input: Tensor,
    d_maps: Tensor,
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    maps: Tensor,
    projection: Tensor,
    iters: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    inputs = grad, d_input, d_maps, streams, fn, base, scale, maps, projection
    outputs = _read_backward_outputs(backend, *inputs)
    if streams.numel():
        launcher(backend).read_backward(*_packed(*inputs), iters, eps, *outputs)
    else:
        for output in outputs:
            output.zero_()
    return outputs


def _gather_outputs(backend: str, streams: Tensor, *_: object) -> Tensor:
    return streams.new_empty((*streams.shape[:-2], streams.shape[-1]))


def gather(backend: str, streams: Tensor, maps: Tensor) -> Tensor:
    branch_input = _gather_outputs(backend, streams)
    if streams.numel():
        launcher(backend).gather(*_packed(streams, maps), branch_input)
    return branch_input


def _gather_backward_outputs(
    backend: str, grad: Tensor, d_input: Tensor, streams: Tensor, maps: Tensor
) -> tuple[Tensor, Tensor]:
    return _packed_like(streams), _packed_like(maps)


def gather_backward(
    backend: str, grad: Tensor, d_input: Tensor, streams: Tensor, maps: Tensor
) -> tuple[Tensor, Tensor]:
    outputs = _gather_backward_outputs(backend, grad, d_input, streams, maps)
    if streams.numel():
        launcher(backend).gather_backward(*_packed(grad, d_input, streams, maps), *outputs)
    return outputs


def _packed(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _packed_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


# Each checkpoint has a copy of this code, and copies in one process must not redefine each other's operators.
_NAMESPACE = "mhc" if __package__ == "mhc_kernels" else f"mhc_{zlib.crc32(__name__.encode()):08x}"


def _operator(launch: Callable[..., object], outputs: Callable[..., object]) -> Any:
    operator = torch.library.custom_op(f"{_NAMESPACE}::{launch.__name__}", launch, mutates_args=())
    operator.register_fake(outputs)
    return operator


class Launches(NamedTuple):
    read: Any
    write: Any
    write_backward: Any
    read_backward: Any
    gather: Any
    gather_backward: Any


FUNCTIONS = Launches(read, write, write_backward, read_backward, gather, gather_backward)
OPERATORS = Launches(
    _operator(read, _read_outputs),
    _operator(write, _write_outputs),
    _operator(write_backward, _write_backward_outputs),
    _operator(read_backward, _read_backward_outputs),
    _operator(gather, _gather_outputs),
    _operator(gather_backward, _gather_backward_outputs),
)


def suited_to(tensor: Tensor) -> Launches:
    """The dispatcher costs more than a small kernel, so it is used only when something traces or wraps the call."""
    is_traced = (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch.overrides.has_torch_function((tensor,))
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )
    return OPERATORS if is_traced else FUNCTIONS
