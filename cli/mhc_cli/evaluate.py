"""Score models on the paper's eight benchmarks, on other lm-eval tasks, or on a text."""

import argparse
import logging
from functools import partial
from pathlib import Path

from . import options

_EIGHT = "bbh, drop, gsm8k, hellaswag, math, mmlu, piqa, triviaqa"


def _batch_size(text: str) -> int | str:
    return text if text == "auto" else options.count(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a folder or a Hub id, of any causal language model")
    add("--output-dir", type=Path, required=True, metavar="O", help="for results.json, results.md and samples/")
    add(
        "--tasks",
        type=options.names,
        action=options.Repeatable,
        metavar="T,...",
        help=f"any of {_EIGHT} (default: all), or other lm-eval tasks",
    )
    add(
        "--text",
        action=options.Repeatable,
        metavar="FILE",
        help="perplexity and bits per byte on this text; alone, unless --tasks is given",
    )
    add("--data-dir", type=Path, metavar="D", help="read each dataset from D/OWNER/NAME, and not from the Hub")
    add("--limit", type=options.count, metavar="N", help="only the first N samples of each subtask")
    add("--batch-size", type=_batch_size, default=1, metavar="B", help="a number, or auto (default: 1)")
    add("--max-length", type=options.length, metavar="N", help="tokens of context (default: the model's)")
    options.add_device_flags(parser)
    add("--peft", metavar="ADAPTER", help="a PEFT adapter for each MODEL")
    add("--apply-chat-template", action="store_true", help="put the tasks' prompts to the model as a chat")
    add("--overwrite", action="store_true", help="score again what O already holds")
    options.add_reading_flags(parser, usual_split="test")


def _documents(args: argparse.Namespace) -> list[str]:
    source = options.data_source(vars(args) | {"data": args.text}, args.output_dir, usual_split="test")
    if not (documents := list(filter(str.strip, source.documents()))):
        raise ValueError(f"{source.name} has no text.")
    for note in source.notes:
        logging.getLogger("mhc_eval").info(note)
    return documents


def run(args: argparse.Namespace) -> None:
    reading = ("text_field", "encoding", "quoting", "special_tokens", "split", "subset")
    if args.text is None and (unused := [name for name in reading if getattr(args, name)]):
        raise ValueError(f"--{unused[0].replace('_', '-')} does not apply: there is no --text.")
    if args.apply_chat_template and args.text is not None and not args.tasks:
        raise ValueError("--apply-chat-template is for --tasks. --text is scored as it stands.")

    from mhc_eval.benchmarks.run import Request, run_evaluation

    for name in ("lm_eval", "transformers.tokenization_utils_base"):  # They warn of long prompts, which we count.
        logging.getLogger(name).setLevel(logging.ERROR)
    request = Request(
        models=list(dict.fromkeys(args.models)),
        tasks=args.tasks or ([] if args.text is not None else ["mhc_paper"]),
        output_dir=args.output_dir.expanduser(),
        read_documents=list if args.text is None else partial(_documents, args),
        parses_special_tokens=args.special_tokens == "parse",
        is_chat=args.apply_chat_template,
        adapter=args.peft,
        data_dir=args.data_dir,
        limit=args.limit,
        batch_size=args.batch_size,
        max_length=args.max_length,
        device=args.device,
        dtype=args.dtype,
        overwrite=args.overwrite,
    )
    if table := run_evaluation(request):
        print(table, end="")
