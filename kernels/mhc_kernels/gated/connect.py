"""The way into the gated residual's kernels. It checks the arguments and chooses a backend.

A layer of Transformers' Qwen4, whose streams are flat, runs fastest like this:

    streams = hidden_states.unflatten(-1, (n, C))
    x, streams, post = gated_read(streams, attention_weights, backend)
    x, streams, post = gated_read(GatedWrite(streams, post, attention(x)), mlp_weights, backend)
    return gated_write(GatedWrite(streams, post, mlp(x)), backend).flatten(-2)

The head after the last layer is `gated_read(streams, weights, backend).branch_input`, with `inject=None`.
"""

import operator
from typing import NamedTuple, TypeGuard, cast

import torch
from torch import Tensor

from ..backends import FUSED_DTYPES, choose_for_variant
from ..connect import checked_sizes
from ..gated_arguments import GatedMixInputs, GatedNormInputs, GatedStepInputs, GatedWriteInputs
from ..reference import Branch
from .autograd import fused_gated_mix, fused_gated_norm, fused_gated_step, fused_gated_write, needs_gradient
from .reference import GatedWeights as GatedWeights
from .reference import Projection, logits_and_post, mix_streams, product_dtype, read_streams, write_streams
from .variants import GatedVariant, gated_step_variant


class GatedReading(NamedTuple):
    """The outputs of a read."""

    branch_input: Tensor  # [..., C], in the streams' dtype.
    # [..., n, C]. Pass these to the write, not the read's input, so that the streams' gradient is written only once.
    streams: Tensor
    post: Tensor | None  # [..., n], in float32 or better. A head has none.


class GatedWrite(NamedTuple):
    """A write that is yet to be done: `streams[i] + post[i] * branch_output`."""

    streams: Tensor  # [..., n, C]
    post: Tensor  # [..., n]
    branch_output: Tensor  # [..., C]


def gated_residual(
    streams: Tensor,
    branch: Branch,
    norm_weight: Tensor,
    down: Projection,
    up: Projection,
    inject: Projection,
    norm_eps: float = 1e-6,
    backend: str = "auto",
) -> Tensor:
    """Runs `branch` inside one of Qwen's gated residual connections.

    Let z be the RMSNorm of each stream. The branch's input is the mean over the streams of
    z * sigmoid(up(silu(down(z) / n))), and stream i gets 2 sigmoid(inject(z) / n)[i] times the branch's output. The
    products run in autocast's dtype, or else in that of the streams. Each projection is a weight, or a module that is
    called, such as a linear layer under LoRA.

    Args:
        streams: `[..., n, C]`, with any strides.
        branch: The sublayer, from `[..., C]` to `[..., C]`. It needs no pre-norm, and is called once.
        norm_weight: `[nC]`. The norm multiplies by `1 + norm_weight`.
        down: The down-projection of the read's gate, `[rank, nC]`.
        up: Its up-projection, `[nC, rank]`.
        inject: The projection for the write's gates, `[n, nC]`.
        norm_eps: Added to each stream's mean square.
        backend: "auto", "reference", "cpu" or "triton". Only "auto" falls back, and it logs why.

    Returns:
        The new streams, in the shape and dtype of `streams`.
    """
    branch_input, streams, post = gated_read(streams, GatedWeights(norm_weight, down, up, inject, norm_eps), backend)
    if post is None:
        raise ValueError("inject must be a weight or a module; got None.")
    return gated_write(GatedWrite(streams, post, branch(branch_input)), backend)


def gated_read(last: Tensor | GatedWrite, weights: GatedWeights, backend: str) -> GatedReading:
    """Normalises the streams, and reads the next branch's input from them.

    Args:
        last: The streams `[..., n, C]`, or the write that gives them, which is then fused into the read.
        weights: With tensors for all three projections, the read is one operation that keeps the least. Pass a module
            wherever it must be called: under LoRA, a quantiser or a hook. It gets the streams' dtype, as in
            Transformers, and all that lies between the modules is still fused.
        backend: As in `gated_residual`.
    """
    if isinstance(last, Tensor):
        streams, post, output = last, None, None
    else:
        streams, post, output = _checked_gated_write(last)
    norm_weight, down, up, inject, norm_eps = weights
    (n, width), device = checked_sizes(streams), streams.device
    _check_gated_weights(weights, n, width, device)
    output_dtype = None if output is None else output.dtype

    if isinstance(down, Tensor) and isinstance(up, Tensor) and up.dtype == down.dtype and _can_fuse(inject, down):
        has_backward = needs_gradient(streams, post, output, norm_weight, down, up, inject)
        if (chosen := _step_backend(backend, streams, weights, output_dtype, has_backward)) != "reference":
            dtype = product_dtype(streams)
            inputs = GatedStepInputs(
                streams.contiguous(), post, output, norm_weight, down, up, inject, float(norm_eps), dtype, has_backward
            )
            branch_input, streams, post = fused_gated_step(chosen, inputs)
            return GatedReading(branch_input, streams, None if inject is None else post)
    else:
        has_backward = needs_gradient(streams, post, output, norm_weight)
        fields = streams.dtype, n, width, has_backward, "normalise", output_dtype, norm_weight.dtype
        if (chosen := choose_for_variant(backend, GatedVariant, device, *fields)) != "reference":
            norm_inputs = GatedNormInputs(streams.contiguous(), post, output, norm_weight, float(norm_eps))
            z, streams = fused_gated_norm(chosen, norm_inputs)
            logits, post = logits_and_post(z, weights)
            return GatedReading(_mix(z, logits, backend), streams, post)

    if post is not None and output is not None:
        streams = write_streams(streams, post, output)
    branch_input, post = read_streams(streams, weights)
    return GatedReading(branch_input, streams, post)


def gated_write(write: GatedWrite, backend: str) -> Tensor:
    """Returns the new streams, in the shape and dtype of the old. `backend` is as in `gated_residual`."""
    inputs = streams, _, output = _checked_gated_write(write)
    fields = streams.dtype, *checked_sizes(streams), needs_gradient(*inputs), "write", output.dtype
    backend = choose_for_variant(backend, GatedVariant, streams.device, *fields)
    return write_streams(*inputs) if backend == "reference" else fused_gated_write(backend, inputs)


def gated_backend(requested: str, device: torch.device, dtype: torch.dtype, n: int, width: int) -> str:
    """Returns the backend for such streams before any step is known. It checks only the write, which builds quickly."""
    return cast(str, choose_for_variant(requested, GatedVariant, device, dtype, n, width, False, "write", dtype))


@torch.no_grad()
def gated_inference_backends(requested: str, dtype: torch.dtype, weights: GatedWeights) -> set[str]:
    """Checks the launches of a stack of such connections and its head, without gradients, and gives their backends.

    The projections are tensors, whose values are not used. The streams and the branches' outputs are of `dtype`.
    """
    n, size = cast(Tensor, weights.inject).shape
    streams = weights.norm_weight.new_empty((0, n, size // n), dtype=dtype)
    steps = (weights, None), (weights, dtype), (weights._replace(inject=None), None)
    chosen = {_step_backend(requested, streams, own, output, has_backward=False) for own, output in steps}
    return chosen | {gated_backend(requested, streams.device, dtype, n, size // n)}


def _step_backend(
    requested: str, streams: Tensor, weights: GatedWeights, output_dtype: torch.dtype | None, has_backward: bool
) -> str:
    device, dtype, down = streams.device, product_dtype(streams), cast(Tensor, weights.down)
    of_streams = streams.dtype, *checked_sizes(streams), has_backward
    of_products = dtype, down.dtype, operator.index(down.shape[0]), weights.inject is not None
    fields = *of_streams, "step", output_dtype, weights.norm_weight.dtype, *of_products
    return cast(str, choose_for_variant(requested, gated_step_variant, device, *fields))


def _can_fuse(weight: Projection | None, down: Tensor) -> TypeGuard[Tensor | None]:
    """Returns whether one step can take this projection along with `down`."""
    return weight is None or (isinstance(weight, Tensor) and weight.dtype == down.dtype)


def _mix(z: Tensor, logits: Tensor, backend: str) -> Tensor:
    if logits.shape != z.shape or logits.device != z.device:
        raise ValueError(
            f"up must give logits for streams {list(z.shape)} on {z.device}; "
            f"got {list(logits.shape)} on {logits.device}."
        )
    fields = z.dtype, *checked_sizes(z), needs_gradient(z, logits), "mix", None, None, logits.dtype
    backend = choose_for_variant(backend, GatedVariant, z.device, *fields)
    return mix_streams(z, logits) if backend == "reference" else fused_gated_mix(backend, GatedMixInputs(z, logits))


def _check_gated_weights(weights: GatedWeights, n: int, width: int, device: torch.device) -> None:
    norm_weight, down, up, inject, norm_eps = weights
    if not norm_eps >= 0:
        raise ValueError(f"norm_eps must be at least 0; got {norm_eps!r}.")
    size = n * width
    rank = down.shape[0] if isinstance(down, Tensor) else up.shape[-1] if isinstance(up, Tensor) else 1
    if rank == 0:
        raise ValueError("The rank of down and up must be at least 1.")
    for name, weight, shape in (
        ("norm_weight", norm_weight, (size,)),
        ("down", down, (rank, size)),
        ("up", up, (size, rank)),
        ("inject", inject, (n, size)),
    ):
        if not isinstance(weight, Tensor):
            continue
        if weight.shape != shape:
            raise ValueError(
                f"{name} must have shape {list(shape)} for {n} streams of width {width}; got {list(weight.shape)}."
            )
        if weight.device != device:
            raise ValueError(f"{name} is on {weight.device}, but streams is on {device}.")


def _checked_gated_write(write: GatedWrite) -> GatedWriteInputs:
    streams, post, output = write
    if not isinstance(output, Tensor):
        raise TypeError(f"branch must return one tensor; got {type(output).__name__}.")
    shape, device = streams.shape, streams.device
    if output.shape != (expected := (*shape[:-2], shape[-1])) or output.device != device:
        raise ValueError(
            f"branch must return the shape and device of its input, {list(expected)} on {device}; "
            f"got {list(output.shape)} on {output.device}."
        )
    # Under autocast, the branch may return another dtype than the streams have.
    if output.dtype != streams.dtype and output.dtype not in FUSED_DTYPES:
        raise ValueError(f"branch returned {output.dtype} for streams of {streams.dtype}. Return the streams' dtype.")
    if post.shape != shape[:-1] or post.device != device:
        raise ValueError(f"post must be {list(shape[:-1])} on {device}; got {list(post.shape)} on {post.device}.")
    if post.dtype != torch.float32 and streams.dtype != torch.float64:
        post = post.float()
    return GatedWriteInputs(streams, post, output)
