"""Runs one variant of a step or a write on random tensors, on a fused backend and in float64.

It launches the kernels of that variant and no others. So the float64 side gives the gradients in the form in which
`autograd.py` passes them from one launch to the next. No product of the fused side is torch's, which TF32 would lower.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .autograd import Write, step, write_back
from .reference import FREE, MapSource, Norm, Weights, count_rows
from .variants import StepVariant, Variant, WriteVariant

Named = dict[str, Tensor]  # Under the names that a failure reports.

_TOKENS = 37  # More than one block, and not a whole number of them.
_NORM_EPS = 1e-6
_WEIGHTS = ("fn", "base and scale", "norm weight")  # The other tensors have a row for each token.


class _Case(NamedTuple):
    """The backend takes many copies of a few tokens, so that it meets a training size and float64 stays quick."""

    variant: Variant
    copies: int
    inputs: Named  # Of one copy, on the CPU.
    upstream: Named  # The gradients of its outputs.
    expected: Named  # Its outputs and its inputs' gradients, in float64.


def relative_errors(backend: str, variant: Variant, elements: int) -> dict[str, float]:
    """Gives the error of each result, on streams of about that many elements."""
    case = _make_case(backend, variant, elements, seed=0)
    actual, expected = _fused_results(backend, case), dict(case.expected)
    first_token = {name: each if name in _WEIGHTS else each[:1] for name, each in case.inputs.items()}
    with torch.no_grad():
        decoded = _fused(backend, variant, {name: each.to(variant.device) for name, each in first_token.items()})
    for name, result in decoded.items():
        actual[f"{name} of one token"], expected[f"{name} of one token"] = result, expected[name][:1]
    return {name: _worst_error(actual[name], each.to(variant.device, torch.float32)) for name, each in expected.items()}


def launch_variant(backend: str, variant: Variant, elements: int) -> None:
    """Makes the launches of `relative_errors` on other numbers, so that it leaves none of its answers in memory."""
    _fused_results(backend, _make_case(backend, variant, elements, seed=1))


def _worst_error(copies: Tensor, expected: Tensor) -> float:
    """Goes by the worst copy, so that a fault in a few tokens is not lost among the others."""
    return float((copies - expected).reshape(-1, expected.numel()).norm(dim=1).max() / expected.norm())


def _make_case(backend: str, variant: Variant, elements: int, seed: int) -> _Case:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    copies = max(1, elements // (_TOKENS * variant.n * variant.width))
    inputs = _random_inputs(variant, random)
    leaves = {name: each.double().requires_grad_() for name, each in inputs.items()}
    outputs = _in_float64(backend, variant, leaves)
    expected = {name: each.detach() for name, each in outputs.items()}
    if not variant.has_backward:
        return _Case(variant, copies, inputs, upstream={}, expected=expected)

    upstream = _random_upstream(variant, expected, copies, random)
    gradients = _gradients(outputs, leaves, {name: each.double() for name, each in upstream.items()})
    for name, gradient in gradients.items():  # A weight's gradient is a sum over the copies.
        expected[f"gradient of {name}"] = gradient * (copies if name in _WEIGHTS else 1)
    return _Case(variant, copies, inputs, upstream, expected)


def _random_inputs(variant: Variant, random: Callable[..., Tensor]) -> Named:
    n, width = variant.n, variant.width
    maps = random(_TOKENS, n * (n + 2))
    inputs = {
        "streams": random(_TOKENS, n, width).to(variant.dtype),
        "last maps": (maps + maps.sign()) / (2 * n**0.5),  # Behind a pre of nearly 0, a norm would magnify rounding.
    }
    if variant.output_dtype is not None:
        inputs["branch output"] = random(_TOKENS, width).to(variant.output_dtype)
    if isinstance(variant, WriteVariant):
        return inputs
    if variant.norm_weight_dtype is not None:
        inputs["norm weight"] = (1 + random(width) / 4).to(variant.norm_weight_dtype)
    if variant.settings is not None:
        is_free, rows = variant.settings.gate == FREE, count_rows(n, variant.settings.gate)
        fn = random(n + 2, width) if is_free else random(rows, n * width)
        inputs["fn"] = fn / fn.shape[1] ** 0.5
        # They are judged together, since the three sums in scale's gradient may all happen to cancel.
        inputs["base and scale"] = torch.cat([random(rows), fn.new_tensor([0.5, 1.0, 2.0])])
    return inputs


def _random_upstream(variant: Variant, outputs: Named, copies: int, random: Callable[..., Tensor]) -> Named:
    upstream = {name: random(each.shape) for name, each in outputs.items()}
    dtypes = {"streams": variant.dtype, "maps": torch.float32}
    if isinstance(variant, StepVariant):
        dtypes["branch input"] = variant.norm_dtype or variant.dtype
        upstream["maps"] *= variant.width**0.5  # As large as pre's gradient, which would hide them.
        if variant.norm_dtype is not None:  # A norm removes the part along its result, so there must be one.
            upstream["branch input"] += outputs["branch input"]
    # The sum over the copies must fit in a float16 norm weight's gradient.
    return {name: (each / copies**0.5).to(dtypes[name]) for name, each in upstream.items()}


def _gradients(outputs: Named, leaves: Named, upstream: Named) -> Named:
    # Backward stays on this thread: the device's autograd thread may be the caller, waiting for us.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad([*outputs.values()], [*leaves.values()], [upstream[name] for name in outputs])
    return dict(zip(leaves, gradients, strict=True))


def _fused_results(backend: str, case: _Case) -> Named:
    def on_device(tensors: Named) -> Named:
        moved = {name: each.to(case.variant.device) for name, each in tensors.items()}
        return {
            name: each if name in _WEIGHTS else each.expand(case.copies, *each.shape).contiguous()
            for name, each in moved.items()
        }

    has_backward = case.variant.has_backward
    leaves = {name: each.detach().requires_grad_(has_backward) for name, each in on_device(case.inputs).items()}
    outputs = _fused(backend, case.variant, leaves)
    gradients = _gradients(outputs, leaves, on_device(case.upstream)) if has_backward else {}
    results = outputs | {f"gradient of {name}": each for name, each in gradients.items()}
    return {name: each.detach() for name, each in results.items()}


def _norm(variant: StepVariant, inputs: Named) -> Norm | None:
    return None if variant.norm_dtype is None else Norm(inputs["norm weight"], _NORM_EPS, variant.norm_dtype)


def _weights(variant: StepVariant, inputs: Named) -> Weights | None:
    if variant.settings is None:
        return None
    base, scale = inputs["base and scale"][:-3], inputs["base and scale"][-3:]
    return Weights(inputs["fn"], base, scale, variant.settings)


def _is_delayed(variant: StepVariant) -> bool:
    return variant.settings is not None and variant.settings.is_delayed


def _fused(backend: str, variant: Variant, inputs: Named) -> Named:
    streams, last_maps = inputs["streams"], inputs["last maps"]
    if isinstance(variant, WriteVariant):
        return {"streams": write_back(backend, Write(streams, inputs["branch output"], last_maps), variant.dtype)}

    last = streams if variant.output_dtype is None else Write(streams, inputs["branch output"], last_maps)
    source: MapSource = _weights(variant, inputs) or (lambda x, project: last_maps)
    read = step(backend, last, source, _norm(variant, inputs), last_maps if _is_delayed(variant) else None)
    # The sum gives the last maps a gradient in every variant.
    return {"streams": read.mixed, "branch input": read.branch_input, "maps": read.maps + last_maps}


def _in_float64(backend: str, variant: Variant, inputs: Named) -> Named:
    """Gives what `_fused` must. `cpu` adds comb's gradient in the read, and `triton` in the write."""
    x, last_maps, n = inputs["streams"], inputs["last maps"], variant.n
    if variant.output_dtype is not None:
        _, post, comb = reference.split_maps(last_maps, n)
        written = reference.write(
            x.detach(), inputs["branch output"], post, comb.detach() if backend == "cpu" else comb
        )
        x = _with_gradient_of(written + x, written.to(variant.dtype))
    if isinstance(variant, WriteVariant):
        return {"streams": x}

    weights, norm = _weights(variant, inputs), _norm(variant, inputs)
    maps = last_maps if weights is None else reference.compute_maps(x, *weights)
    hidden = reference.read(x, (last_maps if _is_delayed(variant) else maps)[..., :n])
    comb = reference.split_maps(maps, n)[2]
    return {
        "streams": _with_gradient_of((comb if backend == "cpu" else comb.detach()).mT @ x, x),
        "branch input": hidden if norm is None else reference.rms_norm(hidden, norm._replace(dtype=torch.float64)),
        "maps": maps + last_maps,
    }


def _with_gradient_of(source: Tensor, values: Tensor) -> Tensor:
    """Gives `values`, whose gradient goes to `source`."""
    return values.detach() + (source - source.detach())
