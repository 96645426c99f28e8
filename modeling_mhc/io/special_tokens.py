"""Defines how a text begins and how thinking is marked, so that training, evaluation and serving all agree."""

from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

THOUGHT_START, THOUGHT_END = "<think>", "</think>"


def opening_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns what the tokenizer puts before each text by itself, such as a BOS token."""
    full, bare = (tokenizer("a", add_special_tokens=adds).input_ids for adds in (True, False))
    return list(full[: next(start for start in range(len(full)) if full[start:][: len(bare)] == bare)])


def without_opening(ids: list[int], opening: Sequence[int]) -> list[int]:
    """Drops the opening from a text that spells it out, as a rendered chat does."""
    start, size = 0, len(opening)
    while size and ids[start : start + size] == list(opening):
        start += size
    return ids[start:]


def encode_prompt(tokenizer: PreTrainedTokenizerBase, text: str, opening: Sequence[int]) -> list[int]:
    """Returns the text's tokens with the opening once, whether or not it spells that out, and with no end token."""
    ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    return [*opening, *without_opening(ids, opening)]


def tokens_before_a_document(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns what a document follows in training: the opening, or else the end of the document before it."""
    others = [token for token in (tokenizer.eos_token_id, tokenizer.bos_token_id) if token is not None]
    return opening_tokens(tokenizer) or others[:1]


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Returns all that decoding can skip. `all_special_tokens` has only those with a role, such as the end token."""
    added = {token: str(each) for token, each in tokenizer.added_tokens_decoder.items() if each.special}
    return added | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))
