"""Continue a prompt, streaming the text."""

import argparse
import re
import sys

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model or an adapter, as a folder or a Hub id")
    add("--prompt", required=True, metavar="TEXT", help="the text to continue; an empty one starts a new text")
    add("--chat", action="store_true", help="send the prompt as a user's message, and print the reply")
    add("--max-new-tokens", type=options.count, default=100, metavar="N", help="the most to add (default: 100)")
    add("--temperature", type=options.non_negative, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    add("--seed", type=options.seed, metavar="S", help="makes sampling repeatable")
    add("--use-mtp", action="store_true", help="draft tokens with the model's multi-token prediction block")
    options.add_device_flags(parser)


def run(args: argparse.Namespace) -> None:
    from mhc_serving.generation import Sampling, Writer
    from modeling_mhc.inference import load_for_inference
    from modeling_mhc.io.devices import choose_placement, default_dtype
    from modeling_mhc.io.sources import ModelSource

    if re.search("[\ud800-\udfff]", args.prompt):
        raise ValueError("--prompt is not valid UTF-8.")
    placement = choose_placement(args.device)
    source = ModelSource.find(args.model, adapter=None)
    if args.chat and not source.load_tokenizer().chat_template:
        raise ValueError(f"The tokenizer of {args.model} has no chat template. Leave out --chat.")
    writer = Writer(*load_for_inference(source, placement, args.dtype or default_dtype(placement)), args.use_mtp)
    if args.chat:
        prompt = writer.chat_prompt([{"role": "user", "content": args.prompt}])
    else:
        prompt = writer.prompt(args.prompt) if args.prompt else writer.new_text_prompt()
        print(args.prompt, end="", flush=True)
    sampling = Sampling(args.max_new_tokens, args.temperature, seed=args.seed)
    ending = writer.write(prompt, sampling, lambda text: print(text, end="", flush=True), continues=not args.chat)
    print()
    if ending.reason == "length" and ending.tokens < args.max_new_tokens:
        print(f"The model's context of {writer.context:,} tokens is full.", file=sys.stderr)
