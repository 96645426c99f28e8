"""The parts of `gpu.py`."""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

import sublayers
from mhc_kernels import hyper_connect, launches
from mhc_kernels.gpu.tuning import TILINGS, Tiling
from mhc_kernels.self_check import find_disagreement
from timing import Step, print_table, print_times, time_interleaved

# Stream-sized reads and writes of one sublayer, in units of C for each token: read, write, and the three backward.
COUNTED_TRAFFIC = 5 + 9 + 6 + 13 + 4
TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}


class Plan(NamedTuple):
    device: torch.device
    checks: list[tuple[int, int, int, torch.dtype]]  # Tokens, n, C and dtype.
    huge: tuple[int, int]  # Tokens and C that pass 2^31 elements.
    sublayer: tuple[int, int]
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
    huge=(75_000, 7168),
    sublayer=(16384, 2560),
    preset="3b",
    overrides={},
    batch=(2, 4096),
    compiler="inductor",
    rounds=11,
    repeats=5,
    sweep_seconds=120,
)
TINY = Plan(
    device=torch.device("cpu"),
    checks=[(5, 2, 20, torch.float32)],
    huge=(9, 16),
    sublayer=(4, 16),
    preset="tiny",
    overrides={"num_hidden_layers": 1, "hidden_size": 16, "hc_sinkhorn_iters": 1},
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


def check(plan: Plan) -> None:
    rows = []
    for tokens, n, width, dtype in plan.checks:
        inputs, upstream = _random_case(tokens, n, width, dtype, plan.device)
        actual = _results("triton", inputs, upstream)
        error = _worst_error(actual, _results("reference", [tensor.double() for tensor in inputs], upstream))
        repeats = all(map(torch.equal, actual, _results("triton", inputs, upstream)))
        complaint = find_disagreement("triton", plan.device, dtype, n, width)
        fault = "too far off" if not error < TOLERANCES[dtype] else "differs between runs" if not repeats else complaint
        rows.append((f"{tokens} x {n} x {width}, {dtype}", f"{error:.1e}", fault or "ok"))

    # The last tokens lie beyond any 32-bit offset. Only their own results can be compared.
    (streams, *weights), upstream = _random_case(plan.huge[0], 4, plan.huge[1], torch.bfloat16, plan.device)
    actual = [result[-5:] for result in _results("triton", [streams, *weights], upstream)[:2]]
    error = _worst_error(actual, _results("reference", [streams[-5:].double(), *weights], upstream[-5:])[:2])
    rows.append((f"the end of {list(streams.shape)}", f"{error:.1e}", "ok" if error < 1e-2 else "too far off"))

    print_table("Against the float64 reference", ("Input", "Worst relative error", "Verdict"), rows)
    if any(verdict != "ok" for *_, verdict in rows):
        raise AssertionError("The Triton path failed a check.")


def _median_seconds(steps: dict[str, Step], plan: Plan, title: str | None = None) -> dict[str, float]:
    times = time_interleaved(steps, plan.rounds, plan.device, warmup=1, repeats=plan.repeats)
    if title:
        print_times(title, times)
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def sublayer(plan: Plan) -> None:
    streams = sublayers.random_streams(*plan.sublayer, torch.bfloat16, plan.device)
    steps = {"ours": sublayers.ours(streams, "triton")}
    peers = {
        "Liger": sublayers.liger,
        "Transformers, eager": sublayers.transformers_module,
        "Transformers, compiled": partial(sublayers.transformers_module, compiler=plan.compiler),
        "hyper-connections": sublayers.hyper_connections_package,
    }
    for name, build in peers.items():
        try:
            step = build(streams)
            step()
        except Exception as error:  # A peer that is absent or broken must not cost the other rows.
            print(f"Skipped {name}: {error!r}")
        else:
            steps[name] = step
    steps["copy of the streams"] = partial(torch.empty_like(streams).copy_, streams)

    seconds = _median_seconds(steps, plan, "One sublayer, forward + backward, bf16, {} x {}".format(*plan.sublayer))
    share = COUNTED_TRAFFIC / seconds["ours"] / (2 * sublayers.STREAMS / seconds["copy of the streams"])
    print(f"\nOn its counted {COUNTED_TRAFFIC}C, ours reaches {share:.0%} of the copy's bandwidth.")


def step(plan: Plan) -> None:
    try:
        import models
    except ImportError as error:
        print(f"Skipped the training step: {error!r}")
        return
    pair = models.build_pair(plan.preset, plan.device, torch.bfloat16, **plan.overrides)
    pair["mhc"].set_hc_backend("triton")
    steps = {kind: models.training_step(model, *plan.batch) for kind, model in pair.items()}
    title = "Training step, `{}`, bf16, {} x {} tokens".format(plan.preset, *plan.batch)
    print_times(title, time_interleaved(steps, plan.rounds, plan.device), as_overhead=True)


def _neighbours(tiling: Tiling, least: int) -> Iterator[Tiling]:
    """One setting halved or doubled at a time. A tile has at least `least` rows and columns."""
    for field, low, high in (("tokens", least, 128), ("columns", 32, 2048), ("warps", 2, 16)):
        for value in (getattr(tiling, field) // 2, getattr(tiling, field) * 2):
            if low <= value <= high:
                yield tiling._replace(**{field: value})
    yield from (tiling._replace(stages=stages) for stages in (tiling.stages - 1, tiling.stages + 1) if stages)


def _climb(name: str, launch: Step, plan: Plan) -> tuple[Tiling, float]:
    """Moves to the fastest neighbour that gives the same results, until none is faster or time is up."""

    def launch_with(tiling: Tiling) -> Any:
        TILINGS[name] = tiling
        return launch()

    shipped = best = TILINGS[name]
    expected, speed_ups = launch(), {shipped: 1.0}
    deadline = time.monotonic() + plan.sweep_seconds / len(TILINGS)
    # tl.dot takes no fewer than 16 rows.
    while untried := [t for t in _neighbours(best, 1 if name.startswith("write") else 16) if t not in speed_ups]:
        tiling, speed_ups[untried[0]] = untried[0], 0.0
        try:
            if _worst_error(launch_with(tiling), expected) < 1e-2:
                seconds = _median_seconds(
                    {"old": partial(launch_with, shipped), "new": partial(launch_with, tiling)}, plan
                )
                speed_ups[tiling] = seconds["old"] / seconds["new"]
            else:
                print(f"WRONG RESULTS from {name} with {tiling}")
        except OutOfResources:
            print(f"{name} does not fit with {tiling}")
        best = max(speed_ups, key=speed_ups.__getitem__)
        if time.monotonic() > deadline:
            break
    TILINGS[name] = shipped
    return best, speed_ups[best]


@torch.no_grad()
def sweep(plan: Plan) -> None:
    (streams, *weights), grad = _random_case(plan.sublayer[0], 4, plan.sublayer[1], torch.bfloat16, plan.device)
    iters = plan.overrides.get("hc_sinkhorn_iters", 20)
    read = partial(launches.read, "triton", streams, *weights, iters, 1e-6, 1e-6)
    hidden, maps, projection = read()
    backward = partial(
        launches.read_backward, "triton", grad, hidden, maps, streams, *weights, maps, projection, iters, 1e-6
    )
    runs = {
        "read": read,
        "write": lambda: [launches.write("triton", streams, hidden, maps)],
        "write_backward": partial(launches.write_backward, "triton", grad, hidden, maps),
        "read_backward": backward,
        "fn_gradient": backward,
    }
    rows = []
    for name, launch in runs.items():
        best, speed_up = _climb(name, launch, plan)
        rows.append((name, str(TILINGS[name]), str(best), f"{speed_up:.2f}"))
    print_table("Launch settings, for kernels/mhc_kernels/gpu/tuning.py", ("Launch", "Now", "Best", "Speed-up"), rows)
