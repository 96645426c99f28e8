"""Times contenders in turn within one process, so that a drift in the machine's speed hits them all alike."""

import random
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch

Step = Callable[[], object]
Times = dict[str, list[float]]


def time_interleaved(
    steps: dict[str, Step], rounds: int, device: torch.device, warmup: int = 2, repeats: int = 1
) -> Times:
    """Seconds for each contender in each round. The order is shuffled, since a step meets what the last one left."""
    times: Times = {name: [] for name in steps}
    for index in range(-warmup, rounds):
        for name in random.Random(index).sample(list(steps), len(steps)):
            _wait_for(device)
            start = time.perf_counter()
            for _ in range(repeats):
                steps[name]()
            _wait_for(device)
            if index >= 0:
                times[name].append((time.perf_counter() - start) / repeats)
    return times


def rounds_within(steps: dict[str, Step], seconds: float) -> int:
    """Warms the CPU steps up, and gives the number of rounds that take about that long: from 7 to 1000."""
    times = time_interleaved(steps, rounds=1, device=torch.device("cpu"), warmup=1)
    return min(1000, max(7, int(seconds / sum(own[0] for own in times.values()))))


def ratios_to_first(times: Times) -> Times:
    """Gives each contender's time over the first one's, within each round."""
    baseline = next(iter(times.values()))
    return {
        name: [own / other for own, other in zip(seconds, baseline, strict=True)] for name, seconds in times.items()
    }


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def summarize(values: Sequence[float], form: str) -> str:
    """The median, then the quartiles."""
    low, median, high = statistics.quantiles(values, n=4, method="inclusive")
    return f"{median:{form}} ({low:{form}} to {high:{form}})"


def print_times(title: str, times: Times, *, as_overhead: bool = False) -> None:
    """A Markdown table. Ratios are to the first contender, and are taken within each round."""
    baseline_name, baseline = next(iter(times.items()))
    rows = []
    for name, ratios in ratios_to_first(times).items():
        seconds = times[name]
        relative = summarize([ratio - 1 for ratio in ratios], "+.1%") if as_overhead else summarize(ratios, ".2f")
        rows.append((name, summarize([1e3 * s for s in seconds], ".2f"), "" if name == baseline_name else relative))
    heading = "Overhead" if as_overhead else "Time relative to the first row"
    print_table(f"{title} ({len(baseline)} rounds)", ("", "ms: median (quartiles)", heading), rows)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows)]
    print(f"\n### {title}\n", *lines, sep="\n", flush=True)
