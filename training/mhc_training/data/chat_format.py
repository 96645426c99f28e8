"""Renders conversations with a tokenizer's own chat template, and finds the assistant's replies in the text.

A reply is what the template adds to the generation prompt, so the template needs no generation marks. Each reply is
trained after the very prompt that the model will get when it is used. Most templates only append, and a conversation is
then one sequence. Where a template rewrites earlier turns, as Qwen3's drops their thoughts, a new sequence begins.
"""

import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jinja2 import TemplateError

from modeling_mhc.io.special_tokens import THOUGHT_END, THOUGHT_START, opening_tokens, without_opening
from modeling_mhc.io.storage import fingerprint

from .readers.conversations import Conversation, Message
from .readers.reading import ReadingError
from .sequences import Tokens

_QUESTION: Message = {"role": "user", "content": "Question"}
_ANSWER: Message = {"role": "assistant", "content": "Answer"}
_MAX_CHARACTERS_PER_TOKEN = 8  # A prompt longer than this many characters times the sequence length is unlikely to fit.


@dataclass
class _Rendered:
    """The text of one sequence."""

    text: str
    replies: list[tuple[int, int]] = field(default_factory=list)  # Each reply's start and stop, in characters.


@dataclass
class Encoded:
    """One conversation's sequences. A token that the loss leaves out is stored as `~id`."""

    sequences: list[Tokens]
    is_cut: bool


class ChatFormat:
    """Turns conversations into sequences of at most `length` tokens."""

    def __init__(self, tokenizer: Any, length: int) -> None:
        if not tokenizer.is_fast:
            raise ValueError(
                f"Conversations need a fast tokenizer, to find the replies; got {type(tokenizer).__name__}."
            )
        self._tokenizer, self._length, self._opening = tokenizer, length, opening_tokens(tokenizer)
        self._added_tokens = [token for token in tokenizer.get_added_vocab() if token.strip()]
        self._own_end: str | None = None  # The token with which the template ends a reply.
        # If the template has no end token, this maps the next message's role to the token that ends a reply.
        self._missing_ends: dict[str, str] = {}
        if tokenizer.chat_template:
            self._find_end_tokens()

    @property
    def digest(self) -> str:
        """A hash of the chat template. Named templates are sorted, since saving may reorder them."""
        return fingerprint(
            [], json.dumps([self._tokenizer.chat_template, self._tokenizer.special_tokens_map], sort_keys=True)
        )

    @property
    def end_token_ids(self) -> list[int]:
        """The tokens that end a reply, at which generation must stop."""
        tokens = filter(None, [self._own_end, *self._missing_ends.values()])
        return list(map(self._tokenizer.convert_tokens_to_ids, tokens))

    def _find_end_tokens(self) -> None:
        """Finds the tokens that end a reply.

        In GLM's template that is the start of the next turn, and a few have none.
        """
        try:
            ending = self._text_after_answer()
        except TemplateError as error:
            raise ValueError(f"The tokenizer's chat template fails on a plain conversation: {error}") from error
        # Prefer the tokenizer's EOS, or else take the last token. An earlier one may also end each thinking block, as
        # it does in Inkling's template.
        tokens = self._added_tokens_in(ending)
        self._own_end = (
            self._tokenizer.eos_token if self._tokenizer.eos_token in tokens else next(reversed(tokens), None)
        )
        for role in () if self._own_end else ("user", "tool"):
            try:
                following = self._text_after_answer({"role": role, "content": "Next"}).partition("Next")[0]
            except TemplateError:
                following = ""
            self._missing_ends[role] = next(iter(self._added_tokens_in(following)), self._tokenizer.eos_token)

    def _text_after_answer(self, *following: Message) -> str:
        _, answer, rest = self._render([_QUESTION, _ANSWER, *following], {}).rpartition(_ANSWER["content"])
        if not answer:
            raise TemplateError("it leaves out the text of a reply.")
        return rest

    def _added_tokens_in(self, text: str) -> list[str]:
        return sorted((token for token in self._added_tokens if token in text), key=text.index)

    def _render(self, messages: list[Message], options: dict[str, Any], is_prompt: bool = False) -> str:
        return str(
            self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_prompt, **options)
        )

    def encode(self, conversations: Sequence[Conversation]) -> Iterator[Encoded]:
        """Tokenises a batch. A sequence is cut at its end, and is dropped if none of a reply is left."""
        rendered = list(map(self._sequences_of, conversations))
        texts = [each.text for sequences, _ in rendered for each in sequences]
        options = {"add_special_tokens": False, "split_special_tokens": False, "return_attention_mask": False}
        encodings = iter(self._tokenizer(texts, **options, verbose=False).encodings if texts else ())
        for sequences, stopped_early in rendered:
            whole = [self._marked(next(encodings), each.replies) for each in sequences]
            kept = [tokens[: self._length] for tokens in whole if (tokens[1 : self._length] >= 0).any()]
            yield Encoded(kept, stopped_early or any(len(tokens) > self._length for tokens in whole))

    def _marked(self, encoding: Any, replies: list[tuple[int, int]]) -> Tokens:
        ids = without_opening(encoding.ids, self._opening)
        starts, stops = np.array(encoding.offsets[len(encoding) - len(ids) :]).reshape(-1, 2).T
        is_scored = np.zeros(len(ids), dtype=bool)
        for start, stop in replies:
            is_scored |= (stops > start) & (starts < stop)
        tokens = np.array(ids, np.int32)
        return np.concatenate([~np.array(self._opening, np.int32), np.where(is_scored, tokens, ~tokens)])

    def _sequences_of(self, conversation: Conversation) -> tuple[list[_Rendered], bool]:
        """Returns the texts, and whether later replies were left out because their prompts alone are too long."""
        sequences: list[_Rendered] = []
        for index in conversation.replies:
            try:
                prompt, reply = self._prompt_and_reply(conversation, index)
            except (TemplateError, TypeError, ValueError) as error:
                raise ReadingError(f"{conversation.place}: {self._describe_failure(error, index)}") from None
            # Stopping here keeps the time for a very long conversation from growing with the square of its turns.
            if len(prompt) > _MAX_CHARACTERS_PER_TOKEN * self._length and self._count_tokens(prompt) >= self._length:
                return sequences, True
            if not (sequences and prompt.startswith(sequences[-1].text)):
                sequences.append(_Rendered(""))
            sequences[-1].text = prompt + reply
            sequences[-1].replies.append((len(prompt), len(prompt) + len(reply)))
        return sequences, False

    def _describe_failure(self, error: Exception, index: int) -> str:
        if not self._tokenizer.chat_template:
            return "this is a conversation, but the tokenizer has no chat template. Pass a --tokenizer that has one."
        return f"the chat template cannot render the conversation up to message {index + 1}: {error}"

    def _count_tokens(self, text: str) -> int:
        return len(self._tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False).input_ids)

    def _prompt_and_reply(self, conversation: Conversation, index: int) -> tuple[str, str]:
        *history, message = conversation.messages[: index + 1]
        options = conversation.template_options
        if conversation.is_plain_pair and not self._tokenizer.chat_template:
            return history[0]["content"], message["content"] + self._tokenizer.eos_token
        if (parts := self._split_at_reply(history, message, options)) is None:
            # Mistral's template moves the system prompt once a reply follows. So the reply is rendered on its own.
            alone = self._split_at_reply([_QUESTION], message, options)
            if alone is None:
                raise ValueError("the text that it renders with a reply does not start with that reply's prompt.")
            parts = self._render(history, options, is_prompt=True), alone[1]
        prompt, reply = parts
        _check_nothing_dropped(message, reply)
        if self._own_end and (rest := reply.rpartition(self._own_end)[2]) != reply:
            reply = reply.removesuffix(rest.lstrip())  # A few templates always open the next turn.
        return prompt, reply + self._missing_ends.get("tool" if message.get("tool_calls") else "user", "")

    def _split_at_reply(
        self, history: list[Message], message: Message, options: dict[str, Any]
    ) -> tuple[str, str] | None:
        """Returns the text up to the reply, and the reply. It returns None if the reply changes the turns before it."""
        prompt, whole = self._render(history, options, is_prompt=True), self._render([*history, message], options)
        if whole.startswith(prompt):
            return prompt, whole[len(prompt) :]
        # The generation prompt may open a thinking block that a finished reply lacks.
        shared = _common_start(prompt, whole)
        if len(shared) < len(_common_start(prompt, self._render(history, options))):
            return None
        return shared, whole[len(shared) :]


def _common_start(one: str, other: str) -> str:
    return os.path.commonprefix([one, other])  # noqa: RUF071  These are not paths.


def _check_nothing_dropped(message: Message, reply: str) -> None:
    """Refuses a template that leaves out a reply's thought or its tool calls, which would silently go untrained."""
    if THOUGHT_END in message["content"]:
        parts = re.split(f"{THOUGHT_START}|{THOUGHT_END}", message["content"])
        if not all(part.strip() in reply for part in parts):
            raise ValueError("it drops the reply's thought. Remove the thoughts, or use a template that keeps them.")
    for call in message.get("tool_calls") or ():
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or str(function.get("name")) not in reply:
            raise ValueError("it drops the reply's tool call. Use a template that has tool calls.")
