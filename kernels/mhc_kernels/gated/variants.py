"""The variants of the gated residual's kernels, as `comparison.Variant` defines them. Each is checked before use."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..comparison import TOKENS, Named, Random
from ..gated_arguments import GatedMixInputs, GatedNormInputs, GatedStepInputs, GatedWriteInputs
from ..variants import too_many_streams
from .autograd import fused_gated_mix, fused_gated_norm, fused_gated_step, fused_gated_write
from .reference import GatedWeights, mix_streams, normalise_streams, read_streams, write_streams

_GATED_NORM_EPS = 1e-6
_MAX_GATED_WIDTH = 2**16  # A Triton program holds a whole stream of one token.


class GatedVariant(NamedTuple):
    """One launch on streams `[..., n, width]` of this device and dtype. A dtype that does not apply is None."""

    device: torch.device
    dtype: torch.dtype
    n: int
    width: int
    has_backward: bool
    launch: str  # "step", "normalise", "mix" or "write".
    output_dtype: torch.dtype | None = None  # This is None unless the launch writes a branch's output.
    norm_weight_dtype: torch.dtype | None = None
    product_dtype: torch.dtype | None = None  # The dtype of the matmuls, and so of the logits.
    weight_dtype: torch.dtype | None = None  # The dtype of the projections' weights.
    rank: int = 0
    has_inject: bool = False
    # If the BLAS lowers float32 matmuls (to TF32, say), this is a dtype of equal precision. It sets the self-check's
    # tolerance.
    blas_precision: torch.dtype | None = None

    @property
    def token_size(self) -> int:
        return self.n * self.width

    @property
    def weight_names(self) -> tuple[str, ...]:
        return "norm weight", "down", "up", "inject"

    def obstacle(self) -> str | None:
        for dtype in (self.output_dtype, self.norm_weight_dtype, self.product_dtype, self.weight_dtype):
            if dtype not in (None, torch.float32, torch.bfloat16, torch.float16):
                return f"it takes float32, bfloat16 or float16 weights and activations, not {dtype}"
        if self.width > _MAX_GATED_WIDTH:
            return f"it takes a width of at most {_MAX_GATED_WIDTH:,}, not {self.width:,}"
        return too_many_streams(self.n)

    def random_inputs(self, random: Random) -> Named:
        n, width, size, rank = self.n, self.width, self.token_size, self.rank
        inputs = {"streams": random(TOKENS, n, width).to(self.dtype)}
        if self.output_dtype is not None:
            inputs |= {"last post": random(TOKENS, n), "branch output": random(TOKENS, width).to(self.output_dtype)}
        if self.norm_weight_dtype is not None:
            inputs["norm weight"] = (random(size) / 4).to(self.norm_weight_dtype)
        if self.launch == "mix":
            inputs["logits"] = random(TOKENS, n, width).to(self.product_dtype)
        if self.launch == "step":
            weights = {"down": random(rank, size) * n / size**0.5, "up": random(size, rank) * 2 / rank**0.5}
            if self.has_inject:
                weights["inject"] = random(n, size) * n / size**0.5
            inputs |= {name: each.to(self.weight_dtype) for name, each in weights.items()}
        return inputs

    def random_upstream(self, outputs: Named, copies: int, random: Random) -> Named:
        upstream = {name: random(each.shape) for name, each in outputs.items()}
        # A norm's backward pass removes the gradient's component along its output, so give the gradient one.
        if "normalised streams" in outputs:
            upstream["normalised streams"] += outputs["normalised streams"]
        if self.launch == "step":
            upstream["streams"] /= 4 * self.n  # A larger gradient would hide the part that comes through the read.
        # The sum over the copies must fit in a float16 weight's gradient.
        return {
            name: (each / copies**0.5).to(torch.float32 if name == "post" else self.dtype)
            for name, each in upstream.items()
        }

    def fused(self, backend: str, inputs: Named) -> Named:
        streams, post, output = inputs["streams"], inputs.get("last post"), inputs.get("branch output")
        if self.launch == "mix":
            return {"branch input": fused_gated_mix(backend, GatedMixInputs(streams, inputs["logits"]))}
        if self.launch == "write":
            write = GatedWriteInputs(streams, inputs["last post"], inputs["branch output"])
            return {"streams": fused_gated_write(backend, write)}
        if self.launch == "normalise":
            of_norm = GatedNormInputs(streams, post, output, inputs["norm weight"], _GATED_NORM_EPS)
            return dict(zip(("normalised streams", "streams"), fused_gated_norm(backend, of_norm), strict=True))
        step = GatedStepInputs(
            streams=streams,
            last_post=post,
            branch_output=output,
            norm_weight=inputs["norm weight"],
            down=inputs["down"],
            up=inputs["up"],
            inject=inputs.get("inject"),
            norm_eps=_GATED_NORM_EPS,
            product_dtype=self.product_dtype or self.dtype,
            has_backward=self.has_backward and torch.is_grad_enabled(),
        )
        return self._named_step_outputs(*fused_gated_step(backend, step))

    def in_float64(self, backend: str, inputs: Named) -> Named:
        streams = inputs["streams"]
        if self.launch == "mix":
            return {"branch input": mix_streams(streams, inputs["logits"])}
        if self.output_dtype is not None:
            streams = write_streams(streams, inputs["last post"], inputs["branch output"])
        if self.launch == "write":
            return {"streams": streams}
        if self.launch == "normalise":
            z = normalise_streams(streams, inputs["norm weight"], _GATED_NORM_EPS)
            return {"normalised streams": z, "streams": streams}
        weights = GatedWeights(
            inputs["norm weight"], inputs["down"], inputs["up"], inputs.get("inject"), _GATED_NORM_EPS
        )
        branch_input, post = read_streams(streams, weights)
        return self._named_step_outputs(branch_input, streams, post)

    def _named_step_outputs(self, branch_input: Tensor, streams: Tensor, post: Tensor | None) -> Named:
        named = {"branch input": branch_input, "streams": streams}
        return named | {"post": post} if self.has_inject and post is not None else named


def gated_step_variant(device: torch.device, *fields: Any) -> GatedVariant:
    """Takes the other fields, and adds `blas_precision` if the user lets the BLAS lower its float32 products."""
    variant = GatedVariant(device, *fields)
    allowed = (torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda).matmul.fp32_precision
    if variant.product_dtype != torch.float32:
        return variant
    return variant._replace(blas_precision={"tf32": torch.float16, "bf16": torch.bfloat16}.get(allowed))
