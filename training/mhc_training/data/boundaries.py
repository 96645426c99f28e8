"""Finds where documents start among packed tokens. In a chat, the end-of-text token may also end each turn."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.special_tokens import opening_tokens, special_tokens

_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant") * 2]


def next_turn_tokens(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns what follows an end-of-text token within a chat, up to the next turn's special token.

    In ChatML that is a line break and `<|im_start|>`. It is empty if a new document could start in the same way.
    """
    if not tokenizer.chat_template:
        return []
    try:
        chat = tokenizer.apply_chat_template(_CHAT, tokenize=False)
    except TemplateError:
        return []
    ids, end = tokenizer(chat, add_special_tokens=False).input_ids, tokenizer.eos_token_id
    following, special = ids[ids.index(end) + 1 :] if end in ids else [], special_tokens(tokenizer)
    size = next((place + 1 for place, token in enumerate(following) if token in special), 0)
    next_turn = list(following[:size])
    return [] if next_turn[:1] in (ids[:1], opening_tokens(tokenizer)[:1]) or end in next_turn else next_turn


def document_starts(ids: Tensor, end: int, opening: Sequence[int], next_turn: Sequence[int] = ()) -> Tensor:
    """Marks each token that starts a document, in rows of `[batch, length]`. A row's first token is never marked."""
    starts = (ids == end).roll(1, dims=1)
    starts[:, 0] = False
    if opening:  # The BOS token may also be the end-of-text token, and the text after a BOS is not a new document.
        starts &= ids == opening[0]
    if next_turn:
        ahead = torch.nn.functional.pad(ids, (0, len(next_turn) - 1), value=-1).unfold(1, len(next_turn), 1)
        # After the last turn, the document's own end takes the place of the next turn's token.
        is_last = ahead[..., -1].eq(end) & (len(next_turn) > 1)
        has_gap = ahead[..., :-1].eq(ids.new_tensor(next_turn[:-1])).all(-1)
        starts &= ~(has_gap & (ahead[..., -1].eq(next_turn[-1]) | is_last))
    return starts


def split_documents(
    blocks: Iterable[list[int]], end: int, opening: Sequence[int], next_turn: Sequence[int]
) -> Iterator[list[int]]:
    """Cuts a stream of packed tokens into its documents, each still with its opening and its end."""
    tokens: list[int] = []
    checked = 0  # All document starts before this index have been found.
    for block in blocks:
        tokens += block
        # Whether a token starts a document depends on the one before it, and on those of a next turn after it.
        window = max(0, checked - 1)
        marks = document_starts(torch.tensor([tokens[window:]]), end, opening, next_turn)[0]
        checked, start = max(0, len(tokens) - len(next_turn)), 0
        for place in (marks.nonzero().flatten() + window).tolist():
            if place < checked:
                yield tokens[start:place]
                start = place
        del tokens[:start]
        checked -= start
    if tokens:
        places = document_starts(torch.tensor([tokens]), end, opening, next_turn)[0].nonzero().flatten().tolist()
        yield from (tokens[start:stop] for start, stop in zip([0, *places], [*places, None], strict=True))
