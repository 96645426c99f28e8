"""Compares the Triton kernels with float64. Each check is a job of its own, so that many can compile at once."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

import attention_residuals
import gated_residuals
from gpu_plans import GATES, Plan
from mhc_kernels import hyper_connect
from mhc_kernels.comparison import Variant
from mhc_kernels.cross_entropy import CrossEntropyVariant
from mhc_kernels.reference import SINKHORN, Settings
from mhc_kernels.self_check import find_disagreement
from mhc_kernels.variants import StepVariant, WriteVariant

Row = tuple[str, str, str]  # (what was checked, its worst relative error, "ok" or what is wrong)
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


def _results(backend: str, inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = hyper_connect(leaves[0], torch.tanh, *leaves[1:], backend=backend)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def _worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = [
        (got.double() - want.double()).norm() / want.double().norm() for got, want in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # Unlike Python's max, torch's propagates NaN.


def _random_case(
    tokens: int, n: int, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], Tensor]:
    """Logits have a spread of about 3, at which a wrong Sinkhorn shows."""
    random, rows = partial(torch.randn, device=device), n * (n + 2)
    weights = 2 * random(rows, n * width) / (n * width) ** 0.5, 2 * random(rows), torch.ones(3, device=device)
    return [random(tokens, n, width, dtype=dtype), *weights], random(tokens, n, width, dtype=dtype)


def variants_of(device: torch.device, dtype: torch.dtype, n: int, width: int, kind: str = "mhc") -> list[Variant]:
    """Returns the variants for training under autocast, for `hyper_connect`, and for maps computed in PyTorch."""
    settings = Settings(20, 1e-6, 1e-6, gate=GATES.get(kind, SINKHORN), is_delayed=kind == "single_pass")
    alone = StepVariant(device, dtype, n, width, settings, has_backward=True)
    first = alone._replace(norm_weight_dtype=torch.float32, norm_dtype=torch.float32)
    write = WriteVariant(device, dtype, n, width, output_dtype=dtype, has_backward=True)
    return [first, first._replace(output_dtype=dtype), write, alone, alone._replace(settings=None)]


def _first_fault(variants: list[Variant], elements: int | None = None) -> str | None:
    return next(filter(None, (find_disagreement("triton", variant, elements) for variant in variants)), None)


def _row(name: str, errors: Mapping[str, float], dtype: torch.dtype) -> Row:
    wrong = [result for result, error in errors.items() if not error < TOLERANCES[dtype]]
    return name, f"{max(errors.values()):.1e}", f"over tolerance in the {wrong[0]}" if wrong else "ok"


def _check_mhc(device: torch.device, tokens: int, n: int, width: int, dtype: torch.dtype) -> Row:
    inputs, upstream = _random_case(tokens, n, width, dtype, device)
    actual = _results("triton", inputs, upstream)
    error = _worst_error(actual, _results("reference", [tensor.double() for tensor in inputs], upstream))
    repeats = all(map(torch.equal, actual, _results("triton", inputs, upstream)))
    complaint = _first_fault(variants_of(device, dtype, n, width))
    fault = "over tolerance" if not error < TOLERANCES[dtype] else "differs between runs" if not repeats else complaint
    return f"mHC, {tokens} x {n} x {width}, {dtype}", f"{error:.1e}", fault or "ok"


def _check_kind(plan: Plan, kind: str) -> Row:
    _, n, width, dtype = plan.checks[0]
    fault = _first_fault(variants_of(plan.device, dtype, n, width, kind), elements=plan.sublayer[0] * width)
    return f"the fused steps of `{kind}`, {n} x {width}, {dtype}", "", fault or "ok"


def _check_last_tokens(plan: Plan) -> Row:
    """Checks the tokens that lie beyond any 32-bit offset. The weights' gradients sum over all, and are left out."""
    (streams, *weights), upstream = _random_case(plan.huge[0], 4, plan.huge[1], torch.bfloat16, plan.device)
    actual = [result[-5:] for result in _results("triton", [streams, *weights], upstream)[:2]]
    error = _worst_error(actual, _results("reference", [streams[-5:].double(), *weights], upstream[-5:])[:2])
    return _row(f"the end of {list(streams.shape)}", {"last tokens": error}, torch.bfloat16)


def _check_attention(size: attention_residuals.Size, as_inkling: bool) -> Row:
    errors = attention_residuals.errors_against_float64(size, "triton", as_inkling)
    return _row(f"attention residuals, {size.queries} x {size.width}, {size.dtype}", errors, size.dtype)


def _check_gated(device: torch.device, dtype: torch.dtype, width: int, rank: int, n: int) -> Row:
    errors = gated_residuals.errors_against_float64("triton", device, dtype, width, rank, n)
    return _row(f"the gated residual, {n} x {width}, rank {rank}, {dtype}", errors, dtype)


def _check_loss(device: torch.device, dtype: torch.dtype, vocabulary: int) -> Row:
    fault = _first_fault([CrossEntropyVariant(device, dtype, vocabulary)])
    return f"the cross-entropy over {vocabulary}, {dtype}", "", fault or "ok"


def all_checks(plan: Plan) -> list[Callable[[], Row]]:
    checks: list[Callable[[], Row]] = [partial(_check_mhc, plan.device, *case) for case in plan.checks]
    checks += [partial(_check_kind, plan, kind) for kind in plan.kinds]
    checks.append(partial(_check_last_tokens, plan))
    for tokens, n, width, dtype in plan.checks:
        size = attention_residuals.Size(tokens, width, 2 * n, dtype, plan.device)
        checks += [
            partial(_check_attention, size, as_inkling=False),
            partial(_check_attention, size._replace(queries=3), as_inkling=True),
            partial(_check_gated, plan.device, dtype, width, rank=width // 8, n=n),
            partial(_check_loss, plan.device, dtype, vocabulary=50 * width + 1),
        ]
    return checks
