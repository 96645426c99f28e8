"""Continues one prompt with Transformers' `generate`, and hands over the text as it comes."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import LogitsProcessorList
from transformers.generation.streamers import BaseStreamer

from modeling_mhc.io.devices import attention_for_any_length
from modeling_mhc.io.loading import end_tokens
from modeling_mhc.io.special_tokens import encode_prompt, opening_tokens, special_tokens, tokens_before_a_document
from modeling_mhc.mtp.drafting import check_can_draft

from .reply_text import ReplyText

_MIN_TEMPERATURE = 1e-5  # A lower temperature is greedy in effect, and would overflow the logits.


@dataclass(frozen=True)
class Sampling:
    """The sampling settings, each as in OpenAI's API. With no `max_tokens`, the text may fill the context."""

    max_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: int | None = None
    stop: Sequence[str] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)


class Ending(NamedTuple):
    reason: Literal["stop", "length"]
    tokens: int


class Writer:
    def __init__(self, model: Any, tokenizer: Any, use_mtp: bool = False) -> None:
        if use_mtp:
            check_can_draft(model)
        self.model, self.tokenizer, self._use_mtp = model, tokenizer, use_mtp
        self.context: float = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self._opening, self._special = opening_tokens(tokenizer), special_tokens(tokenizer)

    def prompt(self, text: str) -> list[int]:
        # This rejects a huge prompt without spending time on tokenising it.
        if len(text) > self.context * self._longest_token:
            raise ValueError(
                f"The prompt has {len(text):,} characters, too many for a context of {self.context:,} tokens."
            )
        return self.checked(encode_prompt(self.tokenizer, text, self._opening) if text else [])

    def new_text_prompt(self) -> list[int]:
        return self.checked(tokens_before_a_document(self.tokenizer))

    def chat_prompt(self, messages: list[dict[str, str]], **switches: bool) -> list[int]:
        if not self.tokenizer.chat_template:
            raise ValueError("This model's tokenizer has no chat template, so it only continues a prompt.")
        try:
            text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **switches)
        except TemplateError as error:
            raise ValueError(f"The model's chat template refuses these messages: {error}") from error
        return self.prompt(text)

    def checked(self, prompt: list[int]) -> list[int]:
        if not prompt:
            raise ValueError("The prompt is empty.")
        if len(prompt) >= self.context:
            raise ValueError(f"The prompt has {len(prompt):,} tokens, which fill the context of {self.context:,}.")
        self.check_tokens(prompt, "The prompt")
        return prompt

    def check_tokens(self, ids: Sequence[int], owner: str) -> None:
        size = self.model.config.get_text_config().vocab_size
        if strange := [each for each in ids if not 0 <= each < size]:
            raise ValueError(f"{owner} has token {strange[0]}, but the model's token ids go from 0 to {size - 1}.")

    def write(
        self,
        prompt: list[int],
        sampling: Sampling,
        emit: Callable[[str], object],
        continues: bool,
        is_cancelled: Callable[[], bool] = bool,
    ) -> Ending:
        """Generates the text. If it `continues` the prompt, the two join up. A reply in a chat is a text of its own."""
        text = ReplyText(self.tokenizer, self._special, prompt if continues else [], sampling.stop, emit)
        reader = _Reader(text, end_tokens(self.model.generation_config), is_cancelled)
        options: dict[str, Any] = {"do_sample": sampling.temperature >= _MIN_TEMPERATURE, "use_mtp": self._use_mtp}
        if options["do_sample"]:  # By default, Transformers would sample among only the 50 likeliest tokens.
            options |= {"temperature": float(sampling.temperature), "top_p": sampling.top_p, "top_k": 0}
        if sampling.frequency_penalty or sampling.presence_penalty or sampling.logit_bias:
            options["logits_processor"] = LogitsProcessorList([_biasing(sampling, len(prompt))])
        torch.seed() if sampling.seed is None else torch.manual_seed(sampling.seed)
        ids = torch.tensor([prompt], device=self.model.device)
        with attention_for_any_length(), suppress(_StopGenerationError):
            self.model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(sampling.max_tokens or math.inf, self.context - len(prompt)),
                streamer=reader,
                use_cache=True,
                **options,
            )
        return Ending("stop" if text.finish() or reader.has_ended else "length", reader.count)


class _StopGenerationError(Exception):
    """Stops `generate`. A stopping criterion would also be shown drafts, and only the last of a pass's tokens."""


class _Reader(BaseStreamer):
    def __init__(self, text: ReplyText, ends: list[int], is_cancelled: Callable[[], bool]) -> None:
        self._text, self._ends, self._is_cancelled = text, ends, is_cancelled
        self.count, self.has_ended, self._has_prompt = 0, False, False

    def put(self, value: Tensor) -> None:
        for token in value.flatten().tolist() if self._has_prompt else ():
            self.count += 1
            self.has_ended = token in self._ends or self._text.add(token)
            if self.has_ended or self._is_cancelled():
                raise _StopGenerationError
        self._has_prompt = True

    def end(self) -> None:
        """Does nothing, since the writer finishes the text."""


def _biasing(sampling: Sampling, start: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns the logits processor for the penalties and biases. The reply begins at `start`."""
    tokens = torch.tensor(list(sampling.logit_bias), dtype=torch.long)
    biases = torch.tensor(list(sampling.logit_bias.values()))

    def biased(ids: Tensor, scores: Tensor) -> Tensor:
        counts = ids[0, start:].bincount(minlength=scores.shape[-1])
        scores = scores - sampling.frequency_penalty * counts - sampling.presence_penalty * (counts > 0)
        scores[0, tokens.to(scores.device)] += biases.to(scores)
        return scores

    return biased
