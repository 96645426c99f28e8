"""The gates, which turn the projection into the maps, forward and backward, for a block of tokens.

M is the number of `fn`'s rows. Sinkhorn's matrix is `[tokens, PAD_N, PAD_N]`, and all else is flat.
Padding holds zeros and is divided by one.
With ROWS_FIRST the matrix is the transpose of comb, and takes the same steps. LOW and HIGH are the clamp's, or None.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import reference
from .tiles import RowBlock, load_part, load_weights, side_by_side, store_part, token_block

SINKHORN_GATE, PERMUTATIONS_GATE = tl.constexpr(reference.SINKHORN), tl.constexpr(reference.PERMUTATIONS)
FREE_GATE, EXCHANGES_GATE = tl.constexpr(reference.FREE), tl.constexpr(reference.EXCHANGES)


class Activation(NamedTuple):
    result: tl.tensor
    slope: tl.tensor


class _Softmax(NamedTuple):
    """The parts of a softmax, each `[tokens, PAD_N, PAD_N]`."""

    z: tl.tensor  # Comb's part of the projection.
    result: tl.tensor
    is_clamped: tl.tensor  # True where the clamp has changed the logit.


@triton.jit
def sigmoid_and_slope(logits: tl.tensor) -> Activation:
    """Returns the sigmoid and its derivative, in a form that never overflows and stays precise where it saturates."""
    decay = tl.exp(-tl.abs(logits))
    inverse = 1 / (1 + decay)
    return Activation(tl.where(logits >= 0, inverse, decay * inverse), decay * inverse * inverse)


@triton.jit
def tanh_and_slope(z: tl.tensor) -> Activation:
    """Returns tanh and its derivative. Near zero, where a new connection's z lies, only the series is precise."""
    decay, is_near = tl.exp(-2 * tl.abs(z)), tl.abs(z) < 0.25
    near, inverse = tl.where(is_near, z, 0.0), 1 / (1 + decay)
    square = near * near
    series = near * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    result = tl.where(is_near, series, tl.where(z < 0, decay - 1, 1 - decay) * inverse)
    return Activation(result, 4 * decay * inverse * inverse)


@triton.jit
def stream_of(row: tl.tensor, N: tl.constexpr) -> tl.tensor:
    """Returns the stream that a row of the free gate projects."""
    return tl.where(row < 2 * N, row % N, row // N - 2)


@triton.jit
def _flat(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    block: RowBlock,
    COUNT: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    PAD_ROW: tl.constexpr,
) -> tl.tuple:
    """Returns the first COUNT rows' z, scale and base."""
    row = tl.arange(0, PAD_ROW)[None, :]
    z = load_part(projection, block, 0, COUNT, PAD_ROW, M + N + 1)
    return z, tl.load(scale + tl.minimum(row // N, 2)), tl.load(base + row, row < COUNT, other=0.0)


@triton.jit
def _permutation_weights(logits: tl.tensor, N: tl.constexpr, M: tl.constexpr) -> tl.tensor:
    """Returns the softmax over the permutations' rows."""
    row = tl.arange(0, logits.shape[1])[None, :]
    logits = tl.where((row >= 2 * N) & (row < M), logits, -1e38)
    powers = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return powers / tl.sum(powers, 1, keep_dims=True)


@triton.jit
def _orders(GATE: tl.constexpr, N: tl.constexpr, PAD_ROW: tl.constexpr) -> tl.tuple:
    """Returns, for each new stream, the old one that each row's permutation gives it."""
    number = tl.maximum(tl.arange(0, PAD_ROW)[None, :] - 2 * N, 0)
    order: tl.tuple = ()
    for left in tl.static_range(1, N + 1):
        if GATE == EXCHANGES_GATE:
            order += (number ^ (left - 1),)
        else:  # Take all the permutations, in lexicographic order.
            rank, number = number % left, number // left
            updated: tl.tuple = (rank,)
            for later in tl.static_range(left - 1):
                updated += (tl.where(order[later] >= rank, order[later] + 1, order[later]),)
            order = updated
    return order


@triton.jit
def _comb_rows(N: tl.constexpr, PAD_N: tl.constexpr, ROWS_FIRST: tl.constexpr = False) -> tl.tuple:
    """Returns the row of `fn` behind each entry of the matrix, and which entries are not padding."""
    i, j = tl.arange(0, PAD_N)[None, :, None], tl.arange(0, PAD_N)[None, None, :]
    return 2 * N + (j * N + i if ROWS_FIRST else i * N + j), (i < N) & (j < N)


@triton.jit
def _without_padding(comb: tl.tensor, N: tl.constexpr, PAD_N: tl.constexpr) -> tl.tensor:
    _, real = _comb_rows(N, PAD_N)
    return tl.where(real, comb, 0.0)


@triton.jit
def _comb_address(
    pointer: tl.tensor,
    block: RowBlock,
    ROW_LENGTH: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
) -> tl.tuple:
    row, real = _comb_rows(N, PAD_N, ROWS_FIRST)
    return pointer + block.row[:, None, None] * ROW_LENGTH + row, block.exists[:, None, None] & real


@triton.jit
def _softmax(
    projection: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    block: RowBlock,
    eps: tl.tensor,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    N: tl.constexpr,
    PAD_N: tl.constexpr,
) -> _Softmax:
    """Takes the softmax of comb's logits, which is Sinkhorn's first step."""
    row, real = _comb_rows(N, PAD_N, ROWS_FIRST)
    address, inside = _comb_address(projection, block, N * (N + 3) + 1, N, PAD_N, ROWS_FIRST)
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
    return _Softmax(z, tl.where(real, powers / (total if EPS_EVERYWHERE else total + eps), 0.0), clamped)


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
    block: RowBlock,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    POST_MAGNITUDE: tl.constexpr,
    POST_OFFSET: tl.constexpr,
    GATE: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    PAD_N: tl.constexpr,
    PAD_ROW: tl.constexpr,
) -> None:
    """Fills `maps` from `projection`."""
    K: tl.constexpr = N * (N + 2)
    row, offset = tl.arange(0, PAD_ROW)[None, :], eps if EPS_EVERYWHERE else 0.0
    COUNT: tl.constexpr = 2 * N if GATE == SINKHORN_GATE else M
    z, factor, bias = _flat(projection, base, scale, block, COUNT=COUNT, N=N, M=M, PAD_ROW=PAD_ROW)
    if GATE == FREE_GATE:
        flat = factor * tanh_and_slope(z).result + bias
    else:
        value = sigmoid_and_slope(factor * z + bias).result
        mixing = tl.where(row // N - 2 == row % N, 1.0, 0.0)
        if (GATE == PERMUTATIONS_GATE) | (GATE == EXCHANGES_GATE):
            weights, order = _permutation_weights(factor * z + bias, N, M), _orders(GATE, N, PAD_ROW)
            parts: tl.tuple = ()
            for k in tl.static_range(N * N):
                parts += (tl.where(order[k % N] == k // N, weights, 0.0),)
            mixing = side_by_side(parts, 2 * N, PAD_ROW)
        flat = tl.where(row < N, value + offset, tl.where(row < 2 * N, POST_MAGNITUDE * value + POST_OFFSET, mixing))
    store_part(maps, block, 0, 2 * N if GATE == SINKHORN_GATE else K, K, flat)

    if GATE == SINKHORN_GATE:
        softmax = _softmax(
            projection=projection,
            base=base,
            scale=scale,
            block=block,
            eps=eps,
            ROWS_FIRST=ROWS_FIRST,
            EPS_EVERYWHERE=EPS_EVERYWHERE,
            LOW=LOW,
            HIGH=HIGH,
            N=N,
            PAD_N=PAD_N,
        )
        comb = _without_padding(softmax.result + offset, N, PAD_N)
        comb /= _divisor(comb, 1, eps, N)
        for _ in range(1, ITERS):
            comb /= _divisor(comb, 2, eps, N)
            comb /= _divisor(comb, 1, eps, N)
        address, inside = _comb_address(maps, block, K, N, PAD_N, ROWS_FIRST)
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
    """Turns comb's gradient into that of its logits. It is unrolled, so that the divisors stay in registers."""
    STEPS: tl.constexpr = 2 * ITERS - 1
    comb = _without_padding(softmax + eps if EPS_EVERYWHERE else softmax, N, PAD_N)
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
    rms_grads: tl.tensor,
    gate_partials: tl.tensor,
    eps: tl.tensor,
    ITERS: tl.constexpr,
    ROWS_FIRST: tl.constexpr,
    EPS_EVERYWHERE: tl.constexpr,
    LOW: tl.constexpr,
    HIGH: tl.constexpr,
    POST_MAGNITUDE: tl.constexpr,
    tokens: tl.tensor,
    GATE: tl.constexpr,
    N: tl.constexpr,
    C: tl.constexpr,
    M: tl.constexpr,
    PAD_N: tl.constexpr,
    PAD_ROW: tl.constexpr,
    BLOCK_T: tl.constexpr,
) -> None:
    """Turns `map_grads` into the gradient of fn vec(x), and into the factor that each stream gets through its rms.

    A row of `gate_partials` is one program's partial sum of the gradients of `base` and then of `scale`.
    """
    K: tl.constexpr = N * (N + 2)
    COUNT: tl.constexpr = 2 * N if GATE == SINKHORN_GATE else M
    program, row = tl.program_id(0).to(tl.int64), tl.arange(0, PAD_ROW)[None, :]
    block, partials = token_block(program, tokens, BLOCK_T), gate_partials + program * (M + 3)
    by_stream = load_weights(projection, block, M, N if GATE == FREE_GATE else 1, M + N + 1)
    z, factor, bias = _flat(projection, base, scale, block, COUNT=COUNT, N=N, M=M, PAD_ROW=PAD_ROW)

    if GATE == FREE_GATE:
        d_logits, inverse_rms = load_part(map_grads, block, 0, K, PAD_ROW, K), tl.zeros(z.shape, tl.float32)
        tanh = tanh_and_slope(z)
        scaled, d_z = tanh.result, d_logits * factor * tanh.slope
        for i in tl.static_range(N):
            inverse_rms = tl.where(stream_of(row, N) == i, by_stream[i], inverse_rms)
    else:
        slope = tl.where(row < N, 1.0, POST_MAGNITUDE) * sigmoid_and_slope(factor * z + bias).slope
        d_logits = load_part(map_grads, block, 0, 2 * N, PAD_ROW, K) * slope
        if (GATE == PERMUTATIONS_GATE) | (GATE == EXCHANGES_GATE):
            softmax, order = _permutation_weights(factor * z + bias, N, M), _orders(GATE, N, PAD_ROW)
            d_comb, d_softmax = load_weights(map_grads, block, 2 * N, N * N, K), tl.zeros(z.shape, tl.float32)
            for k in tl.static_range(N * N):
                d_softmax += tl.where(order[k % N] == k // N, d_comb[k], 0.0)
            d_logits += softmax * (d_softmax - tl.sum(d_softmax * softmax, 1, keep_dims=True))
        scaled, d_z, inverse_rms = z, d_logits * factor, by_stream[0]
    store_part(product_grads, block, 0, COUNT, M, d_z * inverse_rms)
    tl.store(partials + row, tl.sum(d_logits, 0, keep_dims=True), row < COUNT)
    for group in tl.static_range(2 if GATE == SINKHORN_GATE else 3):
        tl.store(partials + M + group, tl.sum(tl.where(tl.minimum(row // N, 2) == group, d_logits * scaled, 0.0)))

    if GATE == FREE_GATE:
        parts: tl.tuple = ()
        for i in tl.static_range(N):
            parts += (tl.where(stream_of(row, N) == i, d_z * z * inverse_rms * inverse_rms, 0.0),)
        store_part(rms_grads, block, 0, N, N, side_by_side(parts, 0, PAD_N) / -C)
    else:
        along_z = tl.sum(d_z * z, 1, keep_dims=True)
        if GATE == SINKHORN_GATE:
            first_step = _softmax(
                projection=projection,
                base=base,
                scale=scale,
                block=block,
                eps=eps,
                ROWS_FIRST=ROWS_FIRST,
                EPS_EVERYWHERE=EPS_EVERYWHERE,
                LOW=LOW,
                HIGH=HIGH,
                N=N,
                PAD_N=PAD_N,
            )
            address, inside = _comb_address(map_grads, block, K, N, PAD_N, ROWS_FIRST)
            d_matrix = tl.load(address, inside, other=0.0)
            d_matrix = _sinkhorn_backward(
                first_step.result, d_matrix, eps, ITERS=ITERS, EPS_EVERYWHERE=EPS_EVERYWHERE, N=N, PAD_N=PAD_N
            )
            d_matrix = tl.where(first_step.is_clamped, 0.0, d_matrix)
            address, inside = _comb_address(product_grads, block, M, N, PAD_N, ROWS_FIRST)
            tl.store(address, d_matrix * tl.load(scale + 2) * inverse_rms[:, :, None], inside)
            rows, real = _comb_rows(N, PAD_N, ROWS_FIRST)
            tl.store(partials + rows, tl.sum(d_matrix, 0, keep_dims=True), real)
            d_scale = tl.sum(tl.sum(d_matrix * first_step.z, 2), 1, keep_dims=True)
            tl.store(partials + M + 2, tl.sum(d_scale))
            along_z += d_scale * tl.load(scale + 2)
        store_part(rms_grads, block, 0, 1, 1, -along_z * inverse_rms * inverse_rms / (N * C))
