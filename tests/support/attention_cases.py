"""Inputs for attention residuals, and the comparison of a backend with their definition in float64."""

from typing import NamedTuple

import torch

from mhc_kernels.attention.connect import read_sources
from mhc_kernels.attention_arguments import AttentionSettings
from support.kernel_cases import TOLERANCE, device_for, relative_error


class AttentionCase(NamedTuple):
    """One call. With a `depth`, its first source is a stack of that many."""

    tokens: tuple = (5,)
    width: int = 24
    blocks: int = 2
    depth: int | None = None
    queries: int = 1
    dtype: torch.dtype = torch.float32
    output_dtype: torch.dtype | None = None
    sum_dtype: torch.dtype | None = None
    has_norm: bool = True
    normalises_values: bool = False
    is_read_later: bool = True  # Whether the sources that it gives have gradients too.

    @property
    def settings(self):
        return AttentionSettings(eps=0.01, norm_eps=0.02, scale=0.7, normalises_values=self.normalises_values)

    def inputs(self):
        torch.manual_seed(0)
        shape = *self.tokens, self.width
        inputs = {} if self.depth is None else {"source stack": torch.randn(*self.tokens, self.depth, self.width)}
        inputs |= {f"source {index}": torch.randn(shape) * (1 + index % 3) for index in range(self.blocks + 1)}
        inputs = {name: each.to(self.dtype) for name, each in inputs.items()}
        if self.output_dtype:
            inputs["branch output"] = torch.randn(shape).to(self.output_dtype)
        if self.has_norm:
            inputs["norm weights"] = (1 + torch.randn(self.queries, self.width) / 4).to(self.dtype)
        return inputs | {"queries": 2 * torch.randn(self.queries, self.width) / self.width**0.5}


INKLING = AttentionCase(
    blocks=0,
    depth=3,
    queries=3,
    dtype=torch.bfloat16,
    output_dtype=torch.bfloat16,
    sum_dtype=torch.float32,
    normalises_values=True,
)


def on_backend(backend, case, inputs):
    return read_sources(
        [each for name, each in inputs.items() if name.startswith("source")],
        inputs["queries"],
        list(inputs.get("norm weights", ())),
        case.settings,
        backend,
        branch_output=inputs.get("branch output"),
        sum_dtype=case.sum_dtype,
    )


def by_definition(case, inputs):
    """With the sources stacked, and torch's own norm."""
    *finished, running = (each for name, each in inputs.items() if name.startswith("source"))
    if case.output_dtype:
        running = running + inputs["branch output"]
        running = running + (running.to(case.sum_dtype or case.dtype) - running).detach()
    stacked = torch.cat([x if x.ndim > running.ndim else x.unsqueeze(-2) for x in (*finished, running)], dim=-2)
    keys = torch.rms_norm(stacked, [case.width], eps=case.settings.eps)
    weights = (case.settings.scale * inputs["queries"] @ keys.mT).softmax(-1)
    mixtures = weights @ (keys if case.normalises_values else stacked)
    if case.has_norm:
        mixtures = inputs["norm weights"] * torch.rms_norm(mixtures, [case.width], eps=case.settings.norm_eps)
    return mixtures.unbind(-2), (*finished, running)


def attention_results(way, case, call=on_backend):
    """The outputs and every gradient, by name. `way` is a backend, or "float64"."""
    target = torch.float64 if way == "float64" else device_for(way)
    leaves = {name: each.to(target).requires_grad_() for name, each in case.inputs().items()}
    branch_inputs, sources = by_definition(case, leaves) if way == "float64" else call(way, case, leaves)
    outputs = [*branch_inputs, *sources] if case.is_read_later else branch_inputs
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(each.shape, generator=generator).to(case.dtype).to(each) for each in outputs]
    gradients = torch.autograd.grad(outputs, list(leaves.values()), upstream, materialize_grads=True)
    results = {f"output {index}": each for index, each in enumerate((*branch_inputs, *sources))}
    results |= {f"gradient of {name}": each for name, each in zip(leaves, gradients, strict=True)}
    return {name: each.detach().cpu() for name, each in results.items() if each.numel()}


def attention_errors(backend, case, call=on_backend):
    """Relative errors. Where the exact result is zero, as the gradient of a lone source's query is, absolute ones."""
    actual, expected = attention_results(backend, case, call), attention_results("float64", case)
    return {
        name: relative_error(actual[name], exact) if exact.any() else float(actual[name].abs().max())
        for name, exact in expected.items()
    }


def assert_attention_matches_float64(backend, case, call=on_backend):
    tolerance = max(TOLERANCE[dtype] for dtype in (case.dtype, case.output_dtype or case.dtype))
    for name, error in attention_errors(backend, case, call).items():
        assert error < tolerance, name
