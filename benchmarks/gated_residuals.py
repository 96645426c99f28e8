"""Qwen's gated residual, as we and Transformers implement it, and its matrix products alone.

Every branch is the identity. The streams are `[1, tokens, n, C]`, and the weights have their dtype, as Qwen's do.
"""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from mhc_kernels.comparison import relative_errors
from mhc_kernels.gated.connect import GatedWeights, GatedWrite, gated_read, gated_write
from mhc_kernels.gated.variants import GatedVariant
from timing import Step

RANK = 320  # Qwen uses this rank at C = 2048.
# A stack is a function that runs several connections in sequence, and their weights.
Stack = tuple[Callable[[Tensor], Tensor], list[Tensor]]


def random_streams(tokens: int, width: int, dtype: torch.dtype, device: torch.device, n: int = 4) -> Tensor:
    return torch.randn(1, tokens, n, width, dtype=dtype, device=device)


def random_weights(streams: Tensor, rank: int) -> list[Tensor]:
    """The norm's weight, down, up and inject."""
    n, size = streams.shape[-2], streams.shape[-2:].numel()
    shapes = (size,), (rank, size), (size, rank), (n, size)
    return [(0.02 * torch.randn(shape)).to(streams).requires_grad_() for shape in shapes]


def _timed(stack: Stack, streams: Tensor, has_backward: bool) -> Step:
    run, weights = stack
    if not has_backward:
        return torch.no_grad()(lambda: run(streams))
    leaves, upstream = [streams.detach().requires_grad_(), *weights], torch.randn_like(streams)
    return lambda: torch.autograd.grad(run(leaves[0]), leaves, upstream)


def our_stack(streams: Tensor, backend: str, rank: int = RANK, depth: int = 1, as_modules: bool = False) -> Stack:
    """Each write but the last is fused into the next read. `as_modules` calls the projections, as LoRA needs."""
    layers = [random_weights(streams, rank) for _ in range(depth)]
    connections = []
    for norm_weight, *projections in layers:
        down, up, inject = (partial(torch.nn.functional.linear, weight=w) if as_modules else w for w in projections)
        connections.append(GatedWeights(norm_weight, down, up, inject, 1e-6))

    def run(x: Tensor) -> Tensor:
        last: Tensor | GatedWrite = x
        for weights in connections:
            branch_input, x, post = gated_read(last, weights, backend)
            assert post is not None
            last = write = GatedWrite(x, post, branch_input)
        return gated_write(write, backend)

    return run, [weight for layer in layers for weight in layer]


def transformers_stack(streams: Tensor, compiler: str | None = None, rank: int = RANK, depth: int = 1) -> Stack:
    """`Qwen4TextGatedResidual`, with the write that its decoder layer does. A compiler sees the whole stack."""
    from transformers.models.qwen4.modeling_qwen4 import Qwen4TextConfig, Qwen4TextGatedResidual

    *_, n, width = streams.shape
    config = Qwen4TextConfig(hidden_size=width, hc_count=n, hc_lowrank=rank)
    modules = torch.nn.ModuleList(Qwen4TextGatedResidual(config) for _ in range(depth))
    for module in modules:
        for parameter, weight in zip(module.parameters(), random_weights(streams, rank), strict=True):
            parameter.data = weight.detach()

    def run(x: Tensor) -> Tensor:
        flat = x.flatten(-2)
        for module in modules:
            branch_input, flat, post = module(flat)
            flat = flat + (branch_input.unsqueeze(-2) * post.unsqueeze(-1)).flatten(-2)
        return flat.view(x.shape)

    compiled = torch.compile(run, fullgraph=True, dynamic=False, backend=compiler) if compiler else run
    return compiled, list(modules.parameters())


def ours(
    streams: Tensor, backend: str, rank: int = RANK, depth: int = 1, has_backward: bool = True, as_modules: bool = False
) -> Step:
    return _timed(our_stack(streams, backend, rank, depth, as_modules), streams, has_backward)


def transformers_module(
    streams: Tensor, compiler: str | None = None, rank: int = RANK, depth: int = 1, has_backward: bool = True
) -> Step:
    return _timed(transformers_stack(streams, compiler, rank, depth), streams, has_backward)


def products_alone(streams: Tensor, rank: int = RANK, depth: int = 1, has_backward: bool = True) -> Step:
    """The BLAS's products with down and up, into buffers that exist already. No kernel that calls it can be faster."""
    _, down, up, _ = (weight.detach() for weight in random_weights(streams, rank))
    wide = streams.reshape(-1, down.shape[1])
    thin = wide @ down.T
    operands = [(wide, down.T), (thin, up.T)]
    if has_backward:
        operands += [(wide, up), (thin, down), (wide.T, thin), (thin.T, wide)]
    products = [partial(torch.mm, left, right, out=left @ right) for left, right in operands]
    return lambda: [product() for product in products * depth]


def kept_activations(stack: Stack, streams: Tensor, depth: int = 1) -> float:
    """Gives what is saved for the backward pass, the first streams too, in C elements for each token and sublayer."""
    (run, weights), saved = stack, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: streams):
        run(streams.detach().requires_grad_())
    kept = _bytes_by_storage(saved)
    for address in _bytes_by_storage(weights):
        kept.pop(address, None)
    return sum(kept.values()) / (depth * streams.nbytes / streams.shape[-2])


def _bytes_by_storage(tensors: Iterable[Tensor]) -> dict[int, int]:
    return {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}


def triton_traffic(tokens: int, width: int, rank: int = RANK, is_fused: bool = False) -> dict[str, float]:
    """Gives the traffic of one sublayer by kernel, forward plus backward, in C bf16 elements for each token.

    A fused sublayer is what a second adds to a stack. The kernels are counted in Triton's interpreter, so call this
    before anything imports Triton. The BLAS is taken to move each operand once, and the weights are left out.
    """
    from launch_counts import bytes_by_kernel

    streams = random_streams(tokens, width, torch.bfloat16, torch.device("cpu"))
    moved = bytes_by_kernel(ours(streams, "triton", rank, depth=1 + is_fused))
    if is_fused:
        moved -= bytes_by_kernel(ours(streams, "triton", rank))
    traffic = {kernel: size / (2 * tokens * width) for kernel, size in moved.items()}
    return traffic | {"the BLAS": 6 * (streams.shape[-2] + rank / width)}


def errors_against_float64(
    backend: str, device: torch.device, dtype: torch.dtype, width: int, rank: int = RANK, n: int = 4
) -> dict[str, float]:
    """Gives the relative error of every output and gradient of each launch, at a training size and on one token."""
    common = GatedVariant(device, dtype, n, width, has_backward=True, launch="write", output_dtype=dtype)
    normalise = common._replace(launch="normalise", norm_weight_dtype=dtype)
    variants = (
        common,
        normalise,
        common._replace(launch="mix", output_dtype=None, product_dtype=dtype),
        normalise._replace(launch="step", product_dtype=dtype, weight_dtype=dtype, rank=rank, has_inject=True),
    )
    return {
        f"{variant.launch}: {name}": error
        for variant in variants
        for name, error in relative_errors(backend, variant, elements=2**23 if device.type == "cuda" else 1).items()
    }
