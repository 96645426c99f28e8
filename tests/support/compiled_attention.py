"""Runs attention residuals as Triton's compiler makes them for an H100, and prints their errors as JSON.

See `compiled_kernels.py`.
"""

import json

import torch
from ttsem import harness, mlir, sanitize

from mhc_kernels.gpu import attention_starter, launch, starter
from support.attention_cases import INKLING, AttentionCase, attention_errors
from support.compiled_kernels import after_the_gpu_passes

CASES = {
    "float32": AttentionCase(tokens=(19,), width=200, blocks=4, output_dtype=torch.float32),
    "float16": AttentionCase(width=33, dtype=torch.float16, has_norm=False, is_read_later=False),
    "bfloat16": INKLING._replace(tokens=(2,), width=1280, blocks=1),
}

if __name__ == "__main__":
    mlir.enable_generic_printing()
    harness.ir_for_launch = after_the_gpu_passes
    sanitize._check_shared = launch.obstacle = lambda *_: None
    # So few programs that each loops over tokens.
    attention_starter.gpu_of = lambda device: starter.Gpu(multiprocessors=1, capability=90)
    report = {}
    for dtype, case in CASES.items():
        with sanitize.session(90, cuda_is_cpu=False):
            report[dtype] = attention_errors("triton", case)
    print(json.dumps(report))
