"""The format of `mhc tokenize`: a manifest, a tokenizer, and files of tokens end to end.

A file is a row of blocks, each of `BLOCK` little-endian tokens and a CRC-32. The last may be shorter. So whatever a run
reads is checked, and a run need not read everything before it starts.
"""

import bisect
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.formats import SHARDS
from modeling_mhc.io.loading import load_tokenizer
from modeling_mhc.io.output_folder import is_inside
from modeling_mhc.io.special_tokens import opening_tokens, without_opening
from modeling_mhc.io.storage import writing_atomically

from .boundaries import next_turn_tokens, split_documents
from .files import SHARDS_MANIFEST
from .sequences import Tokens
from .tokenizer import tokenizer_digest

BLOCK = 1024
HELD_OUT = "held-out.tokens"
_CHECKSUM_BYTES = 4
_BLOCKS_CHECKED_AT_START = 8192

Manifest = dict[str, Any]


def read_manifest(folder: Path) -> Manifest:
    manifest = SHARDS.read(path := folder / SHARDS_MANIFEST)
    if manifest["dtype"] not in ("<u2", "<u4") or not all(map(is_inside, manifest["tokens"])):
        raise ValueError(f"{path} is damaged: it has an unknown dtype, or names a file outside its folder.")
    return manifest


@dataclass(frozen=True)
class Shard:
    path: Path
    tokens: int
    dtype: np.dtype[Any]
    origin: str  # This seeds every checksum, so a shard from another corpus or tokenizer fails the check.

    @classmethod
    def of(cls, folder: Path, manifest: Manifest, name: str) -> "Shard":
        origin = f"{manifest['survey']['digest']} {manifest['tokenizer_digest']} {name}"
        return cls(folder / name, manifest["tokens"].get(name, 0), np.dtype(manifest["dtype"]), origin)

    @property
    def blocks(self) -> int:
        return math.ceil(self.tokens / BLOCK)

    def _checksum(self, block: int, content: bytes) -> bytes:
        return zlib.crc32(content, zlib.crc32(f"{self.origin} {block}".encode())).to_bytes(_CHECKSUM_BYTES, "little")

    def _damage(self, cause: str) -> ValueError:
        return ValueError(
            f"{self.path} is damaged, or is from another corpus or tokenizer: {cause}. "
            "Run the same mhc tokenize command again to rewrite it."
        )

    def write(self, blocks: Iterable[Tokens]) -> int:
        """Writes a shard atomically, and returns its number of tokens."""
        count = 0
        with writing_atomically(self.path) as file:
            for block, tokens in enumerate(blocks):
                content = tokens.astype(self.dtype).tobytes()
                file.write(content + self._checksum(block, content))
                count += len(tokens)
        return count

    def read_blocks(self, blocks: range) -> Iterator[Tokens]:
        stride = BLOCK * self.dtype.itemsize + _CHECKSUM_BYTES
        with self.path.open("rb") as file:
            for block in blocks:
                file.seek(block * stride)
                stored = file.read(stride)
                if stored[-_CHECKSUM_BYTES:] != self._checksum(block, content := stored[:-_CHECKSUM_BYTES]):
                    raise self._damage(f"block {block:,} fails its checksum")
                yield np.frombuffer(content, self.dtype).astype(np.int32)

    def check(self, every: int = 1) -> None:
        """Checks a shard's size, and the checksum of one block in `every`."""
        expected = self.tokens * self.dtype.itemsize + self.blocks * _CHECKSUM_BYTES
        if not self.path.is_file():
            raise self._damage("it is missing")
        if (size := self.path.stat().st_size) != expected:
            raise self._damage(f"it has {size:,} bytes, and should have {expected:,}")
        for _ in self.read_blocks(range(0, self.blocks, every)):
            pass


class ShardRows:
    """The tokens of several shards, end to end, as rows of one length. A last, partial row is dropped."""

    def __init__(self, shards: list[Shard], length: int) -> None:
        self._shards, self._length = shards, length
        self._starts = list(itertools.accumulate((shard.tokens for shard in shards), initial=0))
        self.tokens = self._starts[-1]

    def __len__(self) -> int:
        return self.tokens // self._length

    def __getitem__(self, index: int) -> dict[str, Tokens]:
        place, parts = index * self._length, []
        end = min(place + self._length, self.tokens)
        while place < end:
            number = bisect.bisect_right(self._starts, place) - 1
            shard, start = self._shards[number], place - self._starts[number]
            stop = min(shard.tokens, start + end - place)
            blocks = list(shard.read_blocks(range(start // BLOCK, math.ceil(stop / BLOCK))))
            parts.append(np.concatenate(blocks)[start % BLOCK :][: stop - start])
            place += stop - start
        return {"input_ids": np.concatenate(parts)}


def open_shards(folder: Path) -> tuple[Manifest, list[Shard]]:
    """Opens the shards, with the held-out one last. In a large corpus, an even sample of the blocks is checked now."""
    if not (manifest := read_manifest(folder))["finished"]:
        raise ValueError(f"{folder} is not finished. Run the same mhc tokenize command again to finish it.")
    names = [*(name for name in manifest["tokens"] if name != HELD_OUT), HELD_OUT]
    shards = [Shard.of(folder, manifest, name) for name in names]
    every = math.ceil(sum(shard.blocks for shard in shards) / _BLOCKS_CHECKED_AT_START)
    for shard in shards:
        shard.check(max(1, every))
    return manifest, shards


def is_tokenizer_of(manifest: Manifest, tokenizer: PreTrainedTokenizerBase) -> bool:
    found = tokenizer_digest(tokenizer), opening_tokens(tokenizer)
    return found == (manifest["tokenizer_digest"], manifest["opening"])


def replaced_tokenizer(folder: Path) -> ValueError:
    return ValueError(
        f"The tokenizer in {folder} (tokenizer.json and related files) is not the one that its shards were made with. "
        "Restore the original, or run mhc tokenize again into another folder."
    )


def repeated_token_notes(manifest: Manifest, first: Shard) -> list[str]:
    """Tells the user if the first document has its BOS token twice."""
    twice, start = manifest["opening"] * 2, next(first.read_blocks(range(min(1, first.blocks))), np.empty(0))
    if not twice or start[: len(twice)].tolist() != twice:
        return []
    return ["Its first document has the BOS token twice. To fix that, run mhc tokenize again into another folder."]


def decoded_documents(folder: Path) -> Iterator[str]:
    """Yields the documents as text, without the special tokens that packing put around them."""
    (manifest, shards), tokenizer = open_shards(folder), load_tokenizer(str(folder))
    if not is_tokenizer_of(manifest, tokenizer):
        raise replaced_tokenizer(folder)
    opening, next_turn = manifest["opening"], next_turn_tokens(tokenizer)
    for shard in shards:
        blocks = (block.tolist() for block in shard.read_blocks(range(shard.blocks)))
        for ids in split_documents(blocks, tokenizer.eos_token_id, opening, next_turn):
            yield str(tokenizer.decode(without_opening(ids[:-1], opening), clean_up_tokenization_spaces=False))
