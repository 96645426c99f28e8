"""Serve a model at an OpenAI-compatible endpoint."""

import argparse

from . import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model or an adapter, as a folder or a Hub id; requests name it the same way")
    add("--host", default="127.0.0.1", help="the address to listen on; the server asks for no key (default: 127.0.0.1)")
    add("--port", type=options.port, default=8000, metavar="P", help="the port to listen on (default: 8000)")
    add("--use-mtp", action="store_true", help="draft tokens with the model's multi-token prediction block")
    options.add_device_flags(parser)


def run(args: argparse.Namespace) -> None:
    from mhc_serving.server import serve
    from modeling_mhc.io.devices import choose_placement, default_dtype
    from modeling_mhc.io.sources import ModelSource

    source, placement = ModelSource.find(args.model, adapter=None), choose_placement(args.device)
    serve(args.model, source, placement, args.dtype or default_dtype(placement), args.host, args.port, args.use_mtp)
