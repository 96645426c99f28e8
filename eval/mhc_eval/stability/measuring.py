"""Measures what a model's connections do to a signal: the paper's gains and heat maps, and signs of trouble."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from mhc_configuration.mtp import is_mtp_weight
from modeling_mhc.connections.discovery import is_connection, maps_for, uses_sinkhorn
from modeling_mhc.connections.gains import GAINS, amax_gains
from modeling_mhc.connections.protocol import StreamMaps, settled

from .findings import find_trouble, of_experts
from .movement import Movement, initial_maps
from .without_maps import DepthRecorder, describe

Stability = dict[str, Any]


@torch.no_grad()
def inspect_model(model: nn.Module, input_ids: Iterable[Tensor]) -> Stability:
    """Runs sequences through a model with hyper-connections, and returns what `mhc inspect` puts in `stability.json`.

    `input_ids` is `[batch, seq]` with no padding, or any number of sequences `[seq]`. The model is left as it was.
    """
    in_use = [module for name, module in model.named_modules() if not is_mtp_weight(name)]
    if not (connections := list(filter(is_connection, in_use))):
        raise ValueError(f"{type(model).__name__} has no hyper-connections to inspect. `mhc upgrade` can add them.")
    has_maps, device = getattr(connections[0], "has_maps", True), next(model.parameters()).device
    recorder = _Recorder({each: initial_maps(each) for each in connections}) if has_maps else DepthRecorder()
    loads: dict[str, Tensor] = {}
    sequences = 0
    with ExitStack() as stack:
        for name, module in model.named_modules():
            stack.callback(setattr, module, "training", module.training)
            if is_connection(module):
                stack.enter_context(module.register_forward_pre_hook(recorder.see_state))
            elif ".experts" in name and "num_experts" in vars(module):  # Within any wrappers of PEFT's.
                hook = partial(_count_routed, loads, name.partition(".experts")[0], vars(module)["num_experts"])
                stack.enter_context(module.register_forward_pre_hook(hook))
        model.eval()
        for ids in input_ids:
            if not isinstance(ids, Tensor) or ids.ndim != 1 or not len(ids):
                raise ValueError("input_ids must be a tensor [batch, seq], or tensors [seq], with at least one token.")
            model(input_ids=ids[None].to(device), use_cache=False)
            recorder.end_sequence()
            sequences += 1
    if not sequences:
        raise ValueError("There is no text to inspect the model on.")
    report = recorder.report() | {"uses_sinkhorn": uses_sinkhorn(connections[0])}
    report["expert_load"] = {name: (load / load.double().mean()).tolist() for name, load in loads.items()}
    return report | {"findings": [*(find_trouble if has_maps else describe)(report), *of_experts(report)]}


def _count_routed(loads: dict[str, Tensor], name: str, count: int, experts: nn.Module, args: tuple[Any, ...]) -> None:
    loads[name] = loads.get(name, 0) + args[1].flatten().cpu().bincount(minlength=count)


class _Recorder:
    """Keeps one sequence's maps at a time, and sums over the tokens."""

    def __init__(self, starts: dict[nn.Module, StreamMaps | None]) -> None:
        self._starts, self._movement = starts, Movement()
        self._in_order: dict[nn.Module, None] = {}  # Those that run: under PEFT each has an idle twin.
        self._maps: list[StreamMaps] = []
        self._likeness: list[tuple[Tensor, Tensor]] = []
        self._sums: dict[str, Tensor] = {}
        self._worst_error, self._tokens = torch.zeros((), dtype=torch.float64), 0

    def see_state(self, connection: nn.Module, args: tuple[Any, ...]) -> None:
        state = (args[0],) if isinstance(args[0], Tensor) else settled(args[0])
        streams = state[0] if state[0].ndim == 4 else state[0].unsqueeze(-2)
        if not streams.isfinite().all():
            raise FloatingPointError(
                f"The streams are not finite at sublayer {len(self._maps)}: the signal overflowed."
            )
        self._maps.append(StreamMaps(*(each[0].cpu().double() for each in maps_for(connection, state))))
        self._in_order[connection] = None
        self._likeness.append(_likeness(streams[0].cpu().double()))

    def end_sequence(self) -> None:
        pre, post, res = (torch.stack(each, dim=1) for each in zip(*self._maps, strict=True))  # [seq, sublayer, ...]
        spread, cosine = (torch.stack(each, dim=1) for each in zip(*self._likeness, strict=True))
        self._movement.add_sequence(self._maps)
        self._maps, self._likeness = [], []
        error = (torch.cat([res.sum(-1), res.sum(-2)], dim=-1) - 1).abs().amax(-1)
        products = [reduce(torch.matmul, res[:, span].flip(1).unbind(1)) for span in _spans(res.shape[1]).values()]
        by_token = dict(zip(GAINS, amax_gains(res.unbind(1)).unbind(1), strict=True)) | {
            "sinkhorn_error": error,
            "stream_spread": spread,
            "stream_cosine": cosine,
            "read_share": nn.functional.normalize(pre.abs(), p=1, dim=-1),
            "write_share": nn.functional.normalize(post.abs(), p=1, dim=-1),
            "heat_maps": torch.stack(products, dim=1),
        }
        self._sums = {key: self._sums.get(key, 0) + values.sum(0) for key, values in by_token.items()}
        self._worst_error, self._tokens = self._worst_error.maximum(error.amax(0)), self._tokens + len(res)

    def report(self) -> Stability:
        means = {key: total / self._tokens for key, total in self._sums.items()}
        sublayers, streams = means["read_share"].shape
        heat_maps = [
            {
                "name": name,
                "sublayers": [span.start, span.stop - 1],
                "matrix": matrix.tolist(),
                "row_sums": matrix.sum(1).tolist(),
                "column_sums": matrix.sum(0).tolist(),
            }
            for (name, span), matrix in zip(_spans(sublayers).items(), means.pop("heat_maps"), strict=True)
        ]
        return {
            "tokens": self._tokens,
            "streams": streams,
            **{key: values.tolist() for key, values in means.items()},
            **self._movement.report([self._starts[each] for each in self._in_order]),
            "worst_sinkhorn_error": self._worst_error.tolist(),
            "heat_maps": heat_maps,
        }


def _spans(sublayers: int) -> dict[str, slice]:
    """Those of the paper's Figure 8."""
    half = sublayers // 2
    return {
        "first": slice(0, 1),
        "middle": slice(half, half + 1),
        "last": slice(sublayers - 1, sublayers),
        "first half": slice(0, max(half, 1)),
        "second half": slice(half, sublayers),
        "all": slice(0, sublayers),
    }


def _likeness(x: Tensor) -> tuple[Tensor, Tensor]:
    """For each token: the streams' distance from their mean, over their size; and the mean cosine of two streams."""
    n = x.shape[-2]
    spread = (x - x.mean(-2, keepdim=True)).norm(dim=(-2, -1)) / x.norm(dim=(-2, -1)).clamp(min=1e-300)
    directions = nn.functional.normalize(x, dim=-1)
    pairs = directions.sum(-2).square().sum(-1) - directions.square().sum((-2, -1))
    return spread, pairs / (n * (n - 1)) if n > 1 else torch.ones_like(spread)
