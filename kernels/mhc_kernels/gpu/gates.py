"""The sigmoid gates and Sinkhorn, forward and backward, for a block of tokens.

A gate is `[tokens, PAD_N]` and a matrix `[tokens, PAD_N, PAD_N]`. Padding holds zeros and is divided by one.
"""

import triton
import triton.language as tl

from .tiles import load_tile, store_tile


@triton.jit
def _gate_logits(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    block: tl.tuple,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> tl.tensor:
    token, exists = block
    stream = tl.arange(0, PAD_N)[None, :]
    row = GROUP * N + stream
    z = tl.load(projection + token[:, None] * (N * (N + 2) + 1) + row, exists[:, None] & (stream < N), other=0.0)
    return tl.load(scale + GROUP) * z + tl.load(base + row, stream < N, other=0.0)


@triton.jit
def _sigmoid(logits: tl.tensor) -> tl.tuple:
    """The sigmoid and its slope, with no overflow and no loss of precision where it saturates."""
    decay = tl.exp(-tl.abs(logits))
    inverse = 1 / (1 + decay)
    return tl.where(logits >= 0, inverse, decay * inverse), decay * inverse * inverse


@triton.jit
def _comb_rows(N: tl.constexpr, PAD_N: tl.constexpr) -> tl.tuple:
    """The row of `fn` behind each entry of the matrix, and which entries are not padding."""
    i, j = tl.arange(0, PAD_N)[None, :, None], tl.arange(0, PAD_N)[None, None, :]
    return 2 * N + i * N + j, (i < N) & (j < N)


@triton.jit
def _comb_address(
    pointer: tl.tensor, block: tl.tuple, ROW_LENGTH: tl.constexpr, N: tl.constexpr, PAD_N: tl.constexpr
) -> tl.tuple:
    token, exists = block
    row, real = _comb_rows(N, PAD_N)
    return pointer + token[:, None, None] * ROW_LENGTH + row, exists[:, None, None] & real


@triton.jit
def _softmax(
    projection: tl.tensor, base: tl.tensor, scale: tl.tensor, block: tl.tuple, N: tl.constexpr, PAD_N: tl.constexpr
) -> tl.tensor:
    row, real = _comb_rows(N, PAD_N)
    address, inside = _comb_address(projection, block, N * (N + 2) + 1, N, PAD_N)
    logits = tl.load(scale + 2) * tl.load(address, inside, other=0.0) + tl.load(base + row, real, other=0.0)
    logits = tl.where(real, logits, -1e38)
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    return tl.where(real, powers / tl.sum(powers, 2, keep_dims=True), 0.0)


@triton.jit
def _normalize(
    comb: tl.tensor,
    AXIS: tl.constexpr,
    eps: tl.tensor,
    divisors: tl.tensor,
    block: tl.tuple,
    step: tl.tensor,
    STEPS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """Divides by the sums along AXIS, and keeps them in `divisors` if that is given."""
    line = tl.arange(0, comb.shape[1])
    divisor = tl.where(line[None, :] < N, tl.sum(comb, AXIS) + eps, 1.0)
    if divisors is not None:
        store_tile(divisors, block, step, line, STEPS, N, divisor)
    return comb / tl.expand_dims(divisor, AXIS)


@triton.jit
def _normalize_backward(
    comb: tl.tensor,
    grad: tl.tensor,
    AXIS: tl.constexpr,
    divisors: tl.tensor,
    block: tl.tuple,
    step: tl.tensor,
    STEPS: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    """Takes `comb` and its gradient back through one `_normalize`."""
    divisor = load_tile(divisors, block, step, tl.arange(0, comb.shape[1]), STEPS, N)
    divisor = tl.expand_dims(tl.where(divisor == 0, 1.0, divisor), AXIS)
    return comb * divisor, (grad - tl.sum(grad * comb, AXIS, keep_dims=True)) / divisor


@triton.jit
def _sinkhorn(
    softmax: tl.tensor,
    eps: tl.tensor,
    divisors: tl.tensor,
    block: tl.tuple,
    ITERS: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> tl.tensor:
    _, real = _comb_rows(N, PAD_N)
    comb = _normalize(tl.where(real, softmax + eps, 0.0), 1, eps, divisors, block, 0, 2 * ITERS - 1, N)
    for turn in range(1, ITERS):
        comb = _normalize(comb, 2, eps, divisors, block, 2 * turn - 1, 2 * ITERS - 1, N)
        comb = _normalize(comb, 1, eps, divisors, block, 2 * turn, 2 * ITERS - 1, N)
    return comb


@triton.jit
def gates(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    maps: tl.tensor,
    block: tl.tuple,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> None:
    """Fills `maps` from `projection`."""
    pre, _ = _sigmoid(_gate_logits(projection, base, scale, block, 0, N, PAD_N))
    post, _ = _sigmoid(_gate_logits(projection, base, scale, block, 1, N, PAD_N))
    comb = _sinkhorn(_softmax(projection, base, scale, block, N, PAD_N), eps, None, block, ITERS, N, PAD_N)

    # A token's maps are N + 2 rows of N: pre, post, then comb.
    store_tile(maps, block, 0, tl.arange(0, PAD_N), N + 2, N, pre + eps)
    store_tile(maps, block, 1, tl.arange(0, PAD_N), N + 2, N, 2 * post)
    address, inside = _comb_address(maps, block, N * (N + 2), N, PAD_N)
    tl.store(address, comb, inside)


@triton.jit
def gates_backward(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    map_grads: tl.tensor,
    divisors: tl.tensor,
    logit_grads: tl.tensor,
    block: tl.tuple,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> None:
    """Fills `logit_grads` from `map_grads`. `divisors` is scratch space."""
    stream = tl.arange(0, PAD_N)
    for group in tl.static_range(2):
        _, slope = _sigmoid(_gate_logits(projection, base, scale, block, group, N, PAD_N))
        d_gate = load_tile(map_grads, block, group, stream, N + 2, N)
        store_tile(logit_grads, block, group, stream, N + 2, N, (1 + group) * slope * d_gate)

    softmax = _softmax(projection, base, scale, block, N, PAD_N)
    comb = _sinkhorn(softmax, eps, divisors, block, ITERS, N, PAD_N)
    tl.debug_barrier()  # Other threads may have written the divisors that this one reads.
    address, inside = _comb_address(map_grads, block, N * (N + 2), N, PAD_N)
    grad = tl.load(address, inside, other=0.0)
    for back in range(1, ITERS):
        turn = ITERS - back
        comb, grad = _normalize_backward(comb, grad, 1, divisors, block, 2 * turn, 2 * ITERS - 1, N)
        comb, grad = _normalize_backward(comb, grad, 2, divisors, block, 2 * turn - 1, 2 * ITERS - 1, N)
    comb, grad = _normalize_backward(comb, grad, 1, divisors, block, 0, 2 * ITERS - 1, N)
    address, inside = _comb_address(logit_grads, block, N * (N + 2), N, PAD_N)
    tl.store(address, softmax * (grad - tl.sum(grad * softmax, 2, keep_dims=True)), inside)
