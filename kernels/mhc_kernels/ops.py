"""The launches that make up a fused connection, as functions and as torch operators.

This file allocates a launch's outputs, and a backend's launcher fills them. `arguments.py` has their names and shapes.
A backend adds comb's gradient where it has both streams at hand: `cpu` in the read, and `triton` in the write.
"""

import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, lru_cache, partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, cast, get_type_hints

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from .arguments import (
    GatherBackwardInputs,
    GatherGradients,
    GatherInputs,
    NormBackwardInputs,
    NormGradients,
    NormInputs,
    NormOutputs,
    StepBackwardInputs,
    StepGradients,
    StepInputs,
    StepOutputs,
    WriteBackwardInputs,
    WriteGradients,
    WriteInputs,
)
from .reference import SINKHORN, Settings, count_rows

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
Fill = Callable[[Inputs, Outputs], None]  # Fills the outputs. The inputs are contiguous, and have at least one token.


class Launcher(Protocol):
    """The module `cpu/launch.py` or `gpu/launch.py`."""

    step: Fill[StepInputs, StepOutputs]
    step_backward: Fill[StepBackwardInputs, StepGradients]
    write: Fill[WriteInputs, Tensor]
    write_backward: Fill[WriteBackwardInputs, WriteGradients]
    gather: Fill[GatherInputs, Tensor]
    gather_backward: Fill[GatherBackwardInputs, GatherGradients]
    normalise: Fill[NormInputs, NormOutputs]  # Only `cpu` has these two.
    normalise_backward: Fill[NormBackwardInputs, NormGradients]

    def obstacle(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Says why the kernels cannot run on such tensors, if there is a reason."""

    def autotuning(self) -> AbstractContextManager[None]:
        """Within it, a kernel chooses its settings at its first launch. Only `triton` has it."""


@cache
def launcher(backend: str) -> Launcher:
    """Imports the backend on first use, since Numba and Triton are slow to load and may be absent."""
    if backend == "cpu":
        from .cpu import launch as cpu_launch

        return cast(Launcher, cpu_launch)
    from .gpu import launch as gpu_launch

    return cast(Launcher, gpu_launch)


# Each checkpoint has a copy of this code, and copies in one process must not redefine each other's operators.
_NAMESPACE = "mhc" if __package__ == "mhc_kernels" else f"mhc_{zlib.crc32(__name__.encode()):08x}"
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    torch.dtype: "ScalarType",
    float: "float",
    int: "SymInt",
    bool: "bool",
}


class Launch(NamedTuple, Generic[Inputs, Outputs]):
    """Both ways to call a launch take the backend's name and the inputs."""

    directly: Callable[[str, Inputs], Outputs]
    through_operator: Callable[[str, Inputs], Outputs]
    operator: Callable[..., Any]  # It takes the backend's name and `operator_arguments(inputs)`.

    def suited_to(self, tensor: Tensor) -> Callable[[str, Inputs], Outputs]:
        """The dispatcher costs more than a small kernel, so it is used only when something traces or wraps the call."""
        is_traced = (
            torch.compiler.is_compiling()
            or type(tensor) is not Tensor
            or torch.overrides.has_torch_function((tensor,))
            or is_in_torch_dispatch_mode()
            or torch.jit.is_tracing()  # type: ignore[attr-defined]
        )
        return self.through_operator if is_traced else self.directly


def operator_arguments(inputs: Any) -> tuple[Any, ...]:
    """An operator takes no tuple of mixed types, so any settings, which come last, are passed one by one."""
    *others, last = inputs
    return (*others, *last) if isinstance(last, Settings) else (*others, last)


def _filled_by(
    fill: Callable[[Launcher], Fill[Inputs, Outputs]],
) -> Callable[[Callable[[Inputs], Outputs]], Launch[Inputs, Outputs]]:
    """Makes a launch of the function that allocates its outputs, whose name and annotations define the operator."""
    return partial(_launch, fill)


def _launch(fill: Callable[[Launcher], Fill[Any, Any]], allocate: Callable[[Any], Any]) -> Launch[Any, Any]:
    annotations = get_type_hints(allocate)
    inputs_type, outputs_type = annotations["inputs"], annotations["return"]
    has_settings, has_one_output = "settings" in inputs_type._fields, outputs_type is Tensor

    def directly(backend: str, inputs: Any) -> Any:
        outputs, like_streams = allocate(inputs), inputs[0]
        if like_streams.numel():
            sizes = _sizes(like_streams.shape, inputs.settings.gate if has_settings else SINKHORN)
            fill(launcher(backend))(_packed(inputs, sizes), outputs)
        else:
            for output in [outputs] if has_one_output else outputs:
                output.zero_()
        return outputs

    def named(arguments: tuple[Any, ...]) -> Any:
        """Undoes `operator_arguments`."""
        if not has_settings:
            return inputs_type(*arguments)
        count = len(Settings._fields)
        return inputs_type(*arguments[:-count], settings=Settings(*arguments[-count:]))

    def run_operator(backend: str, *arguments: Any) -> Any:
        outputs = directly(backend, named(arguments))
        return outputs if has_one_output else tuple(outputs)

    def fake_operator(backend: str, *arguments: Any) -> Any:
        outputs = allocate(named(arguments))
        return outputs if has_one_output else tuple(outputs)

    def through_operator(backend: str, inputs: Any) -> Any:
        outputs = operator(backend, *operator_arguments(inputs))
        return outputs if has_one_output else outputs_type(*outputs)

    name = allocate.__name__.removeprefix("ops_")  # It has that prefix in a checkpoint's copy.
    schema = _schema(inputs_type, outputs_type)
    operator = torch.library.custom_op(f"{_NAMESPACE}::{name}", run_operator, mutates_args=(), schema=schema)
    operator.register_fake(fake_operator)
    return Launch(directly, through_operator, operator)


def _schema(inputs_type: Any, outputs_type: Any) -> str:
    """Gives an operator's signature, such as `(str backend, Tensor streams, Tensor maps) -> Tensor`."""
    fields = get_type_hints(inputs_type)
    if fields.pop("settings", None):
        fields |= get_type_hints(Settings)
    arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields.items())
    results = "Tensor" if outputs_type is Tensor else f"({', '.join('Tensor' for _ in outputs_type._fields)})"
    return f"(str backend, {arguments}) -> {results}"


@lru_cache(maxsize=64)
def _sizes(streams_shape: torch.Size, gate: int) -> dict[str, int]:
    """Gives the number of elements that a launch touches of each input."""
    *_, n, width = streams_shape
    tokens, rows = streams_shape.numel() // (n * width), count_rows(n, gate)
    return {
        **dict.fromkeys(("streams", "last_streams", "grad"), tokens * n * width),
        **dict.fromkeys(("branch_output", "d_input"), tokens * width),
        **dict.fromkeys(("maps", "last_maps", "read_maps", "d_maps"), tokens * n * (n + 2)),
        **{"projection": tokens * (rows + n + 1), "inverse_rms": tokens},
        **{"fn": rows * n * width, "base": rows, "scale": 3, "norm_weight": width},
    }


def _packed(inputs: Any, sizes: dict[str, int]) -> Any:
    """Makes the inputs contiguous, and refuses one that has been resized or freed: the kernels check no bounds."""
    for name, tensor in zip(inputs._fields, inputs, strict=True):
        if tensor is None or name not in sizes:
            continue
        if (size := tensor.numel()) != sizes[name]:
            raise ValueError(
                f"{name} has been resized to {list(tensor.shape)}, where {sizes[name]:,} elements are needed."
            )
        try:
            storage = tensor.untyped_storage()
        except NotImplementedError as error:
            raise NotImplementedError(
                f"{name} has no memory of its own, as with batched gradients. That needs the 'reference' backend."
            ) from error
        is_packed = tensor.is_contiguous()
        if storage.nbytes() < (tensor.storage_offset() + (size if is_packed else _reach(tensor))) * tensor.itemsize:
            raise ValueError(f"The memory of {name} has been freed, and the connection still needs it.")
        if not is_packed:
            inputs = inputs._replace(**{name: tensor.contiguous()})
    return inputs


def _reach(tensor: Tensor) -> int:
    """Counts the places in its storage from its first element to its last."""
    return 1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def _like_if_given(tensor: Tensor | None, other: Tensor) -> Tensor:
    return other.new_empty(0) if tensor is None else _like(tensor)


@_filled_by(lambda launcher: launcher.step)
def step(inputs: StepInputs) -> StepOutputs:
    streams, fn = inputs.streams, inputs.fn
    *tokens, n, width = streams.shape
    return StepOutputs(
        new_streams=streams.new_empty(0) if inputs.branch_output is None else _like(streams),
        branch_input=streams.new_empty((*tokens, width), dtype=inputs.input_dtype),
        maps=fn.new_empty((*tokens, n * (n + 2))),
        projection=fn.new_empty((*tokens, fn.shape[0] + n + 1)),
    )


@_filled_by(lambda launcher: launcher.step_backward)
def step_backward(inputs: StepBackwardInputs) -> StepGradients:
    fn = inputs.fn
    return StepGradients(
        d_streams=_like(inputs.streams),
        d_output=_like_if_given(inputs.branch_output, fn),
        d_last_maps=_like_if_given(inputs.last_maps, fn),
        d_read_maps=_like_if_given(inputs.read_maps, fn),
        d_fn=_like(fn),
        d_base=_like(inputs.base),
        d_scale=_like(inputs.scale),
        d_norm_weight=fn.new_empty(0 if inputs.norm_weight is None else inputs.norm_weight.shape),
    )


@_filled_by(lambda launcher: launcher.write)
def write(inputs: WriteInputs) -> Tensor:
    return _like(inputs.streams)


@_filled_by(lambda launcher: launcher.write_backward)
def write_backward(inputs: WriteBackwardInputs) -> WriteGradients:
    return WriteGradients(d_output=_like(inputs.branch_output), d_maps=_like(inputs.maps))


@_filled_by(lambda launcher: launcher.gather)
def gather(inputs: GatherInputs) -> Tensor:
    *tokens, _, width = inputs.streams.shape
    return inputs.streams.new_empty((*tokens, width))


@_filled_by(lambda launcher: launcher.gather_backward)
def gather_backward(inputs: GatherBackwardInputs) -> GatherGradients:
    return GatherGradients(d_streams=_like(inputs.streams), d_maps=_like(inputs.maps))


@_filled_by(lambda launcher: launcher.normalise)
def normalise(inputs: NormInputs) -> NormOutputs:
    streams = inputs.streams
    *tokens, _, width = streams.shape
    return NormOutputs(
        branch_input=streams.new_empty((*tokens, width), dtype=inputs.input_dtype),
        inverse_rms=streams.new_empty(tokens, dtype=torch.float32),
    )


@_filled_by(lambda launcher: launcher.normalise_backward)
def normalise_backward(inputs: NormBackwardInputs) -> NormGradients:
    d_norm_weight = inputs.inverse_rms.new_empty(inputs.norm_weight.shape)
    return NormGradients(d_streams=_like(inputs.streams), d_norm_weight=d_norm_weight)
