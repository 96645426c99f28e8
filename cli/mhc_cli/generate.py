"""Continue a prompt, streaming the text."""

import argparse
import re

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub id, or an adapter's folder")
    add("--prompt", required=True, metavar="TEXT", help="the text to continue; an empty one starts a new text")
    add("--chat", action="store_true", help="send the prompt as a user's message, and print the reply")
    add("--max-new-tokens", type=options.count, default=100, metavar="N", help="the most to add (default: 100)")
    add("--temperature", type=options.non_negative, default=0.8, metavar="T", help="0 is greedy (default: 0.8)")
    add("--seed", type=options.seed, metavar="S", help="makes sampling repeatable")
    options.add_device_flags(parser)


def run(args: argparse.Namespace) -> None:
    import torch
    from transformers import TextStreamer

    from modeling_mhc.io.devices import attention_for_any_length, choose_device, default_dtype
    from modeling_mhc.io.sources import ModelSource

    if re.search("[\ud800-\udfff]", args.prompt):
        raise ValueError("--prompt is not valid UTF-8.")
    device = choose_device(args.device)
    source = ModelSource.find(args.model, adapter=None)
    if args.chat and not source.load_tokenizer().chat_template:
        raise ValueError(f"The tokenizer of {args.model} has no chat template. Leave out --chat.")
    model, tokenizer = source.load(device, args.dtype or default_dtype(device))
    # A model needs one token to start from.
    prompt = args.prompt or tokenizer.bos_token or tokenizer.eos_token
    if args.chat:
        messages = [{"role": "user", "content": args.prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    if not prompt:
        raise ValueError("--prompt is empty, and this tokenizer has no token to start a text with.")
    inputs = tokenizer(
        prompt, add_special_tokens=bool(args.prompt) and not args.chat, return_tensors="pt", return_token_type_ids=False
    ).to(model.device)
    if args.seed is None:
        torch.seed()
    else:
        torch.manual_seed(args.seed)
    # Transformers would otherwise sample among the 50 likeliest tokens only.
    sampling = (
        {"do_sample": True, "temperature": args.temperature, "top_k": 0} if args.temperature else {"do_sample": False}
    )
    streamer = TextStreamer(tokenizer, skip_prompt=args.chat, skip_special_tokens=True)
    with attention_for_any_length():
        model.generate(**inputs, **sampling, max_new_tokens=args.max_new_tokens, streamer=streamer)
