"""Attention residuals with the next norm, as we and each peer implement them.

Each builder gives a step to time. With a `depth` above 1, that many sublayers read the same sources, as those of a
block do, so the step includes the summing of the sources' gradients. A peer is imported only when it is built.

Transformers' module mixes the normalised sources, and takes the finished ones stacked. The GPU peers mix the sources
themselves, and take a list. `ours` does either.
"""

import collections
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from mhc_kernels import attention_residual
from mhc_kernels.attention.variants import AttentionVariant
from mhc_kernels.attention_arguments import count_block_slots
from mhc_kernels.comparison import relative_errors
from timing import Step

EPS = 1e-6
# A sublayer maps the sources to its branch inputs and the updated sources.
Sublayer = Callable[[Sequence[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]
Builder = Callable[[], tuple[Sublayer, Iterable[Tensor]]]  # A builder returns a sublayer and its weights.


class Size(NamedTuple):
    """What is timed. Without `has_backward`, that is the forward pass alone."""

    tokens: int
    width: int
    sources: int = 8
    dtype: torch.dtype = torch.float32
    device: torch.device = torch.device("cpu")
    queries: int = 1
    has_backward: bool = True
    depth: int = 1

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device).requires_grad_(self.has_backward)

    def listed_sources(self) -> list[Tensor]:
        return [self.random(1, self.tokens, self.width) for _ in range(self.sources)]

    def stacked_sources(self) -> list[Tensor]:
        return [self.random(1, self.tokens, self.sources - 1, self.width), self.random(1, self.tokens, self.width)]

    def one_for_each_query(self, dtype: torch.dtype | None = None) -> list[Tensor]:
        return [self.random(self.width, dtype=dtype) for _ in range(self.queries)]


def _step(size: Size, sources: list[Tensor], build: Builder, compiler: str | None = None) -> Step:
    """A compiler sees all the sublayers, so it may fuse the sums of the gradients too."""
    built = [build() for _ in range(size.depth)]

    def block(*state: Tensor) -> list[Tensor]:
        branch_inputs: list[Tensor] = []
        current: Sequence[Tensor] = state
        for sublayer, _ in built:
            own, current = sublayer(current)
            branch_inputs += own
        return branch_inputs

    if compiler:  # A copied code object gets its own Dynamo cache, so no step checks the guards of another size.
        block.__code__ = block.__code__.replace()
    run = torch.compile(block, fullgraph=True, dynamic=False, backend=compiler) if compiler else block
    if not size.has_backward:
        return torch.no_grad()(partial(run, *sources))
    leaves = [*sources, *(weight for _, weights in built for weight in weights)]
    upstream = [torch.randn_like(sources[-1]) for _ in range(size.depth * size.queries)]
    return lambda: torch.autograd.grad(run(*sources), leaves, upstream)


def ours(size: Size, backend: str, as_inkling: bool = True, adds_outputs: bool = False) -> Step:
    """With `as_inkling` it has the inputs and the maths of Transformers' module, and else those of the GPU peers.

    With `adds_outputs`, each sublayer first adds a branch's output to the running sum, which no peer does.
    """

    def build() -> tuple[Sublayer, list[Tensor]]:
        queries, norm_weights = size.random(size.queries, size.width, dtype=torch.float32), size.one_for_each_query()
        output, scale = size.random(1, size.tokens, size.width) if adds_outputs else None, size.width**-0.5

        def sublayer(sources: Sequence[Tensor]) -> tuple[Any, Sequence[Tensor]]:
            return attention_residual(
                sources,
                queries,
                norm_weights,
                branch_output=output,
                scale=scale,
                normalise_values=as_inkling,
                backend=backend,
            )

        return sublayer, [queries, *norm_weights]

    return _step(size, size.stacked_sources() if as_inkling else size.listed_sources(), build)


def transformers_module(size: Size, compiler: str | None = None, attention: str = "eager") -> Step:
    """`Inkling2BlockAttentionResidual` and its norms. `attention` is "eager" or "sdpa", either of which it may call."""
    from transformers import Inkling2TextConfig
    from transformers.models.inkling2.modeling_inkling2 import Inkling2BlockAttentionResidual, Inkling2RMSNorm

    config = Inkling2TextConfig(hidden_size=size.width, attn_implementation=attention)

    def build() -> tuple[Sublayer, list[Tensor]]:
        module = Inkling2BlockAttentionResidual(config, size.queries).to(size.device)
        torch.nn.init.normal_(module.query)
        norms = [Inkling2RMSNorm(size.width, EPS).to(size.device, size.dtype) for _ in range(size.queries)]

        def sublayer(sources: Sequence[Tensor]) -> tuple[list[Tensor], Sequence[Tensor]]:
            return [norm(x).to(size.dtype) for norm, x in zip(norms, module(*sources), strict=True)], sources

        return sublayer, [module.query, *(norm.weight for norm in norms)]

    return _step(size, size.stacked_sources(), build, compiler)


# A peer maps the sources, the queries and the norm weights to the branch inputs.
Peer = Callable[[Sequence[Tensor], list[Tensor], list[Tensor]], list[Tensor]]


def _peer_step(size: Size, peer: Peer, query_dtype: torch.dtype) -> Step:
    def build() -> tuple[Sublayer, list[Tensor]]:
        queries, norm_weights = size.one_for_each_query(query_dtype), size.one_for_each_query()
        return lambda sources: (peer(sources, queries, norm_weights), sources), [*queries, *norm_weights]

    return _step(size, size.listed_sources(), build)


def _with_norms(mixtures: Iterable[Tensor], norm_weights: list[Tensor]) -> list[Tensor]:
    """Torch's RMSNorm is one kernel on a GPU."""
    return [torch.rms_norm(x, weight.shape, weight, EPS) for x, weight in zip(mixtures, norm_weights, strict=True)]


def fla(size: Size) -> Step:
    """It needs a GPU, fuses the norm, and takes one query at a time. The keys' norm gets a weight of ones."""
    from fla.ops.attnres import fused_attnres

    ones, scale = torch.ones(size.width, device=size.device), size.width**-0.5

    def peer(sources: Sequence[Tensor], queries: list[Tensor], norm_weights: list[Tensor]) -> list[Tensor]:
        return [
            fused_attnres(query, sources, ones, output_rms_weight=weight, rms_eps=EPS, scale=scale)
            for query, weight in zip(queries, norm_weights, strict=True)
        ]

    return _peer_step(size, peer, torch.float32)


def fast_attnres(size: Size) -> Step:
    """It takes only bf16 on an NVIDIA GPU, its queries too, and has no norm."""
    from attnres import attnres, attnres_multi

    def peer(sources: Sequence[Tensor], queries: list[Tensor], norm_weights: list[Tensor]) -> list[Tensor]:
        if len(queries) == 1:
            return _with_norms([attnres(sources, queries[0], eps=EPS, scale=size.width**-0.5)], norm_weights)
        return _with_norms(attnres_multi(sources, queries, eps=EPS, scale=size.width**-0.5).unbind(), norm_weights)

    return _peer_step(size, peer, size.dtype)


def liger(size: Size) -> Step:
    """It takes the sources stacked, and has no norm. The weight of the keys' norm serves as the scale."""
    from liger_kernel.transformers.functional import liger_attn_res

    scales = torch.full([size.width], size.width**-0.5, dtype=size.dtype, device=size.device)

    def peer(sources: Sequence[Tensor], queries: list[Tensor], norm_weights: list[Tensor]) -> list[Tensor]:
        stacked = torch.stack(list(sources))
        return _with_norms([liger_attn_res(stacked, query, scales, EPS) for query in queries], norm_weights)

    return _peer_step(size, peer, size.dtype)


def errors_against_float64(size: Size, backend: str, as_inkling: bool = False) -> dict[str, float]:
    """Gives our relative error in each output and gradient, on about that many tokens, and with every block's slot."""
    variant = AttentionVariant(
        device=size.device,
        dtype=size.dtype,
        width=size.width,
        queries=size.queries,
        block_slots=count_block_slots(0 if as_inkling else size.sources - 1, as_inkling),
        has_stack=as_inkling,
        running_dtype=size.dtype,
        output_dtype=size.dtype,
        sum_dtype=size.dtype,
        norm_weight_dtype=size.dtype,
        input_dtype=size.dtype,
        normalises_values=as_inkling,
        has_backward=size.has_backward,
    )
    return relative_errors(backend, variant, size.tokens * variant.token_size)


def kept_activations(build: Callable[[Size], Step], size: Size) -> float:
    """Counts what one more sublayer saves for the backward pass, in C elements for each token.

    The sources are left out, since all the sublayers share them.
    """

    def kept_bytes(depth: int) -> int:
        step, kept = build(size._replace(depth=depth, has_backward=True)), []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda same: same):
            step()
        storages = [tensor.untyped_storage() for tensor in kept if not (tensor.is_leaf and tensor.requires_grad)]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    return (kept_bytes(3) - kept_bytes(2)) / (size.tokens * size.width * size.dtype.itemsize)


class Traffic(NamedTuple):
    """Loads and stores of 16-bit tensors, in C elements for each token."""

    from_memory: float  # An address counts once for a launch's loads, and once for its stores.
    with_rereading: float  # Every access counts, including cache hits.


def traffic(build: Callable[[Size], Step], size: Size) -> Traffic:
    """Counts what one more sublayer moves, in Triton's kernels and in torch's, which sum the gradients.

    It needs TRITON_INTERPRET=1. It leaves out all that does not grow with the tokens, and the few float32 numbers that
    each token has.
    """

    def moved(tokens: int, depth: int) -> np.ndarray:
        return _count_elements(build(size._replace(tokens=tokens, depth=depth, dtype=torch.bfloat16)))

    many, few = (moved(tokens, depth=3) - moved(tokens, depth=2) for tokens in (2 * size.tokens, size.tokens))
    return Traffic(*((many - few) / (size.tokens * size.width)).tolist())


class _TorchTraffic(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.elements = 0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        if operator.namespace == "aten" and not operator.is_view and "empty" not in operator.__name__:
            tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
            self.elements += sum(tensor.numel() for tensor in tensors if tensor.itemsize == 2)
        return result


def _count_elements(step: Step) -> np.ndarray:
    """Gives the two counts of `Traffic` for the whole step."""
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    counts, touched, launch = np.zeros(2), collections.defaultdict(list), GridExecutor.__call__

    def counting_launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        with _disable_current_modes():  # The interpreter's own copies do not count.
            launch(executor, *args, **kwargs)
        for addresses in map(np.concatenate, touched.values()):
            counts[:] += np.unique(addresses).size, addresses.size
        touched.clear()

    def noting(access: str, mask_at: int) -> Any:
        original = getattr(InterpreterBuilder, access)

        def note(builder: Any, pointers: Any, *args: Any) -> Any:
            if pointers.get_element_ty().primitive_bitwidth == 16:
                inside = np.broadcast_to(args[mask_at].data, pointers.data.shape).astype(bool)
                touched[access].append(pointers.data[inside])
            return original(builder, pointers, *args)

        return mock.patch.object(InterpreterBuilder, access, note)

    launches = mock.patch.object(GridExecutor, "__call__", counting_launch)
    with launches, noting("create_masked_load", 0), noting("create_masked_store", 1), _TorchTraffic() as in_torch:
        step()
    return counts + in_torch.elements
