"""The timed parts of `gpu.py`."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import attention_residuals
import gated_residuals
import sublayers
from gpu_plans import Plan
from timing import Step, print_times, time_interleaved

TRAFFIC = 48.3  # `hyper_connect` moves this many times C elements per token, as counted by `launch_counts.py`.
SKIPPED: list[str] = []


def median_seconds(steps: dict[str, Step], plan: Plan, title: str | None = None) -> dict[str, float]:
    times = time_interleaved(steps, plan.rounds, plan.device, warmup=1, repeats=plan.repeats)
    if title:
        print_times(title, times)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _working_peers(peers: dict[str, Callable[[], Step]], plan: Plan) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    for name, build in peers.items():
        if "compiled" in name and plan.compiler is None:
            continue
        try:
            step = build()
            step()
        except Exception as error:  # A missing or broken peer must not stop the other benchmarks.
            SKIPPED.append(f"{name}: {error!r}")
        else:
            steps[name] = step
    return steps


def _peers(streams: Tensor, plan: Plan, depth: int | None = None) -> dict[str, Step]:
    peers: dict[str, Callable[[], Step]] = {
        "Liger": partial(sublayers.liger, streams, depth),
        "Transformers, eager": partial(sublayers.transformers_module, streams, None, depth),
        "Transformers, compiled": partial(sublayers.transformers_module, streams, plan.compiler, depth),
    }
    if depth is None:
        peers["hyper-connections"] = partial(sublayers.hyper_connections_package, streams)
    return _working_peers(peers, plan)


def stack(plan: Plan) -> None:
    streams = sublayers.random_streams(*plan.sublayer, torch.bfloat16, plan.device)
    steps = {
        "ours, fused": sublayers.ours_fused(streams, "triton", plan.depth),
        "ours, `single_pass`": sublayers.ours_fused(streams, "triton", plan.depth, is_delayed=True),
        "ours, unfused": sublayers.ours(streams, "triton", plan.depth),
    }
    title = "{} sublayers with their norms, forward + backward, bf16, {} x {}".format(plan.depth, *plan.sublayer)
    median_seconds(steps | _peers(streams, plan, plan.depth), plan, title)


def sublayer(plan: Plan) -> None:
    streams = sublayers.random_streams(*plan.sublayer, torch.bfloat16, plan.device)
    steps = {"ours": sublayers.ours(streams, "triton")} | _peers(streams, plan)
    steps["copy of the streams"] = partial(torch.empty_like(streams).copy_, streams)

    seconds = median_seconds(steps, plan, "One sublayer, forward + backward, bf16, {} x {}".format(*plan.sublayer))
    share = TRAFFIC / seconds["ours"] / (2 * sublayers.STREAMS / seconds["copy of the streams"])
    print(f"\nAt {TRAFFIC}C elements moved per token, ours reaches {share:.0%} of the copy's bandwidth.")


def attention(plan: Plan) -> None:
    """Three sublayers read the same sources, so that the sums of their gradients count."""
    size = attention_residuals.Size(*plan.attention, dtype=torch.bfloat16, device=plan.device, depth=3)
    title = "3 sublayers with attention residuals, 8 sources, forward + backward, bf16, {} x {}".format(*plan.attention)
    peers: dict[str, Callable[[], Step]] = {
        "FLA": partial(attention_residuals.fla, size),
        "fast-attnres": partial(attention_residuals.fast_attnres, size),
        "Liger": partial(attention_residuals.liger, size),
    }
    ours = attention_residuals.ours(size, "triton", as_inkling=False)
    median_seconds({"ours": ours} | _working_peers(peers, plan), plan, title)

    size = size._replace(queries=3)
    peers = {
        "Transformers, eager": partial(attention_residuals.transformers_module, size),
        "Transformers, compiled": partial(attention_residuals.transformers_module, size, plan.compiler),
    }
    ours = attention_residuals.ours(size, "triton")
    median_seconds({"ours": ours} | _working_peers(peers, plan), plan, f"{title}, as Inkling's with three queries")


def gated(plan: Plan) -> None:
    tokens, width, rank = plan.gated
    streams = gated_residuals.random_streams(tokens, width, torch.bfloat16, plan.device)
    steps = {
        "ours": gated_residuals.ours(streams, "triton", rank, plan.depth),
        "its GEMMs alone": gated_residuals.products_alone(streams, rank, plan.depth),
    }
    peers: dict[str, Callable[[], Step]] = {
        f"Transformers, {name}": partial(gated_residuals.transformers_module, streams, compiler, rank, plan.depth)
        for name, compiler in (("eager", None), ("compiled", plan.compiler))
    }
    title = f"{plan.depth} gated residuals, forward + backward, bf16, {tokens} x {width}, rank {rank}"
    median_seconds(steps | _working_peers(peers, plan), plan, title)


def families(plan: Plan) -> None:
    try:
        import models
        import stock_models
    except ImportError as error:
        SKIPPED.append(f"the released families: {error!r}")
        return
    for name in plan.families:
        pair = stock_models.with_and_without_kernels(stock_models.BUILDERS[name]().to(plan.device, torch.bfloat16))
        steps = {label: models.training_step(model, *plan.batch) for label, model in pair.items()}
        median_seconds(
            steps, plan._replace(repeats=1), "A step of `{}` in bf16, {} x {} tokens".format(name, *plan.batch)
        )


def _captured(step: Step) -> Step:
    """Captures the step in a CUDA graph, and returns its replay."""
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def _time_with_and_without_graphs(title: str, steps: dict[str, Step], plan: Plan, **options: bool) -> None:
    print_times(title, time_interleaved(steps, plan.rounds, plan.device, repeats=plan.repeats), **options)
    if plan.device.type != "cuda":
        SKIPPED.append(f"the CUDA graphs of '{title}': there is no GPU")
        return
    graphs = {name: _captured(step) for name, step in steps.items()}
    times = time_interleaved(graphs, plan.rounds, plan.device, repeats=plan.repeats)
    print_times(f"{title}, in a CUDA graph", times, **options)


@torch.no_grad()
def decode(plan: Plan) -> None:
    streams = sublayers.random_streams(1, plan.decoding_width, torch.bfloat16, plan.device)
    steps: dict[str, Step] = {
        backend: partial(sublayers.fused_stack(streams, backend, plan.depth)[0], streams)
        for backend in ("triton", "reference")
    }
    _time_with_and_without_graphs(f"{plan.depth} sublayers, one token, bf16, C = {plan.decoding_width}", steps, plan)


def step(plan: Plan) -> None:
    try:
        import models
    except ImportError as error:
        SKIPPED.append(f"the training step: {error!r}")
        return
    pair = models.build_models(plan.preset, plan.device, torch.float32, **plan.overrides)
    pair["mhc"].set_hc_backend("triton")
    steps = {kind: models.bf16_micro_step(model, *plan.batch) for kind, model in pair.items()}
    title = "Forward + backward as under --bf16, `{}`, {} x {} tokens".format(plan.preset, *plan.batch)
    _time_with_and_without_graphs(title, steps, plan, as_overhead=True)
