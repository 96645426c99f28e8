"""Makes a launch, which is a function and a torch operator at once, out of the function that allocates its outputs.

A launch takes a named tuple. Its fields are tensors, lists of tensors and scalars, and the last may be a named tuple
of scalars that is called `settings`. It gives a tensor, or a named tuple of tensors and lists of tensors.
"""

import zlib
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, Generic, NamedTuple, TypeVar, get_type_hints

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

Inputs = TypeVar("Inputs")
Outputs = TypeVar("Outputs")
# A `Fill` writes the outputs in place. Its inputs are contiguous, and have at least one token.
Fill = Callable[[Inputs, Outputs], None]
# This takes the inputs, and returns how many elements of each a kernel touches.
Sizes = Callable[[Any], Mapping[str, int]]


@cache
def launcher(backend: str) -> Any:
    """Imports `cpu/launch.py` or `gpu/launch.py` on first use: Numba and Triton are slow to load, and may be absent.

    Each has a `Fill` for every launch, and `obstacle(device, dtype)`, which says why it cannot run on such tensors.
    """
    if backend == "cpu":
        from .cpu import launch as cpu_launch

        return cpu_launch
    from .gpu import launch as gpu_launch

    return gpu_launch


# Each checkpoint has a copy of this code, and copies in one process must not redefine each other's operators.
_NAMESPACE = "mhc" if __package__ == "mhc_kernels" else f"mhc_{zlib.crc32(__name__.encode()):08x}"
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    torch.dtype: "ScalarType",
    float: "float",
    int: "SymInt",
    bool: "bool",
}


class Launch(NamedTuple, Generic[Inputs, Outputs]):
    """Both ways to call a launch take the backend's name and the inputs."""

    directly: Callable[[str, Inputs], Outputs]
    through_operator: Callable[[str, Inputs], Outputs]
    operator: Callable[..., Any]  # This takes the backend's name and `operator_arguments(inputs)`.

    def suited_to(self, tensor: Tensor) -> Callable[[str, Inputs], Outputs]:
        """Picks the plain function, unless something traces or wraps the call.

        The dispatcher costs more than a small kernel.
        """
        is_traced = (
            torch.compiler.is_compiling()
            or type(tensor) is not Tensor
            or torch.overrides.has_torch_function((tensor,))
            or is_in_torch_dispatch_mode()
            or torch.jit.is_tracing()  # type: ignore[attr-defined]
        )
        return self.through_operator if is_traced else self.directly


def operator_arguments(inputs: Any) -> tuple[Any, ...]:
    """Flattens the inputs. An operator takes no tuple of mixed types, so any settings are passed one by one, last."""
    *others, last = inputs
    return (*others, *last) if inputs._fields[-1] == "settings" else (*others, last)


def filled_by(
    fill: Callable[[Any], Fill[Any, Any]], sizes: Sizes
) -> Callable[[Callable[[Inputs], Outputs]], Launch[Inputs, Outputs]]:
    """Makes a launch of the function that allocates its outputs, whose name and annotations define the operator.

    Args:
        fill: Picks the function that fills the outputs from a backend's `launcher`.
        sizes: Gives the inputs' sizes, which are checked before each launch.
    """
    return partial(_launch, fill, sizes)


def _launch(fill: Callable[[Any], Fill[Any, Any]], sizes: Sizes, allocate: Callable[[Any], Any]) -> Launch[Any, Any]:
    annotations = get_type_hints(allocate)
    inputs_type, outputs_type = annotations["inputs"], annotations["return"]
    settings_type, has_one_output = get_type_hints(inputs_type).get("settings"), outputs_type is Tensor

    def directly(backend: str, inputs: Any) -> Any:
        outputs, first = allocate(inputs), inputs[0]
        if (first[0] if type(first) is list else first).numel():
            fill(launcher(backend))(_packed(inputs, sizes(inputs)), outputs)
        else:
            for output in [outputs] if has_one_output else outputs:
                for tensor in output if type(output) is list else [output]:
                    tensor.zero_()
        return outputs

    def named(arguments: tuple[Any, ...]) -> Any:
        """Undoes `operator_arguments`."""
        if settings_type is None:
            return inputs_type(*arguments)
        count = len(settings_type._fields)
        return inputs_type(*arguments[:-count], settings=settings_type(*arguments[-count:]))

    def run_operator(backend: str, *arguments: Any) -> Any:
        outputs = directly(backend, named(arguments))
        return outputs if has_one_output else tuple(outputs)

    def fake_operator(backend: str, *arguments: Any) -> Any:
        outputs = allocate(named(arguments))
        return outputs if has_one_output else tuple(outputs)

    def through_operator(backend: str, inputs: Any) -> Any:
        outputs = operator(backend, *operator_arguments(inputs))
        return outputs if has_one_output else outputs_type(*outputs)

    name = allocate.__name__.removeprefix("ops_")  # The function has this prefix in a checkpoint's copy of the code.
    schema = _schema(inputs_type, outputs_type)
    operator = torch.library.custom_op(f"{_NAMESPACE}::{name}", run_operator, mutates_args=(), schema=schema)
    operator.register_fake(fake_operator)
    return Launch(directly, through_operator, operator)


def _schema(inputs_type: Any, outputs_type: Any) -> str:
    """Returns an operator's signature, such as `(str backend, Tensor streams, Tensor maps) -> Tensor`."""
    fields = get_type_hints(inputs_type)
    if settings_type := fields.pop("settings", None):
        fields |= get_type_hints(settings_type)
    arguments = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in fields.items())
    if outputs_type is Tensor:
        return f"(str backend, {arguments}) -> Tensor"
    results = ", ".join(_SCHEMA_TYPES[kind] for kind in get_type_hints(outputs_type).values())
    return f"(str backend, {arguments}) -> ({results})"


def _packed(inputs: Any, sizes: Mapping[str, int]) -> Any:
    """Makes the inputs contiguous. Each tensor in a list has the size that is given for the list."""
    for name, given in zip(inputs._fields, inputs, strict=True):
        if given is None or name not in sizes:
            continue
        if type(given) is list:
            if not all([_check_memory(name, tensor, sizes[name]) for tensor in given]):  # noqa: C419
                inputs = inputs._replace(**{name: [tensor.contiguous() for tensor in given]})
        elif not _check_memory(name, given, sizes[name]):
            inputs = inputs._replace(**{name: given.contiguous()})
    return inputs


def _check_memory(name: str, tensor: Tensor, size: int) -> bool:
    """Refuses a tensor that has been resized or freed, since the kernels check no bounds. Tells if it is contiguous."""
    if tensor.numel() != size:
        raise ValueError(f"{name} has been resized to {list(tensor.shape)}, but the kernel needs {size:,} elements.")
    try:
        storage = tensor.untyped_storage()
    except NotImplementedError as error:
        raise NotImplementedError(
            f"{name} has no memory of its own, as with batched gradients. Use the 'reference' backend."
        ) from error
    is_packed = tensor.is_contiguous()
    if storage.nbytes() < (tensor.storage_offset() + (size if is_packed else _storage_span(tensor))) * tensor.itemsize:
        raise ValueError(f"The memory of {name} has been freed, and the connection still needs it.")
    return is_packed


def _storage_span(tensor: Tensor) -> int:
    """Counts the places in its storage from its first element to its last."""
    return 1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))


def empty_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def empty_like_if_given(tensor: Tensor | None, other: Tensor) -> Tensor:
    """Allocates an output, which is empty if it does not apply, since an operator cannot return None."""
    return other.new_empty(0) if tensor is None else empty_like(tensor)
