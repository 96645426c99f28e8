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
_WEIGHT_ARGUMENTS = ("fn", "fn_partials", "d_fn", "norm_weight", "norm_weight_partials", "d_norm_weight")
# This counts bytes, keyed by (kernel, (launch number, *program id), argument).
Moved = collections.Counter[tuple[str, tuple[int, ...], str]]


def _bytes_moved(step: Callable[[], object]) -> Moved:
    """Every load and store counts, however often an address comes back."""
    moved: Moved = collections.Counter()
    kernel, number, tensors, launch = "", 0, {}, GridExecutor.__call__

    def noting_launch(executor: Any, **arguments: Any) -> None:
        nonlocal kernel, number, tensors
        kernel, number = executor.fn.__name__, number + 1
        tensors = {name: arg for name, arg in arguments.items() if torch.is_tensor(arg)}
        launch(executor, **arguments)

    def counting(access: str, mask_at: int) -> Any:
        original = getattr(InterpreterBuilder, access)

        def count(builder: Any, pointers: Any, *args: Any) -> Any:
            addresses = np.unique(pointers.data[np.broadcast_to(args[mask_at].data, pointers.data.shape)])
            for name, tensor in tensors.items():
                if addresses.size and 0 <= int(addresses[0]) - tensor.data_ptr() < tensor.nbytes:
                    moved[kernel, (number, *builder.grid_idx), name] += addresses.size * tensor.itemsize
                    break
            return original(builder, pointers, *args)

        return mock.patch.object(InterpreterBuilder, access, count)

    launches = mock.patch.object(GridExecutor, "__call__", noting_launch)
    with launches, counting("create_masked_load", 0), counting("create_masked_store", 1):
        step()
    return moved


def bytes_by_kernel(step: Callable[[], object]) -> collections.Counter[str]:
    """The weights and their gradients are left out, since they do not grow with the tokens."""
    by_kernel = collections.Counter[str]()
    for (kernel, _, argument), size in _bytes_moved(step).items():
        by_kernel[kernel] += 0 if argument in _WEIGHT_ARGUMENTS else size
    return by_kernel


def traffic(tokens: int, width: int, is_fused: bool = False, is_delayed: bool = False) -> dict[str, float]:
    """Returns one sublayer's traffic by kernel, in C bf16 elements per token.

    A fused sublayer's traffic is the difference between stacks of two and of one.
    """
    streams = sublayers.random_streams(tokens, width, torch.bfloat16, CPU)
    if is_fused:
        two, one = (bytes_by_kernel(sublayers.ours_fused(streams, "triton", depth, is_delayed)) for depth in (2, 1))
        moved = two - one
    else:
        moved = bytes_by_kernel(sublayers.ours(streams, "triton"))
    return {kernel: size / (2 * tokens * width) for kernel, size in moved.items()}


@torch.no_grad()
def decoding(width: int, is_fused: bool = False) -> int:
    """For one token: the most bytes that one program moves, weights included."""
    streams = sublayers.random_streams(1, width, torch.bfloat16, CPU)
    if is_fused:
        stack = sublayers.fused_stack(streams, "triton", depth=2)[0]
        moved = _bytes_moved(lambda: stack(streams))
    else:
        weights = sublayers.random_weights(streams)
        moved = _bytes_moved(lambda: hyper_connect(streams, lambda hidden: hidden, *weights, backend="triton"))
    by_program = collections.Counter[Any]()
    for (kernel, program, _), size in moved.items():
        by_program[kernel, program] += size
    return max(by_program.values())


def launches(step: Callable[[], object]) -> list[tuple[str, int]]:
    """Returns each launch's kernel name and number of programs, without running the kernels."""
    with mock.patch.object(GridExecutor, "__call__", autospec=True) as launch:
        step()
    return [(call.args[0].fn.__name__, math.prod(call.args[0].grid)) for call in launch.call_args_list]


if __name__ == "__main__":
    streams = sublayers.random_streams(4096, 1280, torch.bfloat16, CPU)
    for title, step in (
        ("`hyper_connect`", sublayers.ours(streams, "triton")),
        ("A sublayer within a model, with its norm", sublayers.ours_fused(streams, "triton", depth=2)),
    ):
        is_fused = "model" in title
        moved, programs = traffic(37, 1280, is_fused), dict(reversed(launches(step)))
        rows = [(kernel, f"{size:.1f}C", str(programs[kernel])) for kernel, size in moved.items()]
        rows.append(("All", f"{sum(moved.values()):.1f}C", ""))
        print_table(
            f"{title}, in bf16, C = 1280", ("Kernel", "Traffic for each token", "Programs at 4096 tokens"), rows
        )
        print(f"\nOne token at C = 7168: at most {decoding(7168, is_fused) / 1024:.0f} KB for one program.")
    print(f"\nWithin a model, `single_pass` moves {sum(traffic(37, 1280, True, True).values()):.1f}C.")
