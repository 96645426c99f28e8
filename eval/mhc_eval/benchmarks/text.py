"""Perplexity and bits per byte, which tell small models apart where the benchmarks cannot."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lm_eval.api.instance import Instance
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.special_tokens import opening_tokens, tokens_before_a_document

from .engines.harness import Harness
from .scoring import Entry, Sample

TEXT = "text"  # The task name under which --text is reported.


class Text(NamedTuple):
    documents: Sequence[str] = ()
    parses_special_tokens: bool = False


def starts_as_in_lm_eval(text: Text, tokenizer: PreTrainedTokenizerBase) -> bool:
    """Returns whether putting the BOS token, or else the end token, before each document gives what training does."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    opening = _spelled_opening(tokenizer, text.parses_special_tokens)
    is_spelled = opening and any(document.startswith(opening) for document in text.documents)
    return tokens_before_a_document(tokenizer) == [start] and not is_spelled


def _spelled_opening(tokenizer: PreTrainedTokenizerBase, parses_special_tokens: bool) -> str:
    return "".join(tokenizer.convert_ids_to_tokens(opening_tokens(tokenizer))) if parses_special_tokens else ""


def score_text(
    harness: Harness, documents: Sequence[str], parses_special_tokens: bool = False
) -> tuple[Entry, list[Sample]]:
    """Scores each token once, in windows of the model's context. An opening, such as BOS, is no part of the text."""
    if not (documents := [document for document in documents if document.strip()]):
        raise ValueError("There is no text to score.")
    requests = [
        Instance("loglikelihood_rolling", {}, (document,), 0, metadata=(TEXT, index, 1))
        for index, document in enumerate(documents)
    ]
    before, harness.tokenizer.split_special_tokens = harness.tokenizer.split_special_tokens, not parses_special_tokens
    try:
        likelihoods = harness.loglikelihood_rolling(requests)
        tokens = [len(harness.document_tokens(document)) for document in documents]
    finally:
        harness.tokenizer.split_special_tokens = before
    if not any(tokens):
        raise ValueError("There is no text to score.")
    if not all(map(math.isfinite, likelihoods)):
        raise FloatingPointError("The model's likelihood of the text is not finite. Try --dtype float32.")

    opening = _spelled_opening(harness.tokenizer, parses_special_tokens)
    sizes = [len(document.removeprefix(opening).encode()) for document in documents]
    bits = [-each / math.log(2) for each in likelihoods]
    bits_per_byte = sum(bits) / sum(sizes)
    entry = {
        "score": bits_per_byte,
        "stderr": _stderr_of_ratio(bits, sizes),
        "in_percent": False,
        "metric": "bits_per_byte",
        "shots": 0,
        "samples": len(documents),
        "bits_per_byte": bits_per_byte,
        "perplexity": 2 ** min(1000, sum(bits) / sum(tokens)),
        "tokens": sum(tokens),
        "bytes": sum(sizes),
    }
    rows = zip(likelihoods, tokens, sizes, strict=True)
    return entry, [{"id": i, "loglikelihood": ll, "tokens": n, "bytes": size} for i, (ll, n, size) in enumerate(rows)]


def _stderr_of_ratio(bits: list[float], sizes: list[int]) -> float | None:
    """Returns the standard error of a ratio by the delta method, with documents as the samples."""
    if (count := len(bits)) < 2:
        return None
    ratio = sum(bits) / sum(sizes)
    squares = sum((each - ratio * size) ** 2 for each, size in zip(bits, sizes, strict=True))
    return math.sqrt(squares * count / (count - 1)) / sum(sizes)
