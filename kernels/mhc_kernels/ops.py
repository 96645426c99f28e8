"""The launches that make up a fused connection, as functions and as torch operators.

This file allocates the outputs, and a backend's launcher fills them. With n streams of width C and m = 2n + n^2:

    launch           takes                                       gives
    step             streams [..., n, C], any write, any norm    new streams, branch input [..., C], maps, projection
    write            streams, branch output [..., C], maps       new streams
    step_backward    the gradients of a step's results           those of all that it took
    write_backward   the new streams' gradient                   those of the branch output and of the maps

A connection that computes its maps in PyTorch has `gather`, the weighted sum alone, in place of a step. One with no
streams has `normalise`. An output that does not apply is empty.

`maps` is `[..., m]`: pre, post, comb. `projection` has z, then each stream's 1 / rms, and then the norm's. Both are
float32. A backend adds comb's gradient where it has both streams at hand: `cpu` in the read, and `triton` in the write.
"""

import inspect
import zlib
from collections.abc import Callable
from functools import cache, lru_cache, partial, wraps
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .reference import Settings, count_rows

Fill = Callable[..., None]  # Takes a launch's inputs, contiguous and not empty, any `Settings`, and the outputs.


class Launcher(Protocol):
    """`cpu/launch.py` or `gpu/launch.py`."""

    step: Fill
    step_backward: Fill
    write: Fill
    write_backward: Fill
    gather: Fill
    gather_backward: Fill
    normalise: Fill  # These two only on a CPU.
    normalise_backward: Fill
    tune: Callable[[torch.device, torch.dtype, int, int, int, bool], None]  # On a card: n, C, gate and delay.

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


def _filled_by(fill: Callable[[Launcher], Fill]) -> Callable[[Callable[..., Any]], Launch]:
    """Decorates a function that allocates the outputs, and has the launch's name and arguments."""
    return partial(_launch, fill)


def _launch(fill: Callable[[Launcher], Fill], allocate: Callable[..., Tensor | tuple[Tensor, ...]]) -> Launch:
    name = allocate.__name__.removeprefix("ops_")  # As it is called in a checkpoint's copy.
    # An operator takes no tuple of mixed types, so the settings follow its tensors one by one.
    names = [key for key in inspect.signature(allocate).parameters if key not in ("backend", *Settings._fields)]

    @wraps(allocate)
    def run(backend: str, *inputs: Any) -> Tensor | tuple[Tensor, ...]:
        result = allocate(backend, *inputs)
        outputs = result if isinstance(result, tuple) else (result,)
        if inputs[0].numel():
            *_, n, width = shape = inputs[0].shape
            settings = [Settings(*inputs[len(names) :])] if len(inputs) > len(names) else []
            sizes = _sizes(shape.numel() // (n * width), n, width, settings[0].gate if settings else 0)
            packed = [
                _packed(key, each, sizes[key]) if isinstance(each, Tensor) else each
                for key, each in zip(names, inputs, strict=False)
            ]
            fill(launcher(backend))(*packed, *settings, *outputs)
        else:
            for output in outputs:
                output.zero_()
        return result

    operator = torch.library.custom_op(f"{_NAMESPACE}::{name}", run, mutates_args=())
    operator.register_fake(allocate)
    return Launch(run, operator)


@lru_cache(maxsize=64)
def _sizes(tokens: int, n: int, width: int, gate: int) -> dict[str, int]:
    """The elements that a launch touches of each input."""
    rows = count_rows(n, gate)
    return {
        **dict.fromkeys(("streams", "last_streams", "grad"), tokens * n * width),
        **dict.fromkeys(("branch_output", "d_input"), tokens * width),
        **dict.fromkeys(("maps", "last_maps", "read_maps", "d_maps"), tokens * n * (n + 2)),
        **{"projection": tokens * (rows + n + 1), "inverse_rms": tokens},
        **{"fn": rows * n * width, "base": rows, "scale": 3, "gain": width},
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


def _like_if_given(tensor: Tensor | None, other: Tensor) -> Tensor:
    return other.new_empty(0) if tensor is None else _like(tensor)


@_filled_by(lambda launcher: launcher.step)
def step(
    backend: str,
    streams: Tensor,
    branch_output: Tensor | None,
    last_maps: Tensor | None,
    read_maps: Tensor | None,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    gain_eps: float,
    input_dtype: torch.dtype,
    iters: int,
    eps: float,
    norm_eps: float,
    rows_first: bool,
    eps_everywhere: bool,
    clamp_min: float,
    clamp_max: float,
    gate: int,
    is_delayed: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *tokens, n, width = streams.shape
    return (
        _like_if_given(None if branch_output is None else streams, streams),
        streams.new_empty((*tokens, width), dtype=input_dtype),
        fn.new_empty((*tokens, n * (n + 2))),
        fn.new_empty((*tokens, fn.shape[0] + n + 1)),
    )


@_filled_by(lambda launcher: launcher.step_backward)
def step_backward(
    backend: str,
    grad: Tensor,
    d_input: Tensor,
    d_maps: Tensor,
    streams: Tensor,
    last_streams: Tensor | None,
    branch_output: Tensor | None,
    last_maps: Tensor | None,
    read_maps: Tensor | None,
    fn: Tensor,
    base: Tensor,
    scale: Tensor,
    gain: Tensor | None,
    maps: Tensor,
    projection: Tensor,
    iters: int,
    eps: float,
    norm_eps: float,
    rows_first: bool,
    eps_everywhere: bool,
    clamp_min: float,
    clamp_max: float,
    gate: int,
    is_delayed: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`streams` are those that it read, and `last_streams` those that it wrote them from."""
    of_write = _like_if_given(branch_output, fn), _like_if_given(last_maps, fn)
    d_gain = fn.new_empty(0 if gain is None else gain.shape)
    return _like(streams), *of_write, _like_if_given(read_maps, fn), _like(fn), _like(base), _like(scale), d_gain


@_filled_by(lambda launcher: launcher.write)
def write(backend: str, streams: Tensor, branch_output: Tensor, maps: Tensor) -> Tensor:
    return _like(streams)


@_filled_by(lambda launcher: launcher.write_backward)
def write_backward(
    backend: str, grad: Tensor, streams: Tensor, branch_output: Tensor, maps: Tensor
) -> tuple[Tensor, Tensor]:
    return _like(branch_output), _like(maps)


@_filled_by(lambda launcher: launcher.gather)
def gather(backend: str, streams: Tensor, maps: Tensor) -> Tensor:
    return streams.new_empty((*streams.shape[:-2], streams.shape[-1]))


@_filled_by(lambda launcher: launcher.gather_backward)
def gather_backward(
    backend: str, grad: Tensor, d_input: Tensor, streams: Tensor, maps: Tensor
) -> tuple[Tensor, Tensor]:
    return _like(streams), _like(maps)


@_filled_by(lambda launcher: launcher.normalise)
def normalise(
    backend: str, streams: Tensor, gain: Tensor, gain_eps: float, input_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Of one stream, on a CPU: torch's own norm is fused only on a card. It also gives 1 / rms."""
    *tokens, _, width = streams.shape
    return streams.new_empty((*tokens, width), dtype=input_dtype), streams.new_empty(tokens, dtype=torch.float32)


@_filled_by(lambda launcher: launcher.normalise_backward)
def normalise_backward(
    backend: str, streams: Tensor, d_input: Tensor, gain: Tensor, inverse_rms: Tensor
) -> tuple[Tensor, Tensor]:
    return _like(streams), inverse_rms.new_empty(gain.shape)
