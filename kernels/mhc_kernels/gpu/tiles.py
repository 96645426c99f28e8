"""Loads and stores for a block of tokens, shared by the Triton kernels.

Every tensor is addressed as one row for each token. A `block` is the pair (token numbers, which of them exist).
"""

import triton
import triton.language as tl


@triton.jit
def token_block(index: tl.tensor, tokens: tl.tensor, BLOCK_T: tl.constexpr) -> tl.tuple:
    # In int64, since 75,000 tokens of 4 x 7168 already pass 2^31 elements.
    token = tl.cast(index, tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    return token, token < tokens


@triton.jit
def block_and_chunk(
    index: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK_T: tl.constexpr
) -> tl.tuple:
    """A program's tokens, and the first and the end of its columns. Neighbouring programs share their tokens."""
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    first = index % CHUNKS * CHUNK
    return token_block(index // CHUNKS, tokens, BLOCK_T), first, tl.minimum(first + CHUNK, WIDTH)


@triton.jit
def _address(
    pointer: tl.tensor, block: tl.tuple, stream: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    token, exists = block
    return pointer + (token[:, None] * N + stream) * C + column[None, :], exists[:, None] & (column < C)[None, :]


@triton.jit
def load_as_stored(
    pointer: tl.tensor, block: tl.tuple, stream: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """`tensor[block, stream, column]` of a `[tokens, N, C]` tensor, with zeros outside it."""
    address, inside = _address(pointer, block, stream, column, N, C)
    return tl.load(address, inside, other=0.0)


@triton.jit
def load_tile(
    pointer: tl.tensor, block: tl.tuple, stream: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return load_as_stored(pointer, block, stream, column, N, C).to(tl.float32)


@triton.jit
def load_gain(gain: tl.tensor, block: tl.tuple, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A copy for each token, so that it is laid out as the streams are and threads need not exchange it."""
    return load_tile(gain, (0 * block[0], block[1]), 0, column, 1, C)


@triton.jit
def store_tile(
    pointer: tl.tensor,
    block: tl.tuple,
    stream: tl.tensor,
    column: tl.tensor,
    N: tl.constexpr,
    C: tl.constexpr,
    values: tl.tensor,
) -> None:
    address, inside = _address(pointer, block, stream, column, N, C)
    tl.store(address, values.to(pointer.dtype.element_ty), inside)


@triton.jit
def load_part(
    pointer: tl.tensor, block: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, PAD: tl.constexpr, ROW: tl.constexpr
) -> tl.tensor:
    """COUNT columns of a float32 `[tokens, ROW]`, from FIRST on, padded with zeros."""
    token, exists = block
    column = tl.arange(0, PAD)[None, :]
    return tl.load(pointer + token[:, None] * ROW + FIRST + column, exists[:, None] & (column < COUNT), other=0.0)


@triton.jit
def store_part(
    pointer: tl.tensor, block: tl.tuple, first: tl.tensor, COUNT: tl.constexpr, ROW: tl.constexpr, values: tl.tensor
) -> None:
    token, exists = block
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(pointer + token[:, None] * ROW + first + column, values, exists[:, None] & (column < COUNT))


@triton.jit
def side_by_side(tiles: tl.tuple, FIRST: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    """Each tile's sum over its columns, as the columns of one from FIRST on."""
    column = tl.arange(0, PAD)[None, :]
    result = tl.zeros([tiles[0].shape[0], PAD], tl.float32)
    for k in tl.static_range(len(tiles)):
        result = tl.where(column == FIRST + k, tl.sum(tiles[k], 1, keep_dims=True), result)
    return result


@triton.jit
def written(x: tl.tuple, output: tl.tensor, mixing: tl.tuple, J: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """New stream J, where `mixing` is post and comb. Its order is fixed, since several kernels must get its bits."""
    result = mixing[J] * output
    for i in tl.static_range(N):
        result = tl.fma(tl.broadcast_to(mixing[N + i * N + J], output.shape), x[i], result)
    return result


@triton.jit
def load_streams(pointer: tl.tensor, block: tl.tuple, column: tl.tensor, N: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """A tuple of one tile for each stream. Separate tiles keep a thread's streams in its own registers."""
    tiles: tl.tuple = ()
    for stream in tl.static_range(N):
        tiles += (load_tile(pointer, block, stream, column, N, C),)
    return tiles


@triton.jit
def load_weights(
    maps: tl.tensor, block: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, M: tl.constexpr
) -> tl.tuple:
    """A tuple of COUNT columns of `maps`, each shaped to scale a tile."""
    token, exists = block
    weights: tl.tuple = ()
    for k in tl.static_range(COUNT):
        weights += (tl.load(maps + token * M + FIRST + k, exists, other=0.0)[:, None],)
    return weights


@triton.jit
def weighted_sum(
    tiles: tl.tuple, weights: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """sum_k weights[FIRST + k STEP] tiles[k]"""
    result = weights[FIRST] * tiles[0]
    for k in tl.static_range(1, N):
        result += weights[FIRST + k * STEP] * tiles[k]
    return result


@triton.jit
def zero_tiles(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    tiles: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        tiles += (tl.zeros([ROWS, COLUMNS], tl.float32),)
    return tiles


@triton.jit
def add_by_lane(sums: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Adds each thread's own columns to its own sum, so that threads exchange nothing until the loop is over."""
    return sums + tl.sum(tl.reshape(tile, [sums.shape[0], sums.shape[1], tile.shape[1] // sums.shape[1]]), 2)


@triton.jit
def stream_product(x: tl.tensor, weights: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """sums + x @ weights, for x in the streams' dtype and weights in float32."""
    if x.dtype == tl.bfloat16 and PRECISION == "bf16x3":
        # That mode would cut x in two as well, and multiply by a piece that is all zeros.
        high = weights.to(tl.bfloat16)
        low = (weights - high.to(tl.float32)).to(tl.bfloat16)
        sums = tl.dot(x, high, tl.dot(x, low, sums))
    else:
        sums = tl.dot(x.to(tl.float32), weights, sums, input_precision=PRECISION)
    return sums
