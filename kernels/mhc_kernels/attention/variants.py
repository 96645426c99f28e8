"""The variants of the kernels of attention residuals, as `comparison.Variant` defines them.

The number of sources is no part of a variant, since the kernels loop over them. One check serves a model's every depth.
"""

from typing import NamedTuple

import torch

from ..attention_arguments import MAX_BLOCK_SLOTS, AttendInputs, AttentionSettings
from ..backends import FUSED_DTYPES
from ..comparison import TOKENS, Named, Random
from .autograd import fused_attention
from .reference import mix_sources

MAX_FUSED_QUERIES = 16
_CHECKED_DEPTH = 2  # The self-check's stack holds this many sources.


class AttentionVariant(NamedTuple):
    """An attention residual on finished sources of this device, dtype and width."""

    device: torch.device
    dtype: torch.dtype
    width: int
    queries: int
    block_slots: int  # The kernels are compiled for at most this many blocks.
    has_stack: bool
    running_dtype: torch.dtype
    output_dtype: torch.dtype | None  # This is None unless a branch's output is added to the running sum.
    sum_dtype: torch.dtype
    norm_weight_dtype: torch.dtype | None
    input_dtype: torch.dtype
    normalises_values: bool
    has_backward: bool = False

    @property
    def token_size(self) -> int:
        """Returns a token's size with only four sources, so that a check has enough tokens for each program to loop."""
        return 4 * self.width

    @property
    def weight_names(self) -> tuple[str, ...]:
        return "queries", "norm weights"

    def obstacle(self) -> str | None:
        if odd := [each for each in self if isinstance(each, torch.dtype) and each not in FUSED_DTYPES]:
            return f"it takes float32, bfloat16 or float16 tensors, not {odd[0]}"
        if self.queries > MAX_FUSED_QUERIES:
            return f"it takes at most {MAX_FUSED_QUERIES} queries, not {self.queries}"
        if self.device.type != "cpu" and self.block_slots > MAX_BLOCK_SLOTS:
            return f"it takes at most {MAX_BLOCK_SLOTS + 1} sources that are not stacked"
        return None

    def random_inputs(self, random: Random) -> Named:
        width = self.width
        inputs = {"stack": random(TOKENS, _CHECKED_DEPTH, width).to(self.dtype)} if self.has_stack else {}
        # The blocks differ in scale, so that using the wrong block's norm is detected.
        for index in range(self.block_slots):
            inputs[f"block {index}"] = (random(TOKENS, width) * (1 + index % 3)).to(self.dtype)
        inputs["running sum"] = random(TOKENS, width).to(self.running_dtype)
        if self.output_dtype is not None:
            inputs["branch output"] = random(TOKENS, width).to(self.output_dtype)
        inputs["queries"] = random(self.queries, width) / (self._settings().scale * width**0.5)
        if self.norm_weight_dtype is not None:
            inputs["norm weights"] = (1 + random(self.queries, width) / 4).to(self.norm_weight_dtype)
        return inputs

    def random_upstream(self, outputs: Named, copies: int, random: Random) -> Named:
        upstream = {}
        for name, output in outputs.items():
            # A norm's backward pass removes the gradient's component along its output, so give the gradient one.
            if name.startswith("branch input"):
                gradient, dtype = random(output.shape) + output, self.input_dtype
            else:  # The sources' incoming gradients are small, so that they do not hide what the kernel adds to them.
                gradient, dtype = random(output.shape) / 8, self.sum_dtype if name == "running sum" else self.dtype
            # The sum over the copies must fit in a float16 norm weight's gradient.
            upstream[name] = (gradient / copies**0.5).to(dtype)
        return upstream

    def fused(self, backend: str, inputs: Named) -> Named:
        arguments = AttendInputs(
            running=inputs["running sum"],
            branch_output=inputs.get("branch output"),
            stack=inputs.get("stack"),
            blocks=[inputs[f"block {index}"] for index in range(self.block_slots)],
            queries=inputs["queries"],
            norm_weights=list(inputs.get("norm weights", ())),
            sum_dtype=self.sum_dtype,
            input_dtype=self.input_dtype,
            settings=self._settings(),
        )
        branch_inputs, sources = fused_attention(backend, arguments, self.has_backward and torch.is_grad_enabled())
        results = {f"branch input {index}": each for index, each in enumerate(branch_inputs)}
        return results | dict(zip(self._source_names(), sources, strict=True))

    def in_float64(self, backend: str, inputs: Named) -> Named:
        results = {name: inputs[name] for name in self._source_names()}
        if self.output_dtype is not None:
            exact = inputs["running sum"] + inputs["branch output"]
            results["running sum"] = exact + (exact.to(self.sum_dtype) - exact).detach()
        sources = [x for name, each in results.items() for x in (each.unbind(-2) if name == "stack" else [each])]
        for index, query in enumerate(inputs["queries"]):
            norm_weight = None if self.norm_weight_dtype is None else inputs["norm weights"][index]
            results[f"branch input {index}"] = mix_sources(sources, query, norm_weight, self._settings())
        return results

    def _source_names(self) -> list[str]:
        return ["stack"] * self.has_stack + [f"block {index}" for index in range(self.block_slots)] + ["running sum"]

    def _settings(self) -> AttentionSettings:
        """Returns settings that are all far from their defaults, so that a mix-up between two of them shows."""
        return AttentionSettings(eps=0.1, norm_eps=0.3, scale=0.5, normalises_values=self.normalises_values)
