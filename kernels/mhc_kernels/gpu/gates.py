"""The sigmoid gates and Sinkhorn, forward and backward, for a block of tokens.

A gate is `[tokens, PAD_N]` and a matrix `[tokens, PAD_N, PAD_N]`. Padding holds zeros and is divided by one.
With ROWS_FIRST the matrix is the transpose of comb, and takes the same steps. LOW and HIGH are the clamp's, or None.
"""

import triton
import triton.language as tl

from .tiles import load_tile, load_weights, store_tile, token_block


@triton.jit
def sigmoid_and_slope(logits: tl.tensor) -> tl.tuple:
    """With no overflow, and no loss of precision where it saturates."""
    decay = tl.exp(-tl.abs(logits))
    inverse = 1 / (1 + decay)
    return tl.where(logits >= 0, inverse, decay * inverse), decay * inverse * inverse


@triton.jit
def _gate(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    block: tl.tuple,
    GROUP: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> tl.tuple:
    """z, the sigmoid and its slope, of pre (group 0) or of post (group 1)."""
    token, exists = block
    stream = tl.arange(0, PAD_N)[None, :]
    row = GROUP * N + stream
    z = tl.load(projection + token[:, None] * (N * (N + 2) + 1) + row, exists[:, None] & (stream < N), other=0.0)
    value, slope = sigmoid_and_slope(tl.load(scale + GROUP) * z + tl.load(base + row, stream < N, other=0.0))
    return z, value, slope


@triton.jit
def _comb_rows(N: tl.constexpr, PAD_N: tl.constexpr, ROWS_FIRST: tl.constexpr = False) -> tl.tuple:
    """The row of `fn` behind each entry of the matrix, and which entries are not padding."""
    i, j = tl.arange(0, PAD_N)[None, :, None], tl.arange(0, PAD_N)[None, None, :]
    return 2 * N + (j * N + i if ROWS_FIRST else i * N + j), (i < N) & (j < N)


@triton.jit
def _comb_address(
    pointer: tl.tensor,
    block: tl.tuple,
    ROW_LENGTH: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
) -> tl.tuple:
    token, exists = block
    row, real = _comb_rows(N, PAD_N, ROWS_FIRST)
    return pointer + token[:, None, None] * ROW_LENGTH + row, exists[:, None, None] & real


@triton.jit
def _softmax(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    block: tl.tuple,
    eps: tl.tensor,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> tl.tuple:
    """Comb's z, the softmax of its logits, and which of them the clamp has changed."""
    row, real = _comb_rows(N, PAD_N, ROWS_FIRST)
    address, inside = _comb_address(projection, block, N * (N + 2) + 1, N, PAD_N, ROWS_FIRST)
    z = tl.load(address, inside, other=0.0)
    logits = tl.load(scale + 2) * z + tl.load(base + row, real, other=0.0)
    clamped = tl.zeros(z.shape, tl.int1)
    if LOW is not None:
        clamped, logits = clamped | (logits < LOW), tl.where(logits < LOW, LOW, logits)
    if HIGH is not None:
        clamped, logits = clamped | (logits > HIGH), tl.where(logits > HIGH, HIGH, logits)
    logits = tl.where(real, logits, -1e38)
    powers = tl.exp(logits - tl.max(logits, 2, keep_dims=True))
    total = tl.sum(powers, 2, keep_dims=True)
    return z, tl.where(real, powers / (total if EPS_EVERYWHERE else total + eps), 0.0), clamped


@triton.jit
def _divisor(comb: tl.tensor, AXIS: tl.constexpr, eps: tl.tensor, N: tl.constexpr) -> tl.tensor:
    is_real = tl.arange(0, comb.shape[1])[None, :] < N
    return tl.expand_dims(tl.where(is_real, tl.sum(comb, AXIS) + eps, 1.0), AXIS)


@triton.jit
def gates(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    maps: tl.tensor,
    block: tl.tuple,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> None:
    """Fills `maps` from `projection`. A token's maps are N + 2 rows of N: pre, post, then comb."""
    stream, offset = tl.arange(0, PAD_N), eps if EPS_EVERYWHERE else 0.0
    store_tile(maps, block, 0, stream, N + 2, N, _gate(projection, base, scale, block, 0, N, PAD_N)[1] + offset)
    store_tile(maps, block, 1, stream, N + 2, N, 2 * _gate(projection, base, scale, block, 1, N, PAD_N)[1])

    softmax = _softmax(projection, base, scale, block, eps, ROWS_FIRST, EPS_EVERYWHERE, LOW, HIGH, N, PAD_N)[1]
    comb = tl.where(_comb_rows(N, PAD_N)[1], softmax + offset, 0.0)
    comb /= _divisor(comb, 1, eps, N)
    for _ in range(1, ITERS):
        comb /= _divisor(comb, 2, eps, N)
        comb /= _divisor(comb, 1, eps, N)
    address, inside = _comb_address(maps, block, N * (N + 2), N, PAD_N, ROWS_FIRST)
    tl.store(address, comb, inside)


@triton.jit
def _sinkhorn_backward(
    softmax: tl.tensor,
    grad: tl.tensor,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> tl.tensor:
    """From comb's gradient to that of its logits. It is unrolled, so that the divisors stay in registers."""
    STEPS: tl.constexpr = 2 * ITERS - 1
    comb = tl.where(_comb_rows(N, PAD_N)[1], softmax + eps if EPS_EVERYWHERE else softmax, 0.0)
    divisors: tl.tuple = ()
    for step in tl.static_range(STEPS):
        divisors += (_divisor(comb, 1 + step % 2, eps, N),)
        comb /= divisors[step]
    for back in tl.static_range(STEPS):
        grad = (grad - tl.sum(grad * comb, 1 + back % 2, keep_dims=True)) / divisors[STEPS - 1 - back]
        comb *= divisors[STEPS - 1 - back]
    return softmax * (grad - tl.sum(grad * softmax, 2, keep_dims=True))


@triton.jit(do_not_specialize=["tokens"])
def gate_gradient_kernel(
    map_grads: tl.tensor,
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    product_grads: tl.tensor,
    norm_grads: tl.tensor,
    gate_shares: tl.tensor,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    tokens: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    PAD_N: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """From the maps' gradient to that of fn vec(x), and to the factor on x that is the norm's part of x's gradient.

    A row of `gate_shares` is one program's share of the gradients of `base` and then of `scale`.
    """
    M: tl.constexpr = N * (N + 2)
    program, stream = tl.program_id(0).to(tl.int64), tl.arange(0, PAD_N)
    block, shares = token_block(program, tokens, BLOCK_T), gate_shares + program * (M + 3)
    inverse_rms = load_weights(projection, block, M, 1, M + 1)[0]

    address, inside = _comb_address(map_grads, block, M, N, PAD_N, ROWS_FIRST)
    z, softmax, clamped = _softmax(projection, base, scale, block, eps, ROWS_FIRST, EPS_EVERYWHERE, LOW, HIGH, N, PAD_N)
    d_logits = _sinkhorn_backward(softmax, tl.load(address, inside, other=0.0), eps, ITERS, EPS_EVERYWHERE, N, PAD_N)
    d_logits = tl.where(clamped, 0.0, d_logits)
    address, inside = _comb_address(product_grads, block, M, N, PAD_N, ROWS_FIRST)
    tl.store(address, d_logits * tl.load(scale + 2) * inverse_rms[:, :, None], inside)
    row, real = _comb_rows(N, PAD_N, ROWS_FIRST)
    tl.store(shares + row, tl.sum(d_logits, 0, keep_dims=True), real)
    d_scale = tl.sum(tl.sum(d_logits * z, 2), 1, keep_dims=True)
    tl.store(shares + M + 2, tl.sum(d_scale))
    along_z = d_scale * tl.load(scale + 2)

    for group in tl.static_range(2):
        z_gate, _, slope = _gate(projection, base, scale, block, group, N, PAD_N)
        d_gate = (1 + group) * slope * load_tile(map_grads, block, group, stream, N + 2, N)
        store_tile(product_grads, block, group, stream, N + 2, N, d_gate * tl.load(scale + group) * inverse_rms)
        tl.store(shares + group * N + stream, tl.sum(d_gate, 0), stream < N)
        d_scale = tl.sum(d_gate * z_gate, 1, keep_dims=True)
        tl.store(shares + M + group, tl.sum(d_scale))
        along_z += d_scale * tl.load(scale + group)
    store_tile(norm_grads, block, 0, tl.arange(0, 1), 1, 1, -along_z * inverse_rms * inverse_rms / (N * C))
