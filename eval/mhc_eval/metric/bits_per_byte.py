"""Bits per byte and perplexity as an `evaluate` metric. `evaluate.load` runs a copy, so the imports are absolute."""

from typing import Any

import datasets
import evaluate

from mhc_eval.benchmarks.engines.harness import Harness
from mhc_eval.benchmarks.text import score_text
from modeling_mhc.io.devices import choose_device
from modeling_mhc.io.sources import ModelSource

_INPUTS = """
Args:
    predictions: The documents.
    model: A causal language model, or its folder or Hub id.
    tokenizer: Needed with a model that is already loaded.
    batch_size: Windows in one forward pass.
    max_length: Tokens in a window. The default is the model's context.
Returns:
    bits_per_byte, perplexity (per token), tokens and bytes.
"""


class BitsPerByte(evaluate.Metric):  # type: ignore[misc]
    def _info(self) -> Any:
        return evaluate.MetricInfo(
            description="How well a causal language model predicts a text, in bits per UTF-8 byte and as perplexity.",
            citation="",
            inputs_description=_INPUTS,
            features=datasets.Features(predictions=datasets.Value("string")),
        )

    def _compute(
        self,
        predictions: list[str],
        model: Any,
        tokenizer: Any = None,
        batch_size: int = 1,
        max_length: int | None = None,
    ) -> dict[str, float]:
        if isinstance(model, str):
            model, own_tokenizer = ModelSource.find(model, adapter=None).load(choose_device(), "float32")
            tokenizer = tokenizer or own_tokenizer
        elif tokenizer is None:
            raise ValueError("Pass the model's tokenizer too.")
        was_training = model.training
        try:
            entry, _ = score_text(Harness(model, tokenizer, batch_size, max_length), list(predictions))
        finally:
            model.train(was_training)
        return {key: entry[key] for key in ("bits_per_byte", "perplexity", "tokens", "bytes")}
