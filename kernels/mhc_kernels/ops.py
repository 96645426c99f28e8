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

import inspect
import zlib
from collections.abc import Callable
from functools import cache, lru_cache, wraps
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .reference import Settings


class Launcher(Protocol):
    """A backend's module. Each launch takes its inputs, contiguous and not empty, any `Settings`, and the outputs."""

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


# Each checkpoint has a copy of this code, and copies in one process must not redefine each other's operators.
_NAMESPACE = "mhc" if __package__ == "mhc_kernels" else f"mhc_{zlib.crc32(__name__.encode()):08x}"


class Launch(NamedTuple):
    directly: Callable[..., Any]
    as_operator: Callable[..., Any]

    def suited_to(self, tensor: Tensor) -> Callable[..., Any]:
        """The dispatcher costs more than a small kernel, so it is used only when something traces or wraps the call."""
        is_traced = (
            torch.compiler.is_compiling()
            or type(tensor) is not Tensor
            or torch.overrides.has_torch_function((tensor,))
            or is_in_torch_dispatch_mode()
            or torch.jit.is_tracing()  # type: ignore[attr-defined]
        )
        return self.as_operator if is_traced else self.directly


def _launch(allocate: Callable[..., Tensor | tuple[Tensor, ...]]) -> Launch:
    """From a function that allocates the outputs, and has the launch's name and arguments."""
    name = allocate.__name__.removeprefix("ops_")  # As it is called in a checkpoint's copy.
    # An operator takes no tuple of mixed types, so the settings follow its tensors one by one.
    tensors = [key for key in inspect.signature(allocate).parameters if key not in ("backend", *Settings._fields)]

    @wraps(allocate)
    def run(backend: str, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        result = allocate(backend, *inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        if inputs[0].numel():
            *_, n, width = shape = inputs[0].shape
            sizes = _sizes(shape.numel() // (n * width), n, width)
            packed = [_packed(key, each, sizes[key]) for key, each in zip(tensors, inputs, strict=False)]
            settings = [Settings(*inputs[len(tensors) :])] if len(inputs) > len(tensors) else []
            getattr(launcher(backend), name)(*packed, *settings, *outputs)
        else:
            for output in outputs:
                output.zero_()
        return result

    operator = torch.library.custom_op(f"{_NAMESPACE}::{name}", run, mutates_args=())
    operator.register_fake(allocate)
    return Launch(run, operator)


@lru_cache(maxsize=64)
def _sizes(tokens: int, n: int, width: int) -> dict[str, int]:
    """The elements that a launch touches of each input."""
    rows = n * (n + 2)
    return {
        **dict.fromkeys(("streams", "grad"), tokens * n * width),
        **dict.fromkeys(("branch_output", "d_input"), tokens * width),
        **dict.fromkeys(("maps", "d_maps"), tokens * rows),
        **{"projection": tokens * (rows + 1), "fn": rows * n * width, "base": rows, "scale": 3},
    }


def _packed(name: str, tensor: Tensor, size: int) -> Tensor:
    """The kernels check no bounds, and a tensor may have been resized or freed since its shape was checked."""
    if tensor.numel() != size:
        raise ValueError(f"{name} has been resized to {list(tensor.shape)}, where {size:,} elements are needed.")
    is_packed = tensor.is_contiguous()
    reach = (
        size
        if is_packed
        else 1 + sum((count - 1) * step for count, step in zip(tensor.shape, tensor.stride(), strict=True))
    )
    if tensor.untyped_storage().nbytes() < (tensor.storage_offset() + reach) * tensor.itemsize:
        raise ValueError(f"The memory of {name} has been freed, and the connection still needs it.")
    return tensor if is_packed else tensor.contiguous()


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


@_launch
def read(
    backend: str,
    streams: Tensor,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    rows_first: bool,
    eps_everywhere: bool,
    clamp_min: float,
    clamp_max: float,
) -> tuple[Tensor, Tensor, Tensor]:
    *tokens, n, width = streams.shape
    rows = n * (n + 2)
    return streams.new_empty((*tokens, width)), fn.new_empty((*tokens, rows)), fn.new_empty((*tokens, rows + 1))


@_launch
def write(backend: str, streams: Tensor, branch_output: Tensor, maps: Tensor) -> Tensor:
    return _like(streams)


@_launch
def write_backward(backend: str, grad: Tensor, branch_output: Tensor, maps: Tensor) -> tuple[Tensor, Tensor]:
    """The maps' gradient is zero outside post: `read_backward` has the streams at hand and adds comb's."""
    return _like(branch_output), _like(maps)


@_launch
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
    norm_eps: float,
    rows_first: bool,
    eps_everywhere: bool,
    clamp_min: float,
    clamp_max: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _like(streams), _like(fn), _like(base), _like(scale)


@_launch
def gather(backend: str, streams: Tensor, maps: Tensor) -> Tensor:
    return streams.new_empty((*streams.shape[:-2], streams.shape[-1]))


@_launch
def gather_backward(
    backend: str, grad: Tensor, d_input: Tensor, streams: Tensor, maps: Tensor
) -> tuple[Tensor, Tensor]:
    return _like(streams), _like(maps)
