"""Check a corpus, and show what training would read from it."""

import argparse
import itertools
import json
import re
import sys

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", nargs="*", metavar="D", help=options.DATA_HELP)
    parser.add_argument(
        "--show", type=options.whole, default=0, metavar="N", help="print the first N documents, as JSON strings"
    )
    options.add_reading_flags(parser)


def run(args: argparse.Namespace) -> None:
    from mhc_training.data.survey import survey

    source = options.data_source(vars(args) | {"data": args.data or None})
    print(*survey(source).describe(), sep="\n", file=sys.stderr)
    is_unicode = (sys.stdout.encoding or "").lower().startswith("utf")
    for document in itertools.islice(filter(str.strip, source.documents()), args.show):
        line = json.dumps(document, ensure_ascii=not is_unicode)
        # JSON allows these, but many readers end a line at them and a terminal may obey them.
        print(re.sub("[\x7f-\x9f\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line))
