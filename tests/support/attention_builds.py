"""Compiles the Triton kernels of attention residuals for a GPU that is not there, and prints what came out as JSON.

    python attention_builds.py TARGET [--tuned] C,DTYPE,QUERIES[,inkling]...

Each shape is launched with two numbers of tokens and of sources, and with later gradients and without.
"""

import json
import sys
from contextlib import nullcontext

import torch
from triton.backends.compiler import GPUTarget

from mhc_kernels.attention.autograd import fused_attention
from mhc_kernels.attention_arguments import AttendInputs, AttentionSettings
from mhc_kernels.gpu import starter
from support.triton_builds import describe, record_builds, try_all


def launch_both(width, dtype, queries, is_inkling, tokens, finished, is_read_later):
    def new(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    inputs = AttendInputs(
        running=new(tokens, width),
        branch_output=new(tokens, width),
        stack=new(tokens, finished, width) if is_inkling else None,
        blocks=[] if is_inkling else [new(tokens, width) for _ in range(finished)],
        queries=new(queries, width, dtype=torch.float32),
        norm_weights=[new(width) for _ in range(queries)],
        sum_dtype=torch.float32 if is_inkling and queries == 1 else dtype,
        input_dtype=dtype,
        settings=AttentionSettings(normalises_values=is_inkling),
    )
    branch_inputs, sources = fused_attention("triton", inputs, has_backward=True)
    outputs = branch_inputs + sources * is_read_later
    torch.autograd.backward(outputs, [torch.empty_like(each) for each in outputs])


if __name__ == "__main__":
    name, *shapes = sys.argv[1:]
    target = GPUTarget("cuda", int(name[2:]), 32) if name.startswith("sm") else GPUTarget("hip", name, 64)
    builds, report, starter.fastest = record_builds(target), {}, try_all
    is_tuned = shapes[0] == "--tuned"
    for shape in shapes[is_tuned:]:
        width, dtype, queries, *is_inkling = shape.split(",")
        sizes = int(width), getattr(torch, dtype), int(queries), bool(is_inkling)
        with starter.autotuning() if is_tuned else nullcontext():
            launch_both(*sizes, tokens=4096, finished=8, is_read_later=True)
            launch_both(*sizes, tokens=1, finished=1, is_read_later=False)
        report[shape] = [describe(kernel, target) for kernel in {kernel.hash: kernel for kernel in builds}.values()]
        builds.clear()
    print(json.dumps(report, indent=1))
