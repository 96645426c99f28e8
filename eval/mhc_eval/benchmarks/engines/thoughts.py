"""Has a reasoning model answer at once. A task's stop strings and short answers leave no room for a thought."""

from collections.abc import Iterable

from lm_eval.api.instance import Instance

from modeling_mhc.io.special_tokens import THOUGHT_END, THOUGHT_START

_EMPTY_THOUGHT = f"{THOUGHT_START}\n\n{THOUGHT_END}\n\n"  # As Qwen3's template writes it when thinking is off.


def with_thought_closed(prompt: str) -> str:
    """For a chat template that has no switch, and always opens a thought."""
    stripped = prompt.rstrip()
    return stripped.removesuffix(THOUGHT_START) + _EMPTY_THOUGHT if stripped.endswith(THOUGHT_START) else prompt


def is_thought(answer: str) -> bool:
    return answer.lstrip().startswith(THOUGHT_START)


def add_empty_thought(requests: Iterable[Instance]) -> None:
    """For a model that opens a thought by itself. The requests are changed in place, so that the samples show it."""
    for request in requests:
        prompt, *rest = request.args
        if prompt and not prompt.endswith(_EMPTY_THOUGHT):
            request.arguments = (prompt + _EMPTY_THOUGHT, *rest)
