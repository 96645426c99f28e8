"""The CPU figures of docs/performance.md: python benchmarks/cpu.py [sublayer] [step] [decode] [memory]"""

import sys

import torch

import models
import sublayers
from timing import print_table, print_times, time_interleaved

CPU = torch.device("cpu")


def sublayer() -> None:
    for tokens, width, rounds in ((4096, 1280, 15), (2048, 256, 51)):
        streams = sublayers.random_streams(tokens, width, torch.float32, CPU)
        steps = {
            "ours, fp32": sublayers.ours(streams, "cpu"),
            "ours, bf16": sublayers.ours(streams.bfloat16(), "cpu"),
            "Transformers, eager": sublayers.transformers_module(streams, compiled=False),
            "Transformers, compiled": sublayers.transformers_module(streams, compiled=True),
            "hyper-connections": sublayers.hyper_connections_package(streams),
        }
        print_times(f"One sublayer, forward + backward, {tokens} x {width}", time_interleaved(steps, rounds, CPU))


def step() -> None:
    cut = {"num_hidden_layers": 2, "vocab_size": 2048}
    for preset, overrides, batch, length, rounds in (("tiny", {}, 8, 256, 60), ("3b", cut, 1, 2048, 16)):
        pair = models.build_pair(preset, CPU, torch.float32, **overrides)
        steps = {kind: models.training_step(model, batch, length) for kind, model in pair.items()}
        title = f"Training step, `{preset}` {overrides or ''}, {batch} x {length} tokens"
        print_times(title, time_interleaved(steps, rounds, CPU), as_overhead=True)


def decode() -> None:
    steps = {kind: models.decoding(model, 16) for kind, model in models.build_pair("small", CPU, torch.float32).items()}
    print_times("Decoding 16 tokens, `small`, batch 1", time_interleaved(steps, 60, CPU), as_overhead=True)


def memory() -> None:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        pair = models.build_pair("small", CPU, dtype, num_hidden_layers=12)
        plain = models.extra_activations(pair, 256)
        pair["mhc"].enable_stream_recompute()
        rows.append((str(dtype), f"{plain:.2f}C", f"{models.extra_activations(pair, 256):.2f}C"))
    title = "Activations kept over `residual`, per token and sublayer, `small` with 12 layers"
    print_table(title, ("", "Plain", "With recomputation"), rows)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (sublayer, step, decode, memory)}
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"Unknown measure {', '.join(unknown)}. Choose from {', '.join(measures)}.")
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or measures:
        torch.manual_seed(0)
        measures[name]()
