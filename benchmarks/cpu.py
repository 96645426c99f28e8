"""The CPU figures of docs/performance.md.

python benchmarks/cpu.py [sublayer] [tiny] [wide] [decode] [memory] [stock]
"""

import sys

import torch

import models
import stock_models
import sublayers
from timing import print_table, print_times, summarize, time_interleaved

CPU = torch.device("cpu")


def sublayer() -> None:
    for tokens, width, rounds in ((4096, 1280, 15), (2048, 256, 51)):
        streams = sublayers.random_streams(tokens, width, torch.float32, CPU)
        steps = {
            "ours, fp32": sublayers.ours(streams, "cpu"),
            "ours, bf16": sublayers.ours(streams.bfloat16(), "cpu"),
            "Transformers, eager": sublayers.transformers_module(streams),
            "Transformers, compiled": sublayers.transformers_module(streams, compiler="inductor"),
            "hyper-connections": sublayers.hyper_connections_package(streams),
        }
        print_times(f"One sublayer, forward + backward, {tokens} x {width}", time_interleaved(steps, rounds, CPU))


def _training_step(preset: str, kinds: list[str], batch: int, length: int, rounds: int, **overrides: int) -> None:
    built = models.build_models(preset, CPU, torch.float32, kinds, **overrides)
    steps = {kind: models.training_step(model, batch, length) for kind, model in built.items()}
    title = ", ".join([f"Training step, `{preset}`", *(f"{key}={value}" for key, value in overrides.items())])
    print_times(f"{title}, {batch} x {length} tokens", time_interleaved(steps, rounds, CPU, warmup=1), as_overhead=True)
    rows = [(kind, summarize([models.kernel_overhead(step) for _ in range(3)], ".1%")) for kind, step in steps.items()]
    print_table("The kernels alone, with the norms", ("", "Over the rest of the step, by the profiler"), rows)


def tiny() -> None:
    _training_step(
        "tiny",
        ["mhc", "hc", "lite", "identity", "single_pass", "kronecker", "gated", "depth_attention"],
        batch=16,
        length=128,
        rounds=60,
    )


def wide() -> None:
    _training_step("3b", ["mhc"], batch=1, length=2048, rounds=6, num_hidden_layers=2, vocab_size=2048)


def decode() -> None:
    pair = models.build_models("small", CPU, torch.float32)
    steps = {kind: models.decoding_step(model, context=64) for kind, model in pair.items()}
    print_times("Decoding one token after 64, `small`, batch 1", time_interleaved(steps, 500, CPU), as_overhead=True)


def memory() -> None:
    rows = []
    for dtype in (torch.float32, torch.bfloat16):
        pair = models.build_models("small", CPU, dtype, num_hidden_layers=12)
        plain = models.extra_activations(pair, 256)
        pair["mhc"].enable_stream_recompute()
        rows.append((str(dtype), f"{plain:.2f}C", f"{models.extra_activations(pair, 256):.2f}C"))
    title = "Activations kept over `residual`, per token and sublayer, `small` with 12 layers"
    print_table(title, ("", "Plain", "With recomputation"), rows)


def stock() -> None:
    for name, build in stock_models.BUILDERS.items():
        pair = stock_models.with_and_without_kernels(build())
        steps = {label: models.training_step(model, batch=2, length=256) for label, model in pair.items()}
        print_times(f"Training step, `{name}`, 2 x 256 tokens", time_interleaved(steps, 15, CPU))
        steps = {label: stock_models.decoding_step(model, context=64) for label, model in pair.items()}
        print_times(f"Decoding one token, `{name}`, batch 1", time_interleaved(steps, 200, CPU))


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (sublayer, tiny, wide, decode, memory, stock)}
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"Unknown measure {', '.join(unknown)}. Choose from {', '.join(measures)}.")
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or measures:
        torch.manual_seed(0)
        measures[name]()
