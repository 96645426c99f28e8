"""Checks whether an export would give a text other token ids."""

import json
from collections.abc import Iterator
from typing import Any

from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

LEADING_SPACE = (
    "llama.cpp puts a space before a text that already starts with one, and may put one after an added token, where "
    "this tokenizer does not. A file from llama.cpp's own converter does the same."
)
_SAMPLE_CHARACTERS = 20_000
_AWKWARD_TEXTS = (
    "Caf\u00e9 and cafe\u0301, \ufb01ne \uff21\u00b2",  # Every Unicode normalisation form changes this text.
    "In 1987, 3.14159 and 1,000,000 were 42nd.",
    "It's THEY'LL __init__",
    " One",
    "  two   three\t\ttabs\n\n\nlines \r\n end  ",
    "\u65e5\u672c\u8a9e \U0001f642",
)


def trial_texts(tokenizer: Any, sample: str) -> Iterator[str]:
    """Returns texts that test added tokens, which may take the spaces beside them, or match whole words or any case."""
    yield from _AWKWARD_TEXTS
    for token in tokenizer.get_added_vocab():
        yield from (f"one{token}two", f"one  {token}  two", f"{token}\n{token.swapcase()}")
    yield from sample[:_SAMPLE_CHARACTERS].splitlines(keepends=True)


def with_llama_cpps_spaces(tokenizer: Any) -> PreTrainedTokenizerFast | None:
    """Returns a copy of a tokenizer such as `LlamaTokenizer` that always prepends its space, or None for any other.

    GGUF can only say whether a space is prepended, so no file could avoid this difference.
    """
    backend = tokenizer.backend_tokenizer
    step = backend.pre_tokenizer
    if not isinstance(step, pre_tokenizers.Metaspace) or step.prepend_scheme == "never" or backend.normalizer:
        return None
    described = json.loads(backend.to_str())
    described["pre_tokenizer"]["prepend_scheme"] = "never"
    for token in described["added_tokens"]:
        token["normalized"] = False  # Otherwise the new normalizer would prepend a space to the token itself.
    spaced = Tokenizer.from_str(json.dumps(described))
    spaced.normalizer = normalizers.Prepend(step.replacement)
    return PreTrainedTokenizerFast(tokenizer_object=spaced, eos_token=tokenizer.eos_token)


def first_difference(tokenizer: Any, exported: Tokenizer, sample: str) -> str | None:
    closing = [tokenizer.eos_token_id] if tokenizer("a").input_ids[-1:] == [tokenizer.eos_token_id] else []
    for text in trial_texts(tokenizer, sample):
        # The export never appends the end token, so it is added here for the comparison.
        if tokenizer(text, verbose=False).input_ids != exported.encode(text).ids + closing:
            return f"llama.cpp would give other token ids than this model's tokenizer, for example for {text[:80]!a}."
    return None
