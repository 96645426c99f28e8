"""A Triton driver for an H100 that is not there: kernels are compiled and called as usual, and nothing runs."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from mhc_kernels.gpu import launch


def install(
    on_launch: Callable[[Any, tuple[Any, ...]], None] = lambda metadata, args: None, benchmark: Any = None
) -> None:
    """From now on the `triton` backend takes CPU tensors. Leave TRITON_INTERPRET unset."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_benchmarker=lambda: benchmark,
            launcher_cls=lambda source, metadata: lambda *args: on_launch(metadata, args),
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": 227 << 10},
                load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            ),
        )
    )
    launch.obstacle = lambda device, dtype: None
