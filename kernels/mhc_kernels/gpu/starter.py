"""Starts a kernel. All that does not depend on the token count is worked out once: a small step waits for Python."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from . import forward
from .autotune import Options, fastest
from .tuning import Form, Tiling

INTERPRETED = not isinstance(forward.read_kernel, triton.JITFunction)
Programs = tuple[int, int, int]
Argument = Tensor | tuple[Tensor, ...] | None  # The tensors of a tuple have one dtype.
Tensors = Mapping[str, Argument]
Grid = Callable[[int, Options], Programs]  # A grid is computed from the token count and the kernel's options.

_REUSES_BUILDS = not INTERPRETED and torch.version.hip is None
WARPS_PER_SM = 8  # This many warps fit on one SM if each thread uses the maximum number of registers.
_is_tuning: ContextVar[bool] = ContextVar("is_tuning", default=False)


@contextmanager
def autotuning() -> Iterator[None]:
    """Turns on autotuning: a kernel's first launch tries its settings on the given tensors, and keeps the best."""
    token = _is_tuning.set(True)
    try:
        yield
    finally:
        _is_tuning.reset(token)


def ceil_div(size: int, part: int) -> int:
    return -(-size // part)


class Gpu(NamedTuple):
    multiprocessors: int
    capability: int  # 90 stands for compute capability 9.0.


def gpu_of(device: torch.device) -> Gpu:
    """Describes a device's GPU. The interpreter stands in for an H100."""
    if device.type != "cuda":
        return Gpu(multiprocessors=132, capability=90)
    properties = torch.cuda.get_device_properties(device)
    return Gpu(properties.multi_processor_count, capability=10 * properties.major + properties.minor)


class _Build(NamedTuple):
    """A compiled kernel, which takes its arguments by position: the tensors, the scalars, `tokens` and the options."""

    compiled: Any
    constants: Options  # The options and scalars that are the same in every launch.
    tensors_in_order: Callable[[Tensors], tuple[Any, ...]]
    scalars: tuple[Any, ...]
    options: tuple[Any, ...]

    @classmethod
    def of(cls, compiled: Any, names: list[str], tensor_count: int, constants: Options) -> "_Build":
        place = names.index("tokens")
        scalars = tuple(constants[name] for name in names[tensor_count:place])
        options = tuple(constants[name] for name in names[place + 1 :])
        return cls(compiled, constants, itemgetter(*names[:tensor_count]), scalars, options)


class Starter:
    """Starts one design's kernels, for tensors of one device, dtype and shape of a token."""

    def __init__(self, constants: Options) -> None:
        """A kernel gets each of the `constants` that it has an argument for."""
        self._constants = constants
        self._options: dict[object, Options] = {}
        self._builds: dict[object, _Build] = {}

    def tilings(self, form: Form) -> list[Tiling]:
        """Returns the default launch settings, and then any others that the autotuner may choose."""
        raise NotImplementedError

    def candidates(self, form: Form) -> list[Options]:
        return [self.options_for(form.kernel, tiling) for tiling in self.tilings(form)]

    def options_for(self, kernel: Any, tiling: Tiling) -> Options:
        constants = self._constants | {"BLOCK_T": tiling.tokens, "BLOCK_C": tiling.columns, "STAGES": tiling.stages}
        named = {name: value for name, value in constants.items() if name in kernel.arg_names}
        # Triton 3.10 turns floating-point fusion (FMA) off by default.
        return named | {"num_warps": tiling.warps, "num_stages": tiling.stages, "enable_fp_fusion": True}

    def start(self, form: Form, grid: Grid, tokens: int, tensors: Tensors, **scalars: object) -> None:
        """Launches the kernel with `tokens`, and with the tensors and scalars under the names of its arguments."""
        # Triton's lookup of the compiled kernel takes longer than the launch, so it is cached here. On NVIDIA, Triton
        # specialises on dtype, alignment and integer width, so one build serves all usual calls.
        kernel = form.kernel
        dtypes = [
            None
            if each is None
            else _type_of_all(each)
            if isinstance(each, tuple)
            else "unaligned"
            if each.data_ptr() % 16
            else each.dtype
            for each in tensors.values()
        ]
        # Each kernel has one call site, so its arguments always come in the same order.
        key = kernel.__name__, *dtypes, *scalars.values()
        is_usual = _REUSES_BUILDS and tokens < 2**31
        if is_usual and (build := self._builds.get(key)):
            launch = build.compiled[grid(tokens, build.constants)]
            launch(*build.tensors_in_order(tensors), *build.scalars, tokens, *build.options)
            return
        if "unaligned" in dtypes:
            self.start(form, grid, tokens, {name: _aligned(each) for name, each in tensors.items()}, **scalars)
            return

        # A build's settings are fixed at its first launch, so that the code that runs is the code that was checked.
        compiled_in = (
            kernel.__name__,
            *tensors,
            *dtypes,
            *[(name, value) for name, value in scalars.items() if name.isupper()],
        )
        if compiled_in not in self._options:
            options, *others = candidates = self.candidates(form)
            if others and _is_tuning.get():
                options = fastest(form, partial(grid, tokens), {**tensors, **scalars, "tokens": tokens}, candidates)
            self._options[compiled_in] = options
        constants = self._options[compiled_in] | scalars
        compiled = kernel[grid(tokens, constants)](**tensors, tokens=tokens, **constants)
        if is_usual and compiled is not None:
            self._builds[key] = _Build.of(compiled, kernel.arg_names, len(tensors), constants)


def _type_of_all(tensors: tuple[Tensor, ...]) -> object:
    for tensor in tensors:
        if tensor.data_ptr() % 16:
            return "unaligned"
    return tensors[0].dtype, len(tensors)


def _aligned(tensor: Any) -> Any:
    """Copies an input that is not on a 16-byte boundary, which would need a build of its own that nothing has checked.

    A parameter in ZeRO's or FSDP's flat buffer may be one. Outputs are new tensors, and so are always aligned.
    """
    if isinstance(tensor, tuple):
        return tuple(map(_aligned, tensor))
    return tensor.clone() if tensor is not None and tensor.data_ptr() % 16 else tensor
