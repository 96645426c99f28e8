"""Score models on the paper's eight benchmarks, on other lm-eval tasks, or on a text."""

import argparse
import json
import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from . import options

if TYPE_CHECKING:
    from mhc_eval.benchmarks.text import Text

_EIGHT = "bbh, drop, gsm8k, hellaswag, math, mmlu, piqa, triviaqa"
_VLLM_ARGS = '{"tensor_parallel_size": 2}'


def _batch_size(text: str) -> int | str:
    return text if text == "auto" else options.count(text)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"must be a JSON object, such as {_VLLM_ARGS}; got {text!r}")
    return value


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a folder or a Hub id, of any causal language model or an adapter")
    add("--output-dir", type=Path, required=True, metavar="O", help="the folder for the results and samples")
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
        help="measure perplexity and bits per byte on this text; no task then runs, unless --tasks is given",
    )
    add("--data-dir", type=Path, metavar="D", help="read each dataset from D/OWNER/NAME, and not from the Hub")
    add("--limit", type=options.count, metavar="N", help="only the first N samples of each subtask")
    add("--batch-size", type=_batch_size, metavar="B", help="a number, or auto (default: 1)")
    add("--max-length", type=options.length, metavar="N", help="the context length (default: the model's)")
    options.add_device_flags(parser)
    add(
        "--engine",
        choices=("transformers", "vllm"),
        default="transformers",
        help="what runs the models (default: transformers)",
    )
    add("--vllm-args", type=_json_object, metavar="JSON", help=f"arguments of vLLM's LLM, such as '{_VLLM_ARGS}'")
    add("--peft", metavar="ADAPTER", help="a PEFT adapter for each MODEL")
    add("--apply-chat-template", action="store_true", help="format each prompt with the model's chat template")
    add("--overwrite", action="store_true", help="replace results that are already in O")
    options.add_reading_flags(parser, usual_split="test")


def _read_text(args: argparse.Namespace) -> "Text":
    from mhc_eval.benchmarks.text import Text

    if args.text is None:
        return Text()
    source = options.data_source(vars(args) | {"data": args.text}, args.output_dir, usual_split="test")
    if not (documents := list(filter(str.strip, source.documents()))):
        raise ValueError(f"{source.name} has no text.")
    for note in source.notes:
        logging.getLogger("mhc_eval").info(note)
    return Text(documents, source.parses_special_tokens)


def run(args: argparse.Namespace) -> None:
    reading = ("text_field", "encoding", "quoting", "special_tokens", "split", "subset")
    if args.text is None and (unused := [name for name in reading if getattr(args, name)]):
        raise ValueError(f"--{unused[0].replace('_', '-')} does not apply: there is no --text.")
    if args.apply_chat_template and args.text is not None and not args.tasks:
        raise ValueError("--apply-chat-template is for --tasks. --text is scored as it stands.")
    if args.engine != "vllm" and args.vllm_args is not None:
        raise ValueError("--vllm-args does not apply: there is no --engine vllm.")
    if args.engine == "vllm" and args.batch_size is not None:
        raise ValueError("--batch-size does not apply: vLLM makes its own batches.")
    if args.engine == "vllm" and args.device is not None:
        raise ValueError("--device does not apply: vLLM uses the GPUs that CUDA_VISIBLE_DEVICES shows it.")

    from mhc_eval.benchmarks.run import Request, run_evaluation

    # These loggers warn of each long prompt, and we report a count instead.
    for name in ("lm_eval", "transformers.tokenization_utils_base"):
        logging.getLogger(name).setLevel(logging.ERROR)
    request = Request(
        models=list(dict.fromkeys(args.models)),
        tasks=args.tasks or ([] if args.text is not None else ["mhc_paper"]),
        output_dir=args.output_dir.expanduser(),
        read_text=partial(_read_text, args),
        is_chat=args.apply_chat_template,
        adapter=args.peft,
        data_dir=args.data_dir,
        limit=args.limit,
        batch_size=args.batch_size or 1,
        max_length=args.max_length,
        device=args.device,
        dtype=args.dtype,
        overwrite=args.overwrite,
        vllm_args=(args.vllm_args or {}) if args.engine == "vllm" else None,
    )
    if table := run_evaluation(request):
        print(table, end="")
