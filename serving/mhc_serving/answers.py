"""One request's choices, in the shapes of OpenAI's API: whole, or as a stream of chunks."""

import itertools
import time
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from .generation import Writer
from .protocol import Completion, Request

Json = dict[str, Any]


class Answer:
    """The answer to one request. The constructor refuses a bad request, and `write` then runs the model."""

    def __init__(self, request: Request, writer: Writer) -> None:
        writer.check_tokens(list(request.logit_bias), "logit_bias")
        self._request, self._writer, self._prompts = request, writer, request.prompts(writer)
        self._is_chat, self.is_cancelled = not isinstance(request, Completion), False
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": request.model}

    def write(self, send: Callable[[Json], object]) -> Json:
        """Sends each chunk, and returns the whole."""
        request, choices, written = self._request, [], 0
        for index, (number, draw) in enumerate(itertools.product(range(len(self._prompts)), range(request.n))):
            if self.is_cancelled:
                break
            pieces: list[str] = []
            emit = partial(self._emit, send, pieces, index)
            emit(self._opening(number))
            ending = self._writer.write(
                self._prompts[number], request.sampling(draw), emit, not self._is_chat, lambda: self.is_cancelled
            )
            send(self._chunk(index, {}, ending.reason))
            text, written = "".join(pieces), written + ending.tokens
            content = {"message": {"role": "assistant", "content": text}} if self._is_chat else {"text": text}
            choices.append({"index": index, **content, "logprobs": None, "finish_reason": ending.reason})
        read = sum(map(len, self._prompts))
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        if request.stream_options.include_usage:
            send(self._chunk(0, {}) | {"choices": [], "usage": usage})
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": choices, "usage": usage}

    def _opening(self, number: int) -> str:
        if not (isinstance(self._request, Completion) and self._request.echo):
            return ""
        prompt = self._request.given[number]
        return prompt if isinstance(prompt, str) else str(self._writer.tokenizer.decode(prompt))

    def _emit(self, send: Callable[[Json], object], pieces: list[str], index: int, text: str) -> None:
        send(self._chunk(index, {"content": text} | ({} if pieces else {"role": "assistant"})))
        pieces.append(text)

    def _chunk(self, index: int, delta: Json, reason: str | None = None) -> Json:
        content = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        choice = {"index": index, **content, "logprobs": None, "finish_reason": reason}
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": [choice]}
