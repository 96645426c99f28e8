"""Perplexity and bits per byte, which tell small models apart where the benchmarks cannot."""

import math
from typing import Any

from lm_eval.api.instance import Instance

from .engines.harness import Harness
from .scoring import Entry, Sample

TEXT = "text"  # Its name among the tasks.


def score_text(
    harness: Harness, documents: list[str], parses_special_tokens: bool = False
) -> tuple[Entry, list[Sample]]:
    """Scores each token once, in windows of the model's context. A document starts from the beginning-of-text token."""
    if not (documents := [document for document in documents if document.strip()]):
        raise ValueError("There is no text to score.")
    requests = [
        Instance("loglikelihood_rolling", {}, (document,), 0, metadata=(TEXT, index, 1))
        for index, document in enumerate(documents)
    ]
    # A token that the tokenizer adds by itself is no part of the text, and must not be scored.
    before: Any = harness.add_bos_token, harness.tokenizer.split_special_tokens
    harness.add_bos_token, harness.tokenizer.split_special_tokens = False, not parses_special_tokens
    try:
        likelihoods = harness.loglikelihood_rolling(requests)
        tokens = [len(harness.tok_encode(document)) for document in documents]
    finally:
        harness.add_bos_token, harness.tokenizer.split_special_tokens = before
    if not all(map(math.isfinite, likelihoods)):
        raise FloatingPointError("The model's likelihood of the text is not finite. Try --dtype float32.")

    sizes, bits = [len(document.encode()) for document in documents], [-each / math.log(2) for each in likelihoods]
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
    """With documents as the samples, by the delta method."""
    if (count := len(bits)) < 2:
        return None
    ratio = sum(bits) / sum(sizes)
    squares = sum((each - ratio * size) ** 2 for each, size in zip(bits, sizes, strict=True))
    return math.sqrt(squares * count / (count - 1)) / sum(sizes)
