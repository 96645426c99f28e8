"""Whether an export would give a text other token ids."""

from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer

_SAMPLE_CHARACTERS = 20_000
_AWKWARD_TEXTS = (
    "Caf\u00e9 and cafe\u0301, \ufb01ne \uff21\u00b2",  # Each normal form of Unicode changes it.
    "In 1987, 3.14159 and 1,000,000 were 42nd.",
    "It's THEY'LL __init__",
    " One",
    "  two   three\t\ttabs\n\n\nlines \r\n end  ",
    "\u65e5\u672c\u8a9e \U0001f642",
)


def trial_texts(tokenizer: Any, sample: str) -> Iterator[str]:
    """An added token may take the spaces beside it, or count only as a whole word or in any case."""
    yield from _AWKWARD_TEXTS
    for token in tokenizer.get_added_vocab():
        yield from (f"one{token}two", f"one  {token}  two", f"{token}\n{token.swapcase()}")
    yield from sample[:_SAMPLE_CHARACTERS].splitlines(keepends=True)


def first_difference(tokenizer: Any, exported: Tokenizer, sample: str) -> str | None:
    closing = [tokenizer.eos_token_id] if tokenizer("a").input_ids[-1:] == [tokenizer.eos_token_id] else []
    for text in trial_texts(tokenizer, sample):
        if tokenizer(text, verbose=False).input_ids != exported.encode(text).ids + closing:  # Prompts get no end.
            return f"llama.cpp would give other token ids than this model's tokenizer, as for {text[:80]!a}."
    return None
