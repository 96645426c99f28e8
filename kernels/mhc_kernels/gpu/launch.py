"""The launches of the `triton` path, as `launches.Launcher` defines them."""

from contextlib import nullcontext
from typing import Any

import torch
import triton
from torch import Tensor

from . import backward, forward
from .tuning import MAX_FN_SHARES, Tiling, tiling_for

INTERPRETED = not isinstance(forward.read_kernel, triton.JITFunction)


def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    if INTERPRETED and device.type == "cpu":
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and it needs a GPU, or CPU tensors and TRITON_INTERPRET=1"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs an NVIDIA GPU of compute capability 8.0 or more"
    return None


def _precision(dtype: torch.dtype) -> str:
    """Products run on tensor cores with each operand cut into bf16 pieces: 24 bits in all for float32, else 16."""
    if INTERPRETED:
        return "ieee"  # The interpreter has no such modes.
    return "bf16x6" if dtype == torch.float32 else "bf16x3"


def _count_tokens(streams: Tensor) -> int:
    return streams.shape[:-2].numel()


def _count_blocks(streams: Tensor, tiling: Tiling) -> int:
    return -(-_count_tokens(streams) // tiling.tokens)


def _tiling(launch: str, streams: Tensor) -> Tiling:
    return tiling_for(launch, streams.shape[-2], streams.dtype)


def _start(kernel: Any, grid: tuple[int, ...], tiling: Tiling, *args: Any, **constants: object) -> None:
    device = args[0].device
    # Triton launches on the current device, whichever one holds the tensors.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        kernel[grid](
            *args,
            **{name: value for name, value in constants.items() if name in kernel.arg_names},
            BLOCK_T=tiling.tokens,
            BLOCK_C=tiling.columns,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            enable_fp_fusion=True,  # Triton 3.10 turns it off by default.
        )


def _constants(streams: Tensor) -> dict[str, object]:
    """What follows from the streams. Each kernel takes those that it names."""
    n, width = streams.shape[-2:]
    return {
        "tokens": _count_tokens(streams),
        "N": n,
        "C": width,
        "PAD_N": 1 << (n - 1).bit_length(),
        # Room for the projection's last column, and the least that tl.dot takes.
        "PAD_M": max(16, 1 << (n * (n + 2)).bit_length()),
        "PRECISION": _precision(streams.dtype),
    }


def _start_by_token(launch: str, kernel: Any, streams: Tensor, *args: Tensor, **scalars: float) -> None:
    tiling = _tiling(launch, streams)
    _start(kernel, (_count_blocks(streams, tiling),), tiling, streams, *args, **scalars, **_constants(streams))


def _add_shares(shares: Tensor, result: Tensor) -> None:
    size = result.numel()
    tiling = Tiling(tokens=16, columns=256, warps=4, stages=1) if size > 256 else Tiling(128, 32, 4, 1)
    _start(backward.add_shares_kernel, (-(-size // tiling.columns),), tiling, shares, result, len(shares), SIZE=size)


def read(
    streams: Tensor, fn: Tensor, base: Tensor, scale: Tensor, iters: int, eps: float, norm_eps: float, *outputs: Tensor
) -> None:
    tensors = streams, fn, base, scale, *outputs
    _start_by_token("read", forward.read_kernel, *tensors, eps=eps, norm_eps=norm_eps, ITERS=iters)


def write(streams: Tensor, branch_output: Tensor, maps: Tensor, new_streams: Tensor) -> None:
    _start_by_token("write", forward.write_kernel, streams, branch_output, maps, new_streams)


def write_backward(grad: Tensor, branch_output: Tensor, maps: Tensor, d_output: Tensor, d_maps: Tensor) -> None:
    _start_by_token("write_backward", backward.write_backward_kernel, grad, branch_output, maps, d_output, d_maps)


def read_backward(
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
    d_streams: Tensor,
    d_fn: Tensor,
    d_base: Tensor,
    d_scale: Tensor,
) -> None:
    map_grads, logit_grads, product_grads = (torch.empty_like(maps) for _ in range(3))
    divisors = fn.new_empty(_count_tokens(streams), 2 * iters - 1, streams.shape[-2])
    blocks = _count_blocks(streams, _tiling("read_backward", streams))
    base_shares, scale_shares = fn.new_empty(blocks, len(base)), fn.new_empty(blocks, 3)
    inputs = grad, d_input, d_maps, streams, fn, base, scale, maps, projection
    outputs = map_grads, divisors, logit_grads, d_streams, product_grads, base_shares, scale_shares
    _start_by_token("read_backward", backward.read_backward_kernel, *inputs, *outputs, eps=eps, ITERS=iters)

    tiling = _tiling("fn_gradient", streams)
    fn_shares = fn.new_empty(min(MAX_FN_SHARES, _count_blocks(streams, tiling)), *fn.shape)
    grid = -(-fn.shape[1] // tiling.columns), len(fn_shares)
    _start(backward.fn_gradient_kernel, grid, tiling, streams, product_grads, fn_shares, **_constants(streams))

    for shares, result in ((fn_shares, d_fn), (base_shares, d_base), (scale_shares, d_scale)):
        _add_shares(shares, result)


def gather(streams: Tensor, maps: Tensor, branch_input: Tensor) -> None:
    _start_by_token("write", forward.gather_kernel, streams, maps, branch_input)  # It has the write-back's loop.


def gather_backward(grad: Tensor, *tensors: Tensor) -> None:
    _start_by_token("write_backward", backward.gather_backward_kernel, grad, *tensors)
