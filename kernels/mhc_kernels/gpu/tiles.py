"""Loads and stores for a block of tokens, shared by the Triton kernels.

Every tensor is addressed as one row for each token.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class RowBlock(NamedTuple):
    """The rows that a tile covers. They are tokens, except in `fn` and in partial sums."""

    row: tl.tensor  # The rows' indices.
    exists: tl.tensor  # False past the tensor's end.


class Chunk(NamedTuple):
    """A program's tokens, and its columns from `first` up to `end`."""

    block: RowBlock
    first: tl.tensor
    end: tl.tensor


@triton.jit
def token_block(index: tl.tensor, tokens: tl.tensor, BLOCK_T: tl.constexpr) -> RowBlock:
    # Use int64, since 75,000 tokens of 4 x 7168 already exceed 2^31 elements.
    token = tl.cast(index, tl.int64) * BLOCK_T + tl.arange(0, BLOCK_T)
    return RowBlock(token, token < tokens)


@triton.jit
def chunk_of(
    index: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, CHUNK: tl.constexpr, BLOCK_T: tl.constexpr
) -> Chunk:
    """Returns the chunk of program `index`. Neighbouring programs have the same tokens."""
    CHUNKS: tl.constexpr = (WIDTH + CHUNK - 1) // CHUNK
    first = index % CHUNKS * CHUNK
    return Chunk(token_block(index // CHUNKS, tokens, BLOCK_T), first, tl.minimum(first + CHUNK, WIDTH))


@triton.jit
def _address(
    pointer: tl.tensor, block: RowBlock, stream: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    address = pointer + (block.row[:, None] * N + stream) * C + column[None, :]
    return address, block.exists[:, None] & (column < C)[None, :]


@triton.jit
def load_as_stored(
    pointer: tl.tensor, block: RowBlock, stream: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    """Loads `tensor[block, stream, column]` of a `[tokens, N, C]` tensor, with zeros outside it."""
    address, inside = _address(pointer, block, stream, column, N, C)
    return tl.load(address, inside, other=0.0)


@triton.jit
def load_tile(
    pointer: tl.tensor, block: RowBlock, stream: tl.tensor, column: tl.tensor, N: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    return load_as_stored(pointer, block, stream, column, N, C).to(tl.float32)


@triton.jit
def load_norm_weight(norm_weight: tl.tensor, block: RowBlock, column: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Loads a copy for each token, so that it is laid out as the streams are and threads need not exchange it."""
    return load_tile(norm_weight, RowBlock(0 * block.row, block.exists), 0, column, 1, C)


@triton.jit
def store_tile(
    pointer: tl.tensor,
    block: RowBlock,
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
    pointer: tl.tensor, block: RowBlock, FIRST: tl.constexpr, COUNT: tl.constexpr, PAD: tl.constexpr, ROW: tl.constexpr
) -> tl.tensor:
    """Loads COUNT columns of a float32 `[tokens, ROW]`, from FIRST on, padded with zeros."""
    column = tl.arange(0, PAD)[None, :]
    return tl.load(
        pointer + block.row[:, None] * ROW + FIRST + column, block.exists[:, None] & (column < COUNT), other=0.0
    )


@triton.jit
def store_part(
    pointer: tl.tensor, block: RowBlock, first: tl.tensor, COUNT: tl.constexpr, ROW: tl.constexpr, values: tl.tensor
) -> None:
    column = tl.arange(0, values.shape[1])[None, :]
    tl.store(pointer + block.row[:, None] * ROW + first + column, values, block.exists[:, None] & (column < COUNT))


@triton.jit
def side_by_side(tiles: tl.tuple, FIRST: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    """Returns each tile's sum over its columns, as the columns of one tile from FIRST on."""
    column = tl.arange(0, PAD)[None, :]
    result = tl.zeros([tiles[0].shape[0], PAD], tl.float32)
    for k in tl.static_range(len(tiles)):
        result = tl.where(column == FIRST + k, tl.sum(tiles[k], 1, keep_dims=True), result)
    return result


@triton.jit
def written(x: tl.tuple, output: tl.tensor, mixing: tl.tuple, J: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """Returns new stream J. `mixing` is post and comb. The order is fixed, so that all kernels agree bit for bit."""
    result = mixing[J] * output
    for i in tl.static_range(N):
        result = tl.fma(tl.broadcast_to(mixing[N + i * N + J], output.shape), x[i], result)
    return result


@triton.jit
def load_streams(pointer: tl.tensor, block: RowBlock, column: tl.tensor, N: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    """Loads a tuple of one tile for each stream. Separate tiles keep a thread's streams in its own registers."""
    tiles: tl.tuple = ()
    for stream in tl.static_range(N):
        tiles += (load_tile(pointer, block, stream, column, N, C),)
    return tiles


@triton.jit
def load_weights(
    maps: tl.tensor, block: RowBlock, FIRST: tl.constexpr, COUNT: tl.constexpr, M: tl.constexpr
) -> tl.tuple:
    """Loads a tuple of COUNT columns of `maps`, each shaped to scale a tile."""
    weights: tl.tuple = ()
    for k in tl.static_range(COUNT):
        weights += (tl.load(maps + block.row * M + FIRST + k, block.exists, other=0.0)[:, None],)
    return weights


@triton.jit
def load_factor(pointer: tl.tensor, block: RowBlock, COLUMN: tl.constexpr, ROW: tl.constexpr) -> tl.tensor:
    """Loads one column of a float32 `[tokens, ROW]`, shaped to scale a tile."""
    return load_weights(pointer, block, COLUMN, 1, ROW)[0]


@triton.jit
def weighted_sum(
    tiles: tl.tuple, weights: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Returns sum_k weights[FIRST + k STEP] tiles[k]."""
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
    """Returns sums + x @ weights, for x in the streams' dtype and weights in float32."""
    if x.dtype == tl.bfloat16 and PRECISION == "bf16x3":
        # Split only the weights. "bf16x3" would split x too, and waste a matmul on its low part, which is zero.
        high = weights.to(tl.bfloat16)
        low = (weights - high.to(tl.float32)).to(tl.bfloat16)
        sums = tl.dot(x, high, tl.dot(x, low, sums))
    else:
        sums = tl.dot(x.to(tl.float32), weights, sums, input_precision=PRECISION)
    return sums
