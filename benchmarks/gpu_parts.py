"""The parts of `gpu.py`."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

import sublayers
from mhc_kernels import hyper_connect
from mhc_kernels.comparison import Variant
from mhc_kernels.gpu import backward, starter, stream_starter
from mhc_kernels.gpu.stream_starter import StreamStarter
from mhc_kernels.gpu.tuning import TILINGS, Form, Tiling
from mhc_kernels.reference import EXCHANGES, FREE, IDENTITY, PERMUTATIONS, SINKHORN, Settings
from mhc_kernels.self_check import find_disagreement, tune
from mhc_kernels.variants import StepVariant, WriteVariant
from timing import Step, print_table, print_times, time_interleaved

TRAFFIC = 48.3  # Of `hyper_connect` in C for each token, as `launch_counts.py` counts it.
GATES = {
    "hc": FREE,
    "lite": PERMUTATIONS,
    "identity": IDENTITY,
    "kronecker": EXCHANGES,
    "single_pass": SINKHORN,
}
SKIPPED: list[str] = []
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


class Plan(NamedTuple):
    device: torch.device
    checks: list[tuple[int, int, int, torch.dtype]]  # Tokens, n, C and dtype.
    kinds: list[str]  # Whose fused steps are checked, besides mHC's.
    huge: tuple[int, int]  # Tokens and C that pass 2^31 elements.
    sublayer: tuple[int, int]
    depth: int  # Sublayers in a stack.
    decoding_width: int
    preset: str
    overrides: dict[str, Any]
    batch: tuple[int, int]
    compiler: str
    rounds: int
    repeats: int  # Calls between two waits for the GPU, so that Python runs ahead as it does in a model.
    sweep_seconds: float


FULL = Plan(
    device=torch.device("cuda"),
    checks=[
        (1001, 4, 2560, torch.bfloat16),
        (1001, 4, 1280, torch.float32),
        (127, 4, 100, torch.float16),
        (127, 2, 100, torch.float32),
        (127, 8, 256, torch.bfloat16),
    ],
    kinds=list(GATES),
    huge=(75_000, 7168),
    sublayer=(16384, 2560),
    depth=8,
    decoding_width=7168,
    preset="3b",
    overrides={},
    batch=(1, 4096),
    compiler="inductor",
    rounds=11,
    repeats=5,
    sweep_seconds=120,
)
TINY = Plan(
    device=torch.device("cpu"),
    checks=[(5, 2, 20, torch.float32)],
    kinds=["kronecker"],
    huge=(9, 16),
    sublayer=(4, 16),
    depth=2,
    decoding_width=16,
    preset="tiny",
    overrides={"num_hidden_layers": 1, "first_k_dense_replace": 0, "hidden_size": 16, "hc_sinkhorn_iters": 1},
    batch=(1, 4),
    compiler="eager",
    rounds=2,
    repeats=1,
    sweep_seconds=0,
)


def _results(backend: str, inputs: list[Tensor], upstream: Tensor) -> list[Tensor]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output = hyper_connect(leaves[0], torch.tanh, *leaves[1:], backend=backend)
    return [output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))]


def _worst_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    errors = [
        (got.double() - want.double()).norm() / want.double().norm() for got, want in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # Unlike Python's max, it keeps a NaN.


def _random_case(
    tokens: int, n: int, width: int, dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], Tensor]:
    """Logits have a spread of about 3, at which a wrong Sinkhorn shows."""
    random, rows = partial(torch.randn, device=device), n * (n + 2)
    weights = 2 * random(rows, n * width) / (n * width) ** 0.5, 2 * random(rows), torch.ones(3, device=device)
    return [random(tokens, n, width, dtype=dtype), *weights], random(tokens, n, width, dtype=dtype)


def _variants(device: torch.device, dtype: torch.dtype, n: int, width: int, kind: str = "mhc") -> list[Variant]:
    """Gives those that train a model under autocast, that of `hyper_connect`, and that of maps from PyTorch."""
    settings = Settings(20, 1e-6, 1e-6, gate=GATES.get(kind, SINKHORN), is_delayed=kind == "single_pass")
    alone = StepVariant(device, dtype, n, width, settings, has_backward=True)
    first = alone._replace(norm_weight_dtype=torch.float32, norm_dtype=torch.float32)
    write = WriteVariant(device, dtype, n, width, output_dtype=dtype, has_backward=True)
    return [first, first._replace(output_dtype=dtype), write, alone, alone._replace(settings=None)]


def _first_fault(variants: list[Variant], elements: int | None = None) -> str | None:
    return next(filter(None, (find_disagreement("triton", variant, elements) for variant in variants)), None)


def check(plan: Plan) -> None:
    rows = []
    for tokens, n, width, dtype in plan.checks:
        inputs, upstream = _random_case(tokens, n, width, dtype, plan.device)
        actual = _results("triton", inputs, upstream)
        error = _worst_error(actual, _results("reference", [tensor.double() for tensor in inputs], upstream))
        repeats = all(map(torch.equal, actual, _results("triton", inputs, upstream)))
        complaint = _first_fault(_variants(plan.device, dtype, n, width))
        fault = "too far off" if not error < TOLERANCES[dtype] else "differs between runs" if not repeats else complaint
        rows.append((f"{tokens} x {n} x {width}, {dtype}", f"{error:.1e}", fault or "ok"))

    _, n, width, dtype = plan.checks[0]
    for kind in plan.kinds:
        fault = _first_fault(_variants(plan.device, dtype, n, width, kind), elements=plan.sublayer[0] * width)
        rows.append((f"the fused steps of `{kind}`, {n} x {width}, {dtype}", "", fault or "ok"))

    # The last tokens lie beyond any 32-bit offset. Only their own results can be compared.
    (streams, *weights), upstream = _random_case(plan.huge[0], 4, plan.huge[1], torch.bfloat16, plan.device)
    actual = [result[-5:] for result in _results("triton", [streams, *weights], upstream)[:2]]
    error = _worst_error(actual, _results("reference", [streams[-5:].double(), *weights], upstream[-5:])[:2])
    rows.append((f"the end of {list(streams.shape)}", f"{error:.1e}", "ok" if error < 1e-2 else "too far off"))

    print_table("Against the float64 reference", ("Input", "Worst relative error", "Verdict"), rows)
    if any(verdict != "ok" for *_, verdict in rows):
        raise AssertionError("The Triton backend failed a check.")


def _median_seconds(steps: dict[str, Step], plan: Plan, title: str | None = None) -> dict[str, float]:
    times = time_interleaved(steps, plan.rounds, plan.device, warmup=1, repeats=plan.repeats)
    if title:
        print_times(title, times)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def _peers(streams: Tensor, plan: Plan, depth: int | None = None) -> dict[str, Step]:
    steps: dict[str, Step] = {}
    peers: dict[str, Callable[[Tensor], Step]] = {
        "Liger": partial(sublayers.liger, depth=depth),
        "Transformers, eager": partial(sublayers.transformers_module, depth=depth),
        "Transformers, compiled": partial(sublayers.transformers_module, compiler=plan.compiler, depth=depth),
    }
    for name, build in (peers if depth else peers | {"hyper-connections": sublayers.hyper_connections_package}).items():
        try:
            step = build(streams)
            step()
        except Exception as error:  # A peer that is absent or broken must not cost the other rows.
            SKIPPED.append(f"{name}: {error!r}")
        else:
            steps[name] = step
    return steps


def stack(plan: Plan) -> None:
    streams = sublayers.random_streams(*plan.sublayer, torch.bfloat16, plan.device)
    steps = {
        "ours, fused": sublayers.ours_fused(streams, "triton", plan.depth),
        "ours, `single_pass`": sublayers.ours_fused(streams, "triton", plan.depth, is_delayed=True),
        "ours, unfused": sublayers.ours(streams, "triton", plan.depth),
    }
    title = "{} sublayers with their norms, forward + backward, bf16, {} x {}".format(plan.depth, *plan.sublayer)
    _median_seconds(steps | _peers(streams, plan, plan.depth), plan, title)


def sublayer(plan: Plan) -> None:
    streams = sublayers.random_streams(*plan.sublayer, torch.bfloat16, plan.device)
    steps = {"ours": sublayers.ours(streams, "triton")} | _peers(streams, plan)
    steps["copy of the streams"] = partial(torch.empty_like(streams).copy_, streams)

    seconds = _median_seconds(steps, plan, "One sublayer, forward + backward, bf16, {} x {}".format(*plan.sublayer))
    share = TRAFFIC / seconds["ours"] / (2 * sublayers.STREAMS / seconds["copy of the streams"])
    print(f"\nOn its counted {TRAFFIC}C, ours reaches {share:.0%} of the copy's bandwidth.")


def _captured(step: Step) -> Step:
    """As a CUDA graph."""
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


def _neighbours(tiling: Tiling, least: int) -> Iterator[Tiling]:
    """One setting halved or doubled at a time. A tile has at least `least` rows and columns."""
    for field, low, high in (("tokens", least, 128), ("columns", 32, 2048), ("warps", 2, 16)):
        for value in (getattr(tiling, field) // 2, getattr(tiling, field) * 2):
            if low <= value <= high:
                yield tiling._replace(**{field: value})
    yield from (tiling._replace(stages=stages) for stages in (tiling.stages - 1, tiling.stages + 1) if stages)


def _climb(form: Form, launch_with: Callable[[Tiling], object], plan: Plan) -> tuple[Tiling, float]:
    """Moves to the fastest neighbour, until none is faster or time is up."""
    best = default = TILINGS[form][0]
    speed_ups, deadline = {default: 1.0}, time.monotonic() + plan.sweep_seconds / len(TILINGS)
    least = 16 if "PRECISION" in form.kernel.arg_names else 1  # tl.dot takes no fewer rows.
    # This one's columns decide the size of a tensor that it fills.
    keeps_columns = form == Form(backward.stream_gradient_kernel, "write")
    while untried := [
        tiling
        for tiling in _neighbours(best, least)
        if tiling not in speed_ups and (tiling.columns == default.columns or not keeps_columns)
    ]:
        tiling, speed_ups[untried[0]] = untried[0], 0.0
        with suppress(OutOfResources):
            seconds = _median_seconds({"old": partial(launch_with, default), "new": partial(launch_with, tiling)}, plan)
            speed_ups[tiling] = seconds["old"] / seconds["new"]
        best = max(speed_ups, key=speed_ups.__getitem__)
        if time.monotonic() > deadline:
            break
    return best, speed_ups[best]


def sweep(plan: Plan) -> None:
    """Looks for settings that the autotuner should have among its few. The tests must then pass with them."""
    (tokens, width), rows = plan.sublayer, []
    streams = plan.device, torch.bfloat16, sublayers.STREAMS, width

    def search(form: Form, grid: Any, arguments: dict[str, Any], candidates: list[Any]) -> Any:
        kernel = form.kernel
        options_for = cache(partial(StreamStarter(*streams).options_for, kernel))

        def launch_with(tiling: Tiling) -> None:
            kernel[grid(options_for(tiling))](**arguments, **options_for(tiling))

        best, speed_up = _climb(form, launch_with, plan)
        name = kernel.__name__ + (f", with the {form.fuses}" if form.fuses else "")
        rows.append((name, str(TILINGS[form][0]), str(best), f"{speed_up:.2f}"))
        return candidates[0]

    # A kernel is tuned only at its first launch, so this needs starters that have launched nothing.
    fresh = mock.patch.object(stream_starter, "_starter", cache(StreamStarter))
    with mock.patch.object(starter, "fastest", search), fresh:
        for variant in _variants(*streams):
            tune(variant, elements=tokens * sublayers.STREAMS * width)
    header = "Kernel", "Default", "Best", "Speed-up"
    print_table("Launch settings, for kernels/mhc_kernels/gpu/tuning.py", header, rows)
