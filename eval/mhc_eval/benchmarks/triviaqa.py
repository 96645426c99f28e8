"""TriviaQA's exact match, as the dataset's own scorer defines it (Joshi et al., arXiv 1705.03551)."""

import re
import string
from typing import Any

_PUNCTUATION = str.maketrans(dict.fromkeys(string.punctuation + "\u2018\u2019\u00b4", " "))


def _words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()


def score(doc: dict[str, Any], results: list[str]) -> dict[str, float]:
    aliases = [*doc["answer"]["aliases"], *doc["answer"].get("normalized_aliases", ())]
    return {"exact_match": float(bool(results[0].strip()) and _words(results[0]) in map(_words, aliases))}
