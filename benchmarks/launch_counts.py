"""Bytes and programs of the Triton backend, counted in the interpreter: python benchmarks/launch_counts.py"""

import collections
import math
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import.

import numpy as np
import torch
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

import sublayers
from mhc_kernels import hyper_connect
from timing import print_table

CPU = torch.device("cpu")
Moved = collections.Counter[tuple[str, tuple[int, ...], str]]  # Bytes, by kernel, program and argument.


def _bytes_moved(step: Callable[[], object]) -> Moved:
    """Every load and store counts, however often an address comes back."""
    moved: Moved = collections.Counter()
    kernel, tensors, launch = "", {}, GridExecutor.__call__

    def noting_launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal kernel, tensors
        kernel = executor.fn.__name__
        tensors = {name: arg for name, arg in zip(executor.arg_names, args, strict=False) if torch.is_tensor(arg)}
        launch(executor, *args, **kwargs)

    def counting(access: str, mask_at: int) -> Any:
        original = getattr(InterpreterBuilder, access)

        def count(builder: Any, pointers: Any, *args: Any) -> Any:
            addresses = np.unique(pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape)])
            for name, tensor in tensors.items():
                if addresses.size and 0 <= int(addresses[0]) - tensor.data_ptr() < tensor.nbytes:
                    moved[kernel, builder.grid_idx, name] += addresses.size * tensor.itemsize
                    break
            return original(builder, pointers, *args)

        return mock.patch.object(InterpreterBuilder, access, count)

    launches = mock.patch.object(GridExecutor, "__call__", noting_launch)
    with launches, counting("create_masked_load", 0), counting("create_masked_store", 1):
        step()
    return moved


def traffic(tokens: int, width: int) -> dict[str, float]:
    """Of one sublayer by kernel, in C bf16 elements for each token. `fn` and its gradient do not grow with those."""
    step = sublayers.ours(sublayers.random_streams(tokens, width, torch.bfloat16, CPU), "triton")
    by_kernel: dict[str, float] = collections.defaultdict(float)
    for (kernel, _, argument), size in _bytes_moved(step).items():
        by_kernel[kernel] += (argument not in ("fn", "fn_shares", "d_fn")) * size / (2 * tokens * width)
    return by_kernel


@torch.no_grad()
def decoding(width: int) -> tuple[int, int]:
    """For one token: the most bytes that one program moves, weights included, and the launches."""
    streams = sublayers.random_streams(1, width, torch.bfloat16, CPU)
    weights, by_program = sublayers.random_weights(streams), collections.Counter[Any]()
    moved = _bytes_moved(lambda: hyper_connect(streams, lambda hidden: hidden, *weights, backend="triton"))
    for (kernel, program, _), size in moved.items():
        by_program[kernel, program] += size
    return max(by_program.values()), len({kernel for kernel, _ in by_program})


def training_programs(tokens: int, width: int) -> dict[str, int]:
    programs = {}

    def only_count(executor: Any, *args: Any, **kwargs: Any) -> None:
        programs[executor.fn.__name__] = math.prod(executor.grid)

    with mock.patch.object(GridExecutor, "__call__", only_count):
        sublayers.ours(sublayers.random_streams(tokens, width, torch.bfloat16, CPU), "triton")()
    return programs


if __name__ == "__main__":
    moved, programs, (most_bytes, launches) = traffic(37, 1280), training_programs(4096, 1280), decoding(7168)
    rows = [(kernel, f"{moved[kernel]:.1f}C", str(count)) for kernel, count in programs.items()]
    rows.append(("All", f"{sum(moved.values()):.1f}C", ""))
    print_table("One sublayer in bf16, C = 1280", ("Kernel", "Traffic for each token", "Programs at 4096 tokens"), rows)
    print(f"\nOne token at C = 7168: {launches} launches, and at most {most_bytes / 1024:.0f} KB for one program.")
