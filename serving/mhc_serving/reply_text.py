"""Turns a reply's tokens into text as they come, and ends it at a stop string."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from modeling_mhc.io.special_tokens import THOUGHT_END, THOUGHT_START

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_SURROGATES = range(0xD800, 0xE000)  # Decoded text never contains a surrogate, so each can stand for a special token.


class ReplyText:
    """Holds back the first bytes of a character, and what may be the start of a stop string.

    Special tokens are left out of the text, but a stop string may contain them. The tags of a thought always stay:
    without them, neither a client nor the next turn's chat template could tell the thought from the answer.
    """

    def __init__(
        self,
        tokenizer: Any,
        special: Mapping[int, str],
        before: list[int],
        stops: Sequence[str],
        emit: Callable[[str], object],
    ) -> None:
        self._decode = partial(tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        tags = {token: text for token, text in special.items() if text in (THOUGHT_START, THOUGHT_END)}
        named = [token for token, text in special.items() if token not in tags and any(text in stop for stop in stops)]
        marks = dict(zip(named, map(chr, _SURROGATES), strict=False))
        self._stand_ins, self._unmarking = tags | marks, dict.fromkeys(map(ord, marks.values()))
        # Keep the plain stop strings too, since a model may spell out a special token with ordinary tokens.
        self._stops = {*stops, *_marked(stops, {special[token]: mark for token, mark in marks.items()})}
        self._emit = emit
        # New tokens are decoded after the previous ones, since SentencePiece drops a text's leading space.
        self._last, self._waiting, self._held = before, list[int](), ""
        self._has_stopped = False

    def add(self, token: int) -> bool:
        """Adds to the reply, and returns whether a stop string has come."""
        if token in self._stand_ins:
            self._take(self._decode_waiting(), self._stand_ins[token])
            return self._has_stopped
        self._waiting.append(token)
        if (new := self._decode_waiting()) and not new.endswith(_UNFINISHED):
            self._take(new)
        return self._has_stopped

    def finish(self) -> bool:
        if not self._has_stopped:
            self._release(self._decode_waiting(), is_last=True)
        return self._has_stopped

    def _take(self, decoded: str, stand_in: str = "") -> None:
        if decoded:
            self._last, self._waiting = self._waiting, []
        self._release(decoded + stand_in, is_last=False)

    def _decode_waiting(self) -> str:
        known, whole = self._decode(self._last), self._decode(self._last + self._waiting)
        # A stray byte can garble the previous character too. In that case, decode the new tokens alone.
        return str(whole[len(known) :] if whole.startswith(known) else self._decode(self._waiting))

    def _release(self, new: str, is_last: bool) -> None:
        text = self._held + new
        starts = [text.index(stop) for stop in self._stops if stop in text]
        self._has_stopped = bool(starts)
        if starts or is_last:
            end = min(starts, default=len(text))
        else:
            open_starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
            end = next(open_starts, len(text))
        self._held = text[end:]
        if ready := text[:end].translate(self._unmarking):
            self._emit(ready)


def _marked(stops: Sequence[str], marks: Mapping[str, str]) -> list[str]:
    """Returns the stop strings with a mark in place of each special token. As in a tokenizer, the longest one wins."""
    if not marks:
        return []
    pattern = re.compile("|".join(map(re.escape, sorted(marks, key=len, reverse=True))))
    return [pattern.sub(lambda match: marks[match[0]], stop) for stop in stops]
