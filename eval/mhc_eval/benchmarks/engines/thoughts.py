"""Turns a reasoning model's thinking off, since a task's stop strings and short answers leave no room for it."""

from collections.abc import Iterable

from lm_eval.api.instance import Instance

from modeling_mhc.io.special_tokens import THOUGHT_END, THOUGHT_START

_EMPTY_THOUGHT = f"{THOUGHT_START}\n\n{THOUGHT_END}\n\n"  # Qwen3's template writes this when thinking is off.


def with_thought_closed(prompt: str) -> str:
    """Closes the `<think>` block of a chat template that always opens one and has no switch."""
    stripped = prompt.rstrip()
    return stripped.removesuffix(THOUGHT_START) + _EMPTY_THOUGHT if stripped.endswith(THOUGHT_START) else prompt


def is_thought(answer: str) -> bool:
    return answer.lstrip().startswith(THOUGHT_START)


def add_empty_thought(requests: Iterable[Instance]) -> None:
    """Adds an empty `<think>` block for a model that opens one by itself. The requests are changed in place."""
    for request in requests:
        prompt, *rest = request.args
        if prompt and not prompt.endswith(_EMPTY_THOUGHT):
            request.arguments = (prompt + _EMPTY_THOUGHT, *rest)
