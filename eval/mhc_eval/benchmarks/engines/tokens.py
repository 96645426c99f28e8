"""lm-eval's Hugging Face model, made to begin and end a text as training does."""

import itertools
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from torch import Tensor
from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.loading import end_tokens
from modeling_mhc.io.special_tokens import (
    encode_prompt,
    opening_tokens,
    special_tokens,
    tokens_before_a_document,
    without_opening,
)


class TrainedTokens(HFLM):  # type: ignore[misc]
    """Gives every text its leading special tokens exactly once, and ends an answer at any end token.

    lm-eval knows only an opening of one BOS token, and gives a document that it scores a second one.
    """

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, **options: Any) -> None:
        # lm-eval would tie the weights again, and so replace a head that differs from the embedding.
        with mock.patch.object(model, "tie_weights", create=True):
            super().__init__(model, tokenizer=tokenizer, backend="causal", **options)
        self.opening, self.end_ids = opening_tokens(tokenizer), end_tokens(model.generation_config, tokenizer)
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens(tokenizer).values(), reverse=True))))

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return encode_prompt(self.tokenizer, string, () if add_special_tokens is False else self.opening)

    def tok_batch_encode(
        self, strings: list[str], left_truncate_len: int | None = None, truncation: bool = False
    ) -> tuple[Tensor, Tensor]:
        rows = [self.tok_encode(string)[-(left_truncate_len or 0) :] for string in strings]
        padded = self.tokenizer.pad({"input_ids": rows}, padding_side="left", return_attention_mask=True, verbose=False)
        padded.convert_to_tensors("pt")
        return padded["input_ids"], padded["attention_mask"]

    def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
        """An answer keeps its special tokens until it has been cut at its stop strings, which may be among them."""
        if skip_special_tokens:
            tokens = list(itertools.takewhile(lambda token: token not in self.end_ids, tokens))
        return str(self.tokenizer.decode(tokens))

    def without_special_tokens(self, answer: str) -> str:
        return self._special.sub("", answer)

    def document_tokens(self, document: str) -> list[int]:
        """Returns the tokens that are scored. Leading special tokens, such as BOS, are context only."""
        return without_opening(self.tok_encode(document), self.opening)

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Scores each token once, in consecutive windows. A document follows what it follows in training."""
        before = tokens_before_a_document(self.tokenizer)
        windows = (
            (index, window)
            for index, request in enumerate(requests)
            for window in self._windows(before, self.document_tokens(request.args[0]))
        )
        size = self._detect_batch_size() if self.batch_size == "auto" else self.batch_size
        totals = [0.0] * len(requests)
        with tqdm(total=len(requests), desc="Scoring documents", disable=disable_tqdm) as bar:
            while batch := list(itertools.islice(windows, size)):
                scored = self._loglikelihood_tokens([(None, *window) for _, window in batch], True, len(batch))
                for (index, _), (likelihood, _) in zip(batch, scored, strict=True):
                    totals[index] += likelihood
                bar.update(batch[-1][0] + 1 - bar.n)
        return totals

    def _windows(self, before: list[int], ids: list[int]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields each window's context, and its tokens to score. The last reaches back to fill the model's context."""
        tokens, start = [*before, *ids], len(before)
        while start < len(tokens):
            stop = min(len(tokens), start + self.max_length if start > len(before) else max(start, self.max_length) + 1)
            yield tokens[max(0, stop - 1 - self.max_length) : start], tokens[start:stop]
            start = stop
