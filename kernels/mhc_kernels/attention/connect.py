"""The one way into attention residuals. It checks the arguments, and `autograd.py` adds the gradients."""

import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from ..attention_arguments import AttendInputs, AttentionSettings, count_block_slots, count_queries
from ..backends import choose_for_variant
from ..reference import Norm, widen
from .autograd import fused_attention
from .reference import mix_sources
from .variants import AttentionVariant


def attention_residual(
    sources: Sequence[Tensor],
    query: Tensor,
    norm_weight: Tensor | Sequence[Tensor] | None = None,
    *,
    branch_output: Tensor | None = None,
    eps: float = 1e-6,
    norm_eps: float = 1e-6,
    scale: float = 1.0,
    normalise_values: bool = False,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> tuple[Tensor | tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Returns a sublayer's input by attention over depth: RMSNorm(sum_j softmax_j(scale query . RMSNorm(x_j)) x_j).

    Args:
        sources: The x_j, each `[..., C]`: the embedding, each finished block's sum of outputs, and last the running
            sum, which may have a dtype of its own. If there are several, the first may be L sources stacked as
            `[..., L, C]`.
        query: `[C]`, or `[Q, C]` for several queries, which then share one pass over the sources.
        norm_weight: The weight `[C]` of the sublayer's RMSNorm, or one such weight for each query. Without it, the
            mixture is not normalised.
        branch_output: The last sublayer's output `[..., C]`, which is first added to the running sum.
        eps: Added to each source's mean square.
        norm_eps: Added to the mixture's mean square.
        scale: The factor on the scores.
        normalise_values: Whether to mix the normalised sources, as Inkling does, and not the sources themselves.
        dtype: The dtype of the sublayer's input. The default is the first source's.
        backend: "auto", "reference", "cpu" or "triton". Only "auto" falls back, and it logs why.

    Returns:
        A pair: the sublayer's input `[..., C]`, and the sources, with `branch_output` added to the last. With Q
        queries, the input is a tuple of Q tensors. Give the next call these sources, so that the kernel sums their
        gradients. If the sources before the running sum differ in dtype, they are returned in float32.
    """
    if not (eps >= 0 and norm_eps >= 0):
        raise ValueError(f"eps and norm_eps must be at least 0; got {eps!r} and {norm_eps!r}.")
    if dtype is not None and not dtype.is_floating_point:
        raise ValueError(f"dtype must be floating point; got {dtype}.")
    settings = AttentionSettings(float(eps), float(norm_eps), float(scale), bool(normalise_values))
    if isinstance(norm_weight, Tensor):
        norm_weight = norm_weight.unbind() if norm_weight.ndim == 2 else [norm_weight]
    branch_inputs, sources = read_sources(
        sources, query, norm_weight or (), settings, backend, branch_output=branch_output, dtype=dtype
    )
    return branch_inputs[0] if query.ndim == 1 else branch_inputs, sources


def read_sources(
    sources: Sequence[Tensor],
    queries: Tensor,
    norm_weights: Sequence[Tensor],
    settings: AttentionSettings,
    backend: str,
    *,
    branch_output: Tensor | None = None,
    sum_dtype: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """Runs `attention_residual` for a layer that keeps its settings. It returns a tuple of one input for each query.

    `norm_weights` has one weight for each query, or none. `sum_dtype` is the dtype of the running sum once
    `branch_output` has been added to it, and by default that which it had before.

    An Inkling layer, with `settings = AttentionSettings(1e-6, rms_norm_eps, C**-0.5, normalises_values=True)`, is:

        inputs, (blocks, hidden) = read_sources((blocks, hidden), attention_query, its_norm_weights, settings, backend)
        output = attention(*inputs)
        if is_block_boundary:  # The stack need not be joined with the block that has just ended.
            (x,), (*_, running) = read_sources((blocks, hidden, output), mlp_query, [mlp_weight], settings, backend)
        else:
            (x,), (_, running) = read_sources(
                (blocks, hidden), mlp_query, [mlp_weight], settings, backend,
                branch_output=output, sum_dtype=torch.float32,
            )
        return (running.float() + mlp(x)).to(hidden.dtype)

    The stack may be empty. Each call should take the sources that the last one gave, wherever they can be handed on.
    """
    _check_sources(sources, branch_output)
    *finished, running = sources
    _check_parameters(queries, norm_weights, running)
    finished, norm_weights = _in_one_dtype(finished), _in_one_dtype(list(norm_weights))
    has_stack = bool(finished) and finished[0].ndim > running.ndim
    inputs = AttendInputs(
        running=running,
        branch_output=branch_output,
        stack=finished[0] if has_stack and finished[0].shape[-2] else None,
        blocks=finished[1:] if has_stack else finished,
        queries=queries,
        norm_weights=norm_weights,
        sum_dtype=running.dtype if branch_output is None else sum_dtype or running.dtype,
        input_dtype=dtype or sources[0].dtype,
        settings=settings,
    )
    tensors = queries, *norm_weights, *sources, running if branch_output is None else branch_output
    has_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    backend = choose_for_variant(
        backend,
        AttentionVariant,
        running.device,
        finished[0].dtype if inputs.blocks or inputs.stack is not None else running.dtype,
        operator.index(running.shape[-1]),  # `index` makes torch.compile treat a size as a constant.
        operator.index(count_queries(queries)),
        count_block_slots(len(inputs.blocks), inputs.stack is not None),
        inputs.stack is not None,
        running.dtype,
        None if branch_output is None else branch_output.dtype,
        inputs.sum_dtype,
        norm_weights[0].dtype if norm_weights else None,
        inputs.input_dtype,
        settings.normalises_values,
        has_backward,
    )
    if backend == "reference":
        branch_inputs, running = _in_plain_pytorch(inputs)
        return branch_inputs, (*finished, running)
    if queries.dtype != torch.float32:
        inputs = inputs._replace(queries=queries.float())
    branch_inputs, handed_on = fused_attention(backend, inputs, has_backward)
    return branch_inputs, handed_on if len(handed_on) == len(sources) else (finished[0], *handed_on)


def attention_backend(
    requested: str, device: torch.device, dtype: torch.dtype, width: int, norm: Norm | None = None, adds: bool = False
) -> str:
    """Returns the backend for one query on a few sources with no gradients, after checking those kernels.

    With `adds`, a branch's output of the same dtype is added to the running sum.
    """
    variant = AttentionVariant(
        device=device,
        dtype=dtype,
        width=width,
        queries=1,
        block_slots=count_block_slots(1, has_stack=False),
        has_stack=False,
        running_dtype=dtype,
        output_dtype=dtype if adds else None,
        sum_dtype=dtype,
        norm_weight_dtype=None if norm is None else norm.weight.dtype,
        input_dtype=dtype if norm is None else norm.dtype,
        normalises_values=False,
    )
    backend: str = choose_for_variant(requested, AttentionVariant, *variant)
    return backend


def _in_one_dtype(tensors: list[Tensor]) -> list[Tensor]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) <= 1:
        return tensors
    return [tensor.to(torch.float64 if torch.float64 in dtypes else torch.float32) for tensor in tensors]


def _in_plain_pytorch(inputs: AttendInputs) -> tuple[tuple[Tensor, ...], Tensor]:
    """Returns each query's branch input, and the running sum."""
    running, queries, norm_weights = inputs.running, inputs.queries, inputs.norm_weights
    if inputs.branch_output is not None:
        running = (widen(running) + inputs.branch_output).to(inputs.sum_dtype)
    sources = [*(() if inputs.stack is None else inputs.stack.unbind(-2)), *inputs.blocks, running]
    mixtures = [
        mix_sources(sources, query, norm_weights[index] if norm_weights else None, inputs.settings)
        for index, query in enumerate(queries.unbind() if queries.ndim == 2 else [queries])
    ]
    return tuple(mixture.to(inputs.input_dtype) for mixture in mixtures), running


def _check_sources(sources: Sequence[Tensor], branch_output: Tensor | None) -> None:
    if isinstance(sources, Tensor) or not sources:
        raise ValueError("sources must be a list or a tuple of at least one tensor [..., C].")
    shape, device = sources[-1].shape, sources[-1].device
    if not shape or shape[-1] == 0:
        raise ValueError(f"The sources must have shape [..., C] with C at least 1; got {list(shape)}.")
    for index, source in enumerate(sources):
        own = source.shape
        is_stack = index == 0 and len(own) == len(shape) + 1
        if ((*own[:-2], own[-1]) if is_stack else own) != shape or source.device != device:
            raise ValueError(
                f"Each source must have the shape and device of the last, {list(shape)} on {device}, and "
                f"only the first may be a stack [..., L, C]; source {index} is {list(own)} on {source.device}."
            )
        if not source.is_floating_point():
            raise ValueError(f"The sources must be floating point; source {index} is {source.dtype}.")
    if branch_output is not None and (branch_output.shape != shape or branch_output.device != device):
        raise ValueError(
            f"branch_output must have the shape and device of the last source, {list(shape)} on {device}; "
            f"got {list(branch_output.shape)} on {branch_output.device}."
        )


def _check_parameters(queries: Tensor, norm_weights: Sequence[Tensor], source: Tensor) -> None:
    width, device, shape = source.shape[-1], source.device, queries.shape
    if len(shape) not in (1, 2) or shape[-1] != width or shape[0] == 0 or queries.device != device:
        raise ValueError(f"query must be [{width}] or [Q, {width}] on {device}; got {list(shape)} on {queries.device}.")
    count = shape[0] if len(shape) == 2 else 1
    if norm_weights and len(norm_weights) != count:
        raise ValueError(f"There must be one norm weight for each of the {count} queries; got {len(norm_weights)}.")
    for weight in norm_weights:
        if weight.shape != (width,) or weight.device != device:
            raise ValueError(
                f"A norm's weight must be [{width}] on {device}; got {list(weight.shape)} on {weight.device}."
            )
