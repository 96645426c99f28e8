"""Notes the dtypes in which the parts of a model really compute."""

import sys
from collections import defaultdict
from contextlib import contextmanager
from unittest import mock

import torch

from mhc_kernels import connect
from mhc_training.loop.trainer import RecipeTrainer
from modeling_mhc.connections.protocol import Connection, settled
from modeling_mhc.moe import FullPrecisionRouter

BF16_RUN = {
    "experts": {torch.bfloat16},
    "streams": {torch.bfloat16},
    "router": {torch.float32},
    "maps": {torch.float32},
}


@contextmanager
def watch_dtypes():
    seen, grouped_mm, step = defaultdict(set), torch.nn.functional.grouped_mm, connect.step

    def noting_product(tokens, weights, **options):
        seen["experts"] |= {tokens.dtype, weights.dtype}
        return grouped_mm(tokens, weights, **options)

    def noting_step(*args):
        seen["maps"].add((results := step(*args))[-1].dtype)
        return results

    def note_module(module, args, output):
        if isinstance(module, FullPrecisionRouter):
            seen["router"] |= {module.weight.dtype, output[0].dtype}
        if isinstance(module, Connection):
            seen["streams"] |= {settled(args[0])[0].dtype, output[1][0].dtype}
            seen["maps"] |= {weight.dtype for weight in module.parameters()} or {torch.float32}  # A residual has none.

    with (
        mock.patch("torch.nn.functional.grouped_mm", noting_product),
        mock.patch.object(connect, "step", noting_step),
        torch.nn.modules.module.register_module_forward_hook(note_module),
    ):
        yield seen


def report_dtypes():
    """Prepares a child process to print what its run computed in, and what its optimizer held."""
    train = RecipeTrainer.train

    def watched(trainer, *args):
        with watch_dtypes() as seen:
            train(trainer, *args)
        seen["weights"] = {weight.dtype for group in trainer.optimizer.param_groups for weight in group["params"]}
        sys.stderr.write(f"\n{describe(seen)}\n")

    RecipeTrainer.train = watched


def describe(seen):
    return str(sorted((part, sorted(map(str, dtypes))) for part, dtypes in seen.items()))
