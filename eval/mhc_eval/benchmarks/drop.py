"""Converts DROP's answers to text and back. The scoring itself is lm-eval's."""

import re
from typing import Any

from lm_eval.tasks.drop.utils import process_results

_SEPARATOR = ";"  # A comma would not do, since answers often contain one.
_DECIMAL = re.compile(r"(?<!\S)[^\w\s.-]*(-?\d[\d,]*\.\d+)[^\w\s]*(?!\S)")


def answer_text(doc: dict[str, Any]) -> str:
    return f"{_SEPARATOR} ".join(doc["answers"][0])


def score(doc: dict[str, Any], results: list[str]) -> dict[str, float]:
    gold = {"answers": [[_bare_decimals(span) for span in spans] for spans in doc["answers"]]}
    answer = _bare_decimals(results[0])
    spans = [span for span in answer.split(_SEPARATOR) if span.strip()]
    # The whole answer is also tried as one span, since a span may contain the separator.
    scores = [process_results(gold, prediction) for prediction in (spans or [answer], [answer])]
    return {metric: float(max(each[metric] for each in scores)) for metric in ("em", "f1")}


def _bare_decimals(text: str) -> str:
    """Removes the symbols around decimals.

    Otherwise lm-eval strips all punctuation, and reads "2.5%" or "2.5." as 25.
    """
    return _DECIMAL.sub(lambda match: match[1].replace(",", ""), text.replace(_SEPARATOR, f" {_SEPARATOR} "))
