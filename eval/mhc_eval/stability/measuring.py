"""Measures what a model's connections do to a signal: the paper's gains and heat maps, and signs of trouble."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from mhc_configuration.mtp import is_mtp_weight
from modeling_mhc.connections.discovery import has_maps, is_connection, maps_for, mixes_streams, uses_sinkhorn
from modeling_mhc.connections.gains import GAINS, amax_gains
from modeling_mhc.connections.protocol import State, StreamMaps
from modeling_mhc.connections.released import design_of
from modeling_mhc.upgrade.fused.observing import observe_state

from .findings import describe_expert_load, find_trouble
from .movement import Movement, initial_maps
from .streams import StreamSums
from .without_maps import DepthRecorder, describe

Stability = dict[str, Any]


@torch.no_grad()
def inspect_model(model: nn.Module, input_ids: Iterable[Tensor]) -> Stability:
    """Measures a model's gains, mixing matrices and use of streams on some text. The model is left as it was.

    Args:
        model: Any of our models, or of a type that `use_fused_kernels` takes, whether fused or not.
        input_ids: Token ids with no padding: a tensor `[batch, seq]`, or any number of sequences `[seq]`.

    Returns:
        A dict with the content of `mhc inspect`'s `stability.json`.
    """
    in_use = [module for name, module in model.named_modules() if not is_mtp_weight(name)]
    if not (connections := [module for module in in_use if is_connection(module) and not _is_head(module)]):
        raise ValueError(f"{type(model).__name__} has no hyper-connections to inspect. `mhc upgrade` can add them.")
    first = connections[0]
    recorder = _Recorder() if has_maps(first) else DepthRecorder()
    loads: dict[str, Tensor] = {}
    with ExitStack() as stack:
        for connection in connections:
            stack.enter_context(observe_state(connection, partial(_with_weights, recorder.see_state)))
        for name, module in model.named_modules():
            stack.callback(setattr, module, "training", module.training)
            # `vars` skips PEFT's wrappers, which forward attribute access.
            if ".experts" in name and "num_experts" in vars(module):
                hook = partial(_count_routed, loads, name.partition(".experts")[0], vars(module)["num_experts"])
                stack.enter_context(module.register_forward_pre_hook(hook))
        _run(model.eval(), input_ids, recorder.end_sequence)
    report = recorder.report() | {"uses_sinkhorn": uses_sinkhorn(first), "mixes_streams": mixes_streams(first)}
    # Inkling's first sublayer has no connection, and reads the embedding directly.
    report["first_sublayer"] = int(design_of(first) == "attention")
    report["expert_load"] = {name: (load / load.double().mean()).tolist() for name, load in loads.items()}
    findings = find_trouble(report) if has_maps(first) else describe(report)
    return report | {"findings": [*findings, *describe_expert_load(report)]}


def _is_head(connection: nn.Module) -> bool:
    """Returns whether the connection only collapses the streams, as Qwen's last one does."""
    return design_of(connection) == "gated" and connection.block_inject_weight is None


def _with_weights(see: Callable[[nn.Module, State], None], connection: nn.Module, state: State) -> None:
    """Fetches weights that a `device_map` has offloaded, which are otherwise present only while their module runs."""
    with ExitStack() as stack:
        for module in connection.modules():
            if not isinstance(module, nn.Linear):  # A Linear is called, so its own hook fetches its weights.
                stack.enter_context(align_module_device(module))
        see(connection, state)


def _run(model: Any, input_ids: Iterable[Tensor], end_sequence: Callable[[], None]) -> None:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    # The logits of a whole sequence would be its largest tensor.
    options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(inner.forward).parameters else {}
    device, has_text = next(model.parameters()).device, False
    for ids in input_ids:
        if not isinstance(ids, Tensor) or ids.ndim != 1 or not len(ids):
            raise ValueError("input_ids must be a tensor [batch, seq], or tensors [seq], with at least one token.")
        # An offloaded embedding is on the meta device, and its hook moves the tokens.
        model(input_ids=ids[None] if device.type == "meta" else ids[None].to(device), use_cache=False, **options)
        end_sequence()
        has_text = True
    if not has_text:
        raise ValueError("There is no text to inspect the model on.")


def _count_routed(loads: dict[str, Tensor], name: str, count: int, experts: nn.Module, args: tuple[Any, ...]) -> None:
    loads[name] = loads.get(name, 0) + args[1].flatten().cpu().bincount(minlength=count)


class _Recorder:
    """Keeps running sums over the tokens. A composite gain needs all of a token's maps, so one sequence's are held."""

    def __init__(self) -> None:
        self._movement, self._streams = Movement(), StreamSums()
        # Initial maps are added as connections run, since PEFT keeps an unused copy of each.
        self._starts: dict[nn.Module, StreamMaps | None] = {}
        self._maps: list[StreamMaps] = []
        self._sums: dict[str, Tensor] = {}
        self._worst_error = torch.zeros((), dtype=torch.float64)

    def see_state(self, connection: nn.Module, state: State) -> None:
        streams = state[0] if state[0].ndim == 4 else state[0].unsqueeze(-2)
        self._streams.add(streams.mean(-2), streams)
        self._maps.append(StreamMaps(*(each[0].cpu().double() for each in maps_for(connection, state))))
        if connection not in self._starts:
            self._starts[connection] = initial_maps(connection)

    def end_sequence(self) -> None:
        pre, post, res = (torch.stack(each, dim=1) for each in zip(*self._maps, strict=True))  # [seq, sublayer, ...]
        self._movement.add_sequence(self._maps)
        self._streams.end_sequence()
        self._maps = []
        error = (torch.cat([res.sum(-1), res.sum(-2)], dim=-1) - 1).abs().amax(-1)
        products = [reduce(torch.matmul, res[:, span].flip(1).unbind(1)) for span in _spans(res.shape[1]).values()]
        by_token = dict(zip(GAINS, amax_gains(res.unbind(1)).unbind(1), strict=True)) | {
            "sinkhorn_error": error,
            "read_share": nn.functional.normalize(pre.abs(), p=1, dim=-1),
            "write_share": nn.functional.normalize(post.abs(), p=1, dim=-1),
            "heat_maps": torch.stack(products, dim=1),
        }
        self._sums = {key: self._sums.get(key, 0) + values.sum(0) for key, values in by_token.items()}
        self._worst_error = self._worst_error.maximum(error.amax(0))

    def report(self) -> Stability:
        means = {key: total / self._streams.tokens for key, total in self._sums.items()}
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
            **self._streams.report(),
            "streams": streams,
            **{key: values.tolist() for key, values in means.items()},
            **self._movement.report(list(self._starts.values())),
            "worst_sinkhorn_error": self._worst_error.tolist(),
            "heat_maps": heat_maps,
        }


def _spans(sublayers: int) -> dict[str, slice]:
    """Returns the ranges of sublayers that the paper's Figure 8 shows."""
    half = sublayers // 2
    return {
        "first": slice(0, 1),
        "middle": slice(half, half + 1),
        "last": slice(sublayers - 1, sublayers),
        "first half": slice(0, max(half, 1)),
        "second half": slice(half, sublayers),
        "all": slice(0, sublayers),
    }
