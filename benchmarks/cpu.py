"""The CPU figures of docs/performance.md.

python benchmarks/cpu.py [MEASURE ...]
"""

import sys
from functools import partial

import torch

import attention_residuals
import gated_residuals
import models
import stock_models
import sublayers
import sweep
from timing import print_table, print_times, time_interleaved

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


def short() -> None:
    """mHC at DeepSeek-V4's width, on the few tokens of decoding and of a short prompt."""
    forward = [sweep.Point(tokens, 4096, has_backward=False) for tokens in (1, 12, 300)]
    sweep.compare_at("mHC", [*forward, sweep.Point(300, 4096, has_backward=True)], seconds=3)


def attention() -> None:
    size = attention_residuals.Size(2048, 2048, sources=8)
    steps = {
        "ours": attention_residuals.ours(size, "cpu"),
        "Transformers, compiled": attention_residuals.transformers_module(size, "inductor"),
        "Transformers, eager": attention_residuals.transformers_module(size),
    }
    print_times("Attention residuals, forward + backward, 2048 x 2048, 8 sources", time_interleaved(steps, 15, CPU))


def gated() -> None:
    streams = gated_residuals.random_streams(2048, 2048, torch.float32, CPU)
    steps = {
        "ours": gated_residuals.ours(streams, "cpu"),
        "Transformers, compiled": gated_residuals.transformers_module(streams, "inductor"),
        "Transformers, eager": gated_residuals.transformers_module(streams),
        "its GEMMs alone, in the BLAS": gated_residuals.products_alone(streams),
    }
    print_times("The gated residual, forward + backward, 2048 x 2048, rank 320", time_interleaved(steps, 11, CPU))


def sizes() -> None:
    for design in sweep.DESIGNS:
        sweep.compare_at(design, sweep.POINTS)


def _training_step(preset: str, kinds: list[str], batch: int, length: int, rounds: int, **overrides: int) -> None:
    built = models.build_models(preset, CPU, torch.float32, kinds, **overrides)
    steps = {kind: models.training_step(model, batch, length) for kind, model in built.items()}
    title = ", ".join([f"Training step, `{preset}`", *(f"{key}={value}" for key, value in overrides.items())])
    print_times(f"{title}, {batch} x {length} tokens", time_interleaved(steps, rounds, CPU, warmup=1), as_overhead=True)


def tiny() -> None:
    _training_step(
        "tiny",
        ["mhc", "hc", "lite", "identity", "single_pass", "kronecker", "gated", "depth_attention"],
        batch=16,
        length=128,
        rounds=40,
    )


def loss() -> None:
    pair = models.build_models("tiny", CPU, torch.float32)
    steps = {
        f"`{kind}` with `skip_logits`": models.training_step(pair[kind], 16, 128, skip_logits=True)
        for kind in ("mhc", "residual")
    }
    steps["the stock DeepSeek-V3"] = models.training_step(models.as_stock(pair["residual"]), 16, 128)
    print_times("Training step, `tiny`, 16 x 128 tokens", time_interleaved(steps, 40, CPU))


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
    title = "Activations kept beyond those of `residual`, per token and sublayer, `small` with 12 layers"
    print_table(title, ("", "Plain", "With recomputation"), rows)

    size, streams = attention_residuals.Size(64, 2048), gated_residuals.random_streams(64, 2048, torch.float32, CPU)
    builders = partial(attention_residuals.ours, backend="cpu"), attention_residuals.transformers_module
    stacks = gated_residuals.our_stack(streams, "cpu", depth=4), gated_residuals.transformers_stack(streams, depth=4)
    kept = {
        "Attention residuals, 8 sources": [attention_residuals.kept_activations(build, size) for build in builders],
        "The gated residual": [gated_residuals.kept_activations(stack, streams, depth=4) for stack in stacks],
    }
    rows = [(name, f"{ours:.2f}C", f"{eager:.2f}C") for name, (ours, eager) in kept.items()]
    print_table("Activations kept per token and sublayer, at C = 2048 in float32", ("", "Ours", "Transformers"), rows)


def stock() -> None:
    for name, build in stock_models.BUILDERS.items():
        pair = stock_models.with_and_without_kernels(build())
        steps = {label: models.training_step(model, batch=2, length=256) for label, model in pair.items()}
        print_times(f"Training step, `{name}`, 2 x 256 tokens", time_interleaved(steps, 7, CPU, warmup=1))
        steps = {label: stock_models.decoding_step(model, context=64) for label, model in pair.items()}
        print_times(f"Decoding one token, `{name}`, batch 1", time_interleaved(steps, 60, CPU))


if __name__ == "__main__":
    measures = {
        measure.__name__: measure
        for measure in (sublayer, short, attention, gated, sizes, tiny, loss, wide, decode, memory, stock)
    }
    if unknown := set(sys.argv[1:]) - set(measures):
        sys.exit(f"Unknown measure {', '.join(unknown)}. Choose from {', '.join(measures)}.")
    print(f"torch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    for name in sys.argv[1:] or measures:
        torch.manual_seed(0)
        measures[name]()
