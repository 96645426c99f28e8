"""Loads the user's tokenizer, or trains a byte-level BPE one, which can encode any text."""

import hashlib
import json
from collections.abc import Iterable, Iterator

from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from modeling_mhc.io.loading import load_tokenizer
from modeling_mhc.io.special_tokens import opening_tokens as opening_tokens

from .readers.prose import cut_point

END_OF_TEXT = "<|endoftext|>"
MIN_VOCABULARY = 257  # The bytes and the end-of-text token.
_SAMPLE_PER_TOKEN = 2500  # Characters of training text for each token of the vocabulary.
_PIECE = 1 << 15  # Characters. A tokenizer needs about a hundred times its input's size in memory.


def load_training_tokenizer(name: str) -> PreTrainedTokenizerBase:
    tokenizer = load_tokenizer(name)
    if tokenizer.eos_token_id is None:
        raise ValueError(f"The tokenizer of {name} has no eos_token to end a document with.")
    return tokenizer


def pieces(document: str) -> Iterator[str]:
    start = 0
    while len(document) - start > _PIECE:
        piece = document[start : start + _PIECE]
        cut = cut_point(piece, _PIECE)
        yield piece[:cut]
        start += cut
    yield document[start:]


def train_bpe(documents: Iterable[str], characters: int, vocab_size: int) -> str:
    """Trains a BPE on an even sample, and returns it as JSON.

    It is smaller than `vocab_size` if it runs out of pairs.
    """

    def sample() -> Iterator[str]:
        rate, seen, taken = vocab_size * _SAMPLE_PER_TOKEN / characters, 0, 0
        for piece in (piece for document in documents for piece in pieces(document)):
            if taken <= rate * seen:
                taken += len(piece)
                yield piece
            seen += len(piece)

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(sample(), vocab_size, min_frequency=0, show_progress=False, special_tokens=[END_OF_TEXT])
    return str(bpe.to_str())


def bpe_tokenizer(bpe: str, max_length: int) -> PreTrainedTokenizerFast:
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(bpe),
        bos_token=END_OF_TEXT,
        eos_token=END_OF_TEXT,
        pad_token=END_OF_TEXT,
        model_max_length=max_length,
    )


def tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Returns a hash of all that decides a text's token ids. It stays the same through saving and loading."""
    if tokenizer.is_fast:
        described = json.loads(tokenizer.backend_tokenizer.to_str())
        rules = [described[part] for part in ("normalizer", "pre_tokenizer", "model")]
    else:
        rules = [type(tokenizer).__name__]
    content = [rules, tokenizer.get_vocab(), tokenizer.eos_token_id]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
