"""Says in plain words what a model's measurements mean."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from .movement import MAPS

_GROWING, _RUNAWAY, _FADING = 2, 10, 0.1  # The paper's 27B models peak near 1.6 with mHC, and 3000 with HC.
_COLLAPSED_COSINE = 0.9999  # Streams are compared by direction, since a sublayer's norm undoes any difference in size.
_DOMINANT_SHARE = 0.9
_UNCONVERGED_ERROR = 0.05
_IDLE_LOAD = 0.05
_NOTICEABLE = 0.01  # This is the smallest change in a map's entry that is reported. Entries start between 0 and 1.


def readable(value: float) -> str:
    return f"{value:,.0f}" if 100 <= value < 1e7 else f"{value:.3g}"


def find_trouble(report: dict[str, Any]) -> list[str]:
    gains = _of_gains(report) if report["mixes_streams"] else ["H_res is the identity, so every gain is exactly 1."]
    return [*gains, *_of_streams(report), *_of_maps(report)]


def describe_size(report: dict[str, Any]) -> str:
    first, last = readable(report["hidden_rms"][0]), readable(report["hidden_rms"][-1])
    return f"The hidden state has an rms of {first} at the first connection, and {last} at the last."


def _of_gains(report: dict[str, Any]) -> Iterator[str]:
    forward, backward = max(report["composite_gain_forward"]), max(report["composite_gain_backward"])
    peaks = f"across depth it peaks at {readable(forward)} forward and {readable(backward)} backward. A residual has 1."
    if max(forward, backward) > _RUNAWAY:
        yield f"The gain is running away: {peaks}"
    elif max(forward, backward) > _GROWING:
        yield f"The gain has grown: {peaks}"
    else:
        yield f"The gain is bounded: {peaks}"
    if (least := min(report["composite_gain_forward"] + report["composite_gain_backward"])) < _FADING:
        yield f"The signal fades: the gain across depth falls to {least:.2g}."
    if report["uses_sinkhorn"] and (error := max(report["sinkhorn_error"])) > _UNCONVERGED_ERROR:
        where = f"at sublayer {report['sinkhorn_error'].index(error)} a row or column sum is off 1 by {error:.2g}"
        yield f"Sinkhorn has not converged: {where} on average. More hc_sinkhorn_iters would lower that."


def describe_likeness(report: dict[str, Any]) -> str:
    lowest, last = min(report["stream_cosine"]), report["stream_cosine"][-1]
    if lowest > _COLLAPSED_COSINE:
        return (
            f"The streams have collapsed into one: their cosine never falls below {_COLLAPSED_COSINE}. "
            "That is normal before training, and right after an upgrade."
        )
    if last > _COLLAPSED_COSINE:
        return f"The streams have collapsed into one by the last sublayer, after their cosine fell to {lowest:.4f}."
    widest = max(report["stream_spread"])
    return f"The streams differ, by up to {widest:.0%} of their size. Their lowest cosine is {lowest:.4f}."


def _of_streams(report: dict[str, Any]) -> Iterator[str]:
    if report["streams"] == 1:
        yield "There is one stream, as in a plain residual network."
        return
    yield describe_likeness(report)
    for key, work in (("read_share", "reading"), ("write_share", "writing")):
        for stream, share in enumerate(map(fmean, zip(*report[key], strict=True))):
            if share > _DOMINANT_SHARE:
                yield f"Stream {stream} takes {share:.0%} of all {work}, so the others are hardly used."


def maps_to_show(report: dict[str, Any]) -> list[str]:
    """Returns the names of the maps that can learn. An H_res that is fixed as the identity cannot."""
    return [name for name in MAPS if name != "res" or report["mixes_streams"]]


def _of_maps(report: dict[str, Any]) -> Iterator[str]:
    if report["streams"] == 1:
        return
    for name in maps_to_show(report):
        moved, variation = report[f"{name}_moved"], max(report[f"{name}_variation"])
        varies = f"varies by token by up to {variation:.2g}" if variation >= _NOTICEABLE else "hardly varies by token"
        if moved is None:
            yield f"H_{name} {varies}. Its start is not known."
        elif max(*moved, variation) < _NOTICEABLE:
            yield f"H_{name} has learned next to nothing: it is within {_NOTICEABLE} of its start, and {varies}."
        else:
            yield f"H_{name} has moved up to {max(moved):.2g} from its start, and {varies}."


def describe_expert_load(report: dict[str, Any]) -> Iterator[str]:
    if loads := [load for layer in report["expert_load"].values() for load in layer]:
        idle = sum(load < _IDLE_LOAD for load in loads)
        yield (
            f"The busiest expert takes {max(loads):.1f} times an even share of this text, and {idle} of {len(loads)} "
            f"take under {_IDLE_LOAD:.0%} of an even share."
        )
