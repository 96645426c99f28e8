"""Runs what Triton's compiler makes for an H100 on the CPU, with ttsem, and prints its errors against float64 as JSON.

    python compiled_kernels.py TOKENS,N,C,DTYPE[,KIND]...

With a kind, it runs two connections of that kind with their norms, fused and unfused. With `loss` in its place, it
runs the cross-entropy of three tokens over a vocabulary of C.

Unlike the interpreter, that has the pipelined loops and the tensor cores' bf16 pieces. ttsem raises on an access out
of bounds, and on a race between programs.
"""

import json
import sys

import torch
from ttsem import harness, mlir, sanitize

from mhc_kernels.cross_entropy import CrossEntropyVariant
from mhc_kernels.gpu import launch
from support.kernel_cases import evaluate, make_case, relative_error, with_free_maps
from support.step_cases import make_inputs, results


def after_the_gpu_passes(record, stage, target):
    return mlir.to_generic(harness._stage_text(record, "ttgir", target), None)


def errors_of(case):
    def fixed_output(hidden):  # Then no rounding to 16 bits comes before the weights' gradients.
        return 0 * hidden + case.upstream[:, 0].to(hidden)

    errors = {}
    for variant, options in {
        "mhc": {},
        "products": {"branch": fixed_output},
        "own": {"connect": with_free_maps},
    }.items():
        expected = evaluate("reference", case.to(torch.float64), **options)
        with sanitize.session(90, cuda_is_cpu=False):
            actual = evaluate("triton", case, **options)
        errors[variant] = {name: relative_error(actual[name], expected[name]) for name in expected}
    return errors


def step_errors(kind, *sizes):
    inputs, errors = make_inputs(kind, *sizes), {}
    expected = results("float64", kind, *inputs)
    for variant in ("fused", "unfused"):
        with sanitize.session(90, cuda_is_cpu=False):
            actual = results("triton", kind, *inputs, is_fused=variant == "fused")
        errors[variant] = {name: relative_error(actual[name], expected[name]) for name in expected}
    return errors


def loss_errors(tokens, n, width, dtype):
    variant, targets = CrossEntropyVariant(torch.device("cpu"), dtype, width), torch.tensor([width - 1, -100, 0])
    inputs = {"logits": (4 * torch.randn(tokens, width)).to(dtype), "targets": targets}
    expected = variant.in_float64("triton", inputs | {"logits": inputs["logits"].double()})
    with sanitize.session(90, cuda_is_cpu=False):
        actual = variant.fused("triton", inputs)
    return {name: relative_error(actual[name], expected[name]) for name in expected}


if __name__ == "__main__":
    mlir.enable_generic_printing()
    harness.ir_for_launch = after_the_gpu_passes
    sanitize._check_shared = launch.obstacle = lambda *_: None
    report = {}
    for shape in sys.argv[1:]:
        tokens, n, width, dtype, *kind = shape.split(",")
        tokens, *sizes = int(tokens), int(n), int(width), getattr(torch, dtype)
        torch.manual_seed(0)
        if kind == ["loss"]:
            report[shape] = loss_errors(tokens, *sizes)
            continue
        report[shape] = (
            step_errors(*kind, tokens, *sizes) if kind else errors_of(make_case((tokens,), *sizes, logit_std=3))
        )
    print(json.dumps(report))
