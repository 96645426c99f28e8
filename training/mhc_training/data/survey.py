"""One pass over a corpus: checks every record, counts, identifies the text, and picks what to hold out.

A document is known by the hash of its text. So all its copies fall on the same side, and neither the seed nor the
order of the files changes what is held out.
"""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from tqdm import tqdm

from .readers.conversations import Conversation, Document, conversations_in, text_of
from .readers.reading import ReadingError
from .sources import Source

HELD_OUT_SHARE = 0.05
MAX_HELD_OUT = 2_000_000  # Characters.
STREAM_HEAD = 20_000_000  # Only this many characters are surveyed at the start of a streamed dataset.
_CANDIDATES = 50_000
_Document = TypeVar("_Document", bound=Document)
_END_TOKEN = re.compile(r"<(\|(end_?of_?text|im_end|eot_id)\||/s|eos|\uff5cend\u2581of\u2581sentence\uff5c)>")


@dataclass
class Survey:
    documents: int = 0
    empty: int = 0
    characters: int = 0
    digest: str = ""  # A hash of the documents in order, independent of their file format.
    # Maps a document's key to the offset where its held-out part starts.
    held_out: dict[str, int] = field(default_factory=dict)
    is_partial: bool = False
    has_conversations: bool = False
    notes: list[str] = field(default_factory=list)

    def split(self, document: str) -> tuple[str, str]:
        """Returns the part to train on and the part that is held out. For most documents one of them is empty."""
        start = self.held_out.get(_key(document), len(document))
        return document[:start], document[start:]

    def training_text(self, documents: Iterable[str]) -> Iterator[str]:
        return (part for document in documents if (part := self.split(document)[0]).strip())

    def held_out_text(self, documents: Iterable[str]) -> Iterator[str]:
        return (document[start:] for document, start in self._held_out_among(documents))

    def training_conversations(self, documents: Iterable[Document]) -> Iterator[Conversation]:
        return (each for each in conversations_in(documents) if _key(each.text) not in self.held_out)

    def held_out_conversations(self, documents: Iterable[Document]) -> Iterator[Conversation]:
        return (conversation for conversation, _ in self._held_out_among(conversations_in(documents)))

    def _held_out_among(self, documents: Iterable[_Document]) -> Iterator[tuple[_Document, int]]:
        """Yields each held-out document once, with the place where its held-out part starts."""
        waiting = dict(self.held_out)
        for document in documents:
            if (start := waiting.pop(_key(text_of(document)), None)) is not None:
                yield document, start
            if not waiting:
                return

    def describe(self) -> list[str]:
        noun = "conversations" if self.has_conversations else "documents"
        whole = sum(start == 0 for start in self.held_out.values())
        held_out = [f"{whole:,} whole"] * (whole > 0) + ["the end of one"] * (whole < len(self.held_out))
        counts = f"{self.documents:,} {noun}, {self.characters:,} characters, {self.empty:,} empty {noun} skipped" + (
            " (in the start of the stream)" if self.is_partial else ""
        )
        return [counts, f"{noun.capitalize()} held out: {' and '.join(held_out) or 'none'}", *self.notes]


@dataclass
class _Candidate:
    length: int
    copies: int = 1


def _key(document: str) -> str:
    return hashlib.blake2b(document.encode(), digest_size=12).hexdigest()


def progress(documents: Iterable[_Document], task: str, characters: int | None = None) -> Iterator[_Document]:
    with tqdm(
        desc=task, total=characters, unit=" characters", unit_scale=True, leave=False, delay=0.5, disable=None
    ) as bar:
        for document in documents:
            yield document
            bar.update(len(text_of(document)))


def survey(source: Source) -> Survey:
    result, digest = Survey(), hashlib.sha256()
    # Keeping the documents with the lowest hashes gives a uniform sample of bounded size.
    candidates: dict[str, _Candidate] = {}
    highest_first: list[tuple[int, str]] = []
    spelled = Counter[str]()
    for item in progress(source.read(), "Reading"):
        if not (document := text_of(item)).strip():
            result.empty += 1
            continue
        if result.documents and result.has_conversations == isinstance(item, str):
            raise ReadingError(f"{source.name} has both text and conversations. A run trains on one of the two.")
        result.has_conversations = not isinstance(item, str)
        key = _key(document)
        digest.update(key.encode())
        result.documents += 1
        result.characters += len(document)
        if not (result.has_conversations or source.parses_special_tokens) and (token := _END_TOKEN.search(document)):
            spelled[token[0]] += 1
        if key in candidates:
            candidates[key].copies += 1
        else:
            candidates[key] = _Candidate(len(document))
            heapq.heappush(highest_first, (-int(key, 16), key))
            if len(candidates) > _CANDIDATES:
                del candidates[heapq.heappop(highest_first)[1]]
        if source.is_streamed and result.characters >= STREAM_HEAD:
            result.is_partial = True
            break
    if not result.documents:
        raise ValueError(f"{source.name} has no text ({result.empty:,} empty documents).")

    result.digest, result.notes = digest.hexdigest(), list(source.notes)
    result.notes += [
        f"{count:,} documents spell out {token}, which is read as text. If it separates or ends documents, pass "
        "--special-tokens parse."
        for token, count in spelled.most_common(1)
    ]
    budget = min(MAX_HELD_OUT, int(HELD_OUT_SHARE * result.characters))
    result.held_out = (_choose_whole if result.has_conversations else _choose_held_out)(candidates, budget)
    return result


def _choose_held_out(candidates: dict[str, _Candidate], budget: int) -> dict[str, int]:
    """Picks whole documents that fit the budget. If those fill under half of it, it adds the end of a longer one."""
    chosen, left, too_long = {}, budget, None
    for key, candidate in sorted(candidates.items()):
        if (cost := candidate.length * candidate.copies) <= left:
            chosen[key], left = 0, left - cost
        elif too_long is None:
            too_long = key
    if too_long is not None and (2 * left > budget or not chosen):
        candidate = candidates[too_long]
        chosen[too_long] = candidate.length - max(1, left // candidate.copies)
    return chosen


def _choose_whole(candidates: dict[str, _Candidate], budget: int) -> dict[str, int]:
    """Picks whole conversations. If none fits the budget, one is still held out, unless it is the only one."""
    chosen = _choose_held_out(candidates, budget)
    whole: dict[str, int] = {key: start for key, start in chosen.items() if not start}
    return whole or dict.fromkeys(chosen if len(candidates) > 1 else (), 0)
