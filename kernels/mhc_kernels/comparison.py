"""Runs one variant of some kernels on random tensors, on a fused backend and in float64."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Named = dict[str, Tensor]  # The keys appear in the self-check's failure messages.
Random = Callable[..., Tensor]  # This takes a shape, and returns standard normal float32 values on the CPU.

TOKENS = 37  # This count spans more than one block of tokens, and leaves the last block partly filled.


class Variant(Protocol):
    """A named tuple of all that decides which builds of the kernels a call needs. It knows how to try itself."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the streams."""

    @property
    def has_backward(self) -> bool: ...

    @property
    def token_size(self) -> int:
        """The number of elements in one token's streams."""

    @property
    def weight_names(self) -> Collection[str]:
        """The names of the inputs that have no row for each token."""

    def obstacle(self) -> str | None:
        """Says why no fused backend takes these sizes, if there is a reason."""

    def random_inputs(self, random: Random) -> Named:
        """Returns the inputs for `TOKENS` tokens, which are their first axis."""

    def random_upstream(self, outputs: Named, copies: int, random: Random) -> Named:
        """Returns gradients for the float64 outputs, in the dtypes of the fused ones."""

    def fused(self, backend: str, inputs: Named) -> Named:
        """Launches this variant's kernels and no others. It must use no product that TF32 would lower."""

    def in_float64(self, backend: str, inputs: Named) -> Named:
        """Returns the results that `fused` must match."""


class _Case(NamedTuple):
    """Many copies of a few tokens, so that the backend meets a training size while float64 stays quick."""

    variant: Variant
    copies: int
    inputs: Named  # The inputs of one copy, on the CPU.
    upstream: Named  # The gradients of one copy's outputs.
    expected: Named  # The outputs and the inputs' gradients, in float64.


def relative_errors(backend: str, variant: Variant, elements: int) -> dict[str, float]:
    """Returns the error of each result, on streams of about that many elements."""
    case = _make_case(backend, variant, elements, seed=0)
    actual, expected = _fused_results(backend, case), dict(case.expected)
    first_token = {name: each if name in variant.weight_names else each[:1] for name, each in case.inputs.items()}
    with torch.no_grad():
        decoded = variant.fused(backend, {name: each.to(variant.device) for name, each in first_token.items()})
    for name, result in decoded.items():
        actual[f"{name} of one token"], expected[f"{name} of one token"] = result, expected[name][:1]
    return {name: _worst_error(actual[name], each.to(variant.device, torch.float32)) for name, each in expected.items()}


def launch_variant(backend: str, variant: Variant, elements: int) -> None:
    """Makes the launches of `relative_errors` on other numbers, so that it leaves none of its answers in memory."""
    _fused_results(backend, _make_case(backend, variant, elements, seed=1))


def _worst_error(copies: Tensor, expected: Tensor) -> float:
    """Returns the error of the worst copy, so that a fault in a few tokens is not averaged away."""
    return float((copies - expected).reshape(-1, expected.numel()).norm(dim=1).max() / expected.norm())


def _make_case(backend: str, variant: Variant, elements: int, seed: int) -> _Case:
    random = partial(torch.randn, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
    copies = max(1, elements // (TOKENS * variant.token_size))
    inputs = variant.random_inputs(random)
    leaves = {name: each.double().requires_grad_() for name, each in inputs.items()}
    outputs = variant.in_float64(backend, leaves)
    expected = {name: each.detach() for name, each in outputs.items()}
    if not variant.has_backward:
        return _Case(variant, copies, inputs, upstream={}, expected=expected)

    upstream = variant.random_upstream(expected, copies, random)
    gradients = _gradients(outputs, leaves, {name: each.double() for name, each in upstream.items()})
    for name, gradient in gradients.items():  # A weight's gradient is a sum over the copies.
        expected[f"gradient of {name}"] = gradient * (copies if name in variant.weight_names else 1)
    return _Case(variant, copies, inputs, upstream, expected)


def _gradients(outputs: Named, leaves: Named, upstream: Named) -> Named:
    # Run backward on this thread. The device's autograd thread may be our caller, and using it would deadlock.
    with torch.autograd.set_multithreading_enabled(False):
        gradients = torch.autograd.grad([*outputs.values()], [*leaves.values()], [upstream[name] for name in outputs])
    return dict(zip(leaves, gradients, strict=True))


def _fused_results(backend: str, case: _Case) -> Named:
    def on_device(tensors: Named) -> Named:
        moved = {name: each.to(case.variant.device) for name, each in tensors.items()}
        return {
            name: each if name in case.variant.weight_names else each.expand(case.copies, *each.shape).contiguous()
            for name, each in moved.items()
        }

    has_backward = case.variant.has_backward
    leaves = {name: each.detach().requires_grad_(has_backward) for name, each in on_device(case.inputs).items()}
    outputs = case.variant.fused(backend, leaves)
    gradients = _gradients(outputs, leaves, on_device(case.upstream)) if has_backward else {}
    results = outputs | {f"gradient of {name}": each for name, each in gradients.items()}
    return {name: each.detach() for name, each in results.items()}
