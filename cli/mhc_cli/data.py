"""Check a corpus, and show what training would read from it."""

import argparse
import itertools
import json
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import options

if TYPE_CHECKING:
    from mhc_training.data.sources import Source

_FINE_TUNING_LENGTH = 1024


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="*", metavar="D", help=options.DATA_HELP)
    show = (
        "print the first N documents as JSON. In a conversation, the part that counts in the loss is labelled as scored"
    )
    add("--show", type=options.whole, default=0, metavar="N", help=show)
    tokenizer = "for conversations: render and check them with this folder's or Hub id's chat template"
    add("--tokenizer", "--model", metavar="T", help=tokenizer)
    length = f"with --tokenizer: count the conversations longer than N tokens (default: {_FINE_TUNING_LENGTH})"
    add("--sequence-length", type=options.length, metavar="N", help=length)
    options.add_reading_flags(parser)


def run(args: argparse.Namespace) -> None:
    from mhc_training.data.readers.conversations import conversations_in
    from mhc_training.data.survey import survey

    if args.sequence_length and not args.tokenizer:
        raise ValueError("--sequence-length does not apply: there is no --tokenizer.")
    source = options.data_source(vars(args) | {"data": args.data or None})
    found = survey(source)
    if args.tokenizer and not found.has_conversations:
        raise ValueError(f"--tokenizer does not apply: {source.name} has text, in which every token is scored.")
    print(*found.describe(), sep="\n", file=sys.stderr)
    if args.tokenizer:
        _show_tokenised(source, found.documents, args)
    elif found.has_conversations:
        _show((each.marked_messages() for each in conversations_in(source.read())), args.show)
    else:
        _show((text for text in source.documents() if text.strip()), args.show)


def _show_tokenised(source: "Source", surveyed: int, args: argparse.Namespace) -> None:
    """Prints the tokenised conversations. For a stream, only the part that was surveyed is checked."""
    from mhc_training.data.chat_format import ChatFormat
    from mhc_training.data.chats import count_chats, marked_pieces
    from mhc_training.data.readers.conversations import conversations_in
    from mhc_training.data.tokenizer import load_training_tokenizer

    tokenizer, length = load_training_tokenizer(args.tokenizer), args.sequence_length or _FINE_TUNING_LENGTH
    chat_format = ChatFormat(tokenizer, length)
    counts = count_chats(itertools.islice(conversations_in(source.read()), surveyed), chat_format)
    print(*counts.describe(length), sep="\n", file=sys.stderr)
    for encoded in chat_format.encode(list(itertools.islice(conversations_in(source.read()), args.show))):
        _show((marked_pieces(tokens, tokenizer) for tokens in encoded.sequences), len(encoded.sequences))


def _show(values: Iterable[object], count: int) -> None:
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    for value in itertools.islice(values, count):
        line = json.dumps(value, ensure_ascii=not is_unicode, default=str)
        # JSON allows these characters unescaped, but many readers end a line at them, and a terminal may obey them.
        print(re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line))
