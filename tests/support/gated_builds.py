"""Compiles the gated residual's Triton kernels for a GPU that is not there, and prints JSON.

    python gated_builds.py TARGET TOKENS,N,C,RANK,DTYPE,WEIGHT_DTYPE[,modules]...

For a target such as sm90 it describes each build, as `triton_builds.py` does. For `ttsem` it runs what the compiler
made for an H100, as `compiled_kernels.py` does, and gives the errors against float64.
"""

import json
import sys
from functools import partial

import torch
from triton.backends.compiler import GPUTarget

from mhc_kernels.gpu import launch
from support.gated_cases import errors_with_gradients, errors_without_gradients, make_inputs, on_backend
from support.triton_builds import describe, record_builds


def case_of(shape, device):
    tokens, n, width, rank, dtype, weight_dtype, *as_modules = shape.split(",")
    sizes, dtypes = map(int, (n, width, rank)), (getattr(torch, dtype), getattr(torch, weight_dtype))
    torch.manual_seed(0)
    with torch.device(device):
        inputs = make_inputs((int(tokens),), *sizes, *dtypes, device=device)
    return partial(on_backend, "triton", as_modules=bool(as_modules)), inputs


def built(name, shapes):
    target = GPUTarget("cuda", int(name[2:]), 32) if name.startswith("sm") else GPUTarget("hip", name, 64)
    builds, report = record_builds(target), {}
    for shape in shapes:
        function, inputs = case_of(shape, "meta")
        with torch.no_grad():
            function(inputs)
        sum(each.sum() for each in function({key: each.requires_grad_() for key, each in inputs.items()})).backward()
        report[shape] = [describe(kernel, target) for kernel in {each.hash: each for each in builds}.values()]
        builds.clear()
    return report


def run_compiled(shapes):
    from ttsem import harness, mlir, sanitize

    from support.compiled_kernels import after_the_gpu_passes

    mlir.enable_generic_printing()
    harness.ir_for_launch, sanitize._check_shared, report = after_the_gpu_passes, lambda *_: None, {}
    for shape in shapes:
        case = case_of(shape, "cpu")
        with sanitize.session(90, cuda_is_cpu=False):
            report[shape] = errors_with_gradients(*case) | errors_without_gradients(*case)
    return report


if __name__ == "__main__":
    name, *shapes = sys.argv[1:]
    launch.obstacle = lambda *_: None
    print(json.dumps(run_compiled(shapes) if name == "ttsem" else built(name, shapes)))
