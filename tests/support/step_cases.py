"""Two connections in a row, on a backend with the write fused into the next read or not, and by `reference.step`."""

from functools import partial

import torch

from mhc_kernels import arguments, ops, reference
from mhc_kernels.connect import read
from mhc_kernels.reference import EXCHANGES, FREE, IDENTITY, PERMUTATIONS, SINKHORN, Norm, Settings, Weights
from support.kernel_cases import device_for

GATES = {
    "mhc": SINKHORN,
    "identity": IDENTITY,
    "lite": PERMUTATIONS,
    "hc": FREE,
    "kronecker": EXCHANGES,
    "single_pass": SINKHORN,
}


def settings_for(kind, iters=3):
    post = {"post_magnitude": 1.5, "post_offset": 0.1} if kind == "identity" else {}  # As HY-V4 may have them.
    return Settings(iters, 1e-6, 1e-6, gate=GATES[kind], is_delayed=kind == "single_pass", **post)


def make_inputs(kind, tokens, n, width, dtype):
    """The upstream gradient, and all that takes one."""
    rows = reference.count_rows(n, GATES[kind])
    shape = (n + 2, width) if kind == "hc" else (rows, n * width)
    inputs = {"streams": torch.randn(tokens, n, width).to(dtype)}
    if kind == "single_pass":
        inputs["first_maps"] = torch.rand(tokens, n * (n + 2))
    for place in "01":
        inputs |= {
            f"fn{place}": torch.randn(shape) / shape[1] ** 0.5,
            f"base{place}": torch.randn(rows),
            f"scale{place}": torch.tensor([0.8, 1.2, 1.0]),
            f"norm_weight{place}": (1 + 0.3 * torch.randn(width)).to(dtype),
        }
    return torch.randn(tokens, n, width).to(dtype), inputs


def results(way, kind, upstream, inputs, has_norm=True, is_fused=True):
    """`way` is a backend, or "float64"."""
    place = torch.float64 if way == "float64" else device_for(way)
    leaves = {
        name: each.to(place).requires_grad_() for name, each in inputs.items() if has_norm or "norm_weight" not in name
    }
    settings, dtype = settings_for(kind), leaves["streams"].dtype
    streams, output, maps = leaves["streams"], None, leaves.get("first_maps")
    for index in range(2):
        weights = Weights(*(leaves[f"{name}{index}"] for name in ("fn", "base", "scale")), settings)
        norm = Norm(leaves[f"norm_weight{index}"], 1e-5, dtype) if has_norm else None
        if way == "float64":
            streams, hidden, maps = reference.step(streams, output, maps, weights, norm)
            output = hidden.tanh()
        else:
            hidden, carry, writer = read(streams, weights, way, norm, read_maps=maps)
            maps = carry[1] if settings.is_delayed else None
            streams = (writer, carry, hidden.tanh()) if is_fused and not index else writer(carry, hidden.tanh())[0]
    if way == "float64":
        streams = reference.step(streams, output, maps, weights, None)[0]
    gradients = torch.autograd.grad(streams, list(leaves.values()), upstream.to(place))
    return {name: each.detach().cpu() for name, each in zip(["output", *leaves], [streams, *gradients], strict=True)}


def launches_for(streams, settings):
    """Each launch that both fused backends have, with random inputs. The steps are one alone and one within a model."""
    *tokens, n, width = streams.shape
    random, rows = partial(torch.randn, device=streams.device), reference.count_rows(n, settings.gate)
    grad, hidden, maps = torch.randn_like(streams), random(*tokens, width).to(streams), random(*tokens, n * (n + 2))
    alone = arguments.StepInputs(
        streams=streams,
        branch_output=None,
        last_maps=None,
        read_maps=maps if settings.is_delayed else None,
        fn=random(rows, n * width),
        base=random(rows),
        scale=random(3),
        norm_weight=None,
        input_norm_eps=1e-6,
        input_dtype=streams.dtype,
        settings=settings,
    )
    within = alone._replace(branch_output=hidden, last_maps=maps, norm_weight=random(width).to(streams))
    outputs = arguments.StepOutputs(streams, branch_input=hidden, maps=maps, projection=random(*tokens, rows + n + 1))
    for inputs in (alone, within):
        saved = arguments.saved_for_backward(inputs, outputs)
        yield ops.step, inputs
        yield ops.step_backward, arguments.StepBackwardInputs(grad, hidden, maps, settings=settings, **saved)
    yield ops.write, arguments.WriteInputs(streams, hidden, maps)
    yield ops.write_backward, arguments.WriteBackwardInputs(grad, streams, hidden, maps)
    yield ops.gather, arguments.GatherInputs(streams, maps)
    yield ops.gather_backward, arguments.GatherBackwardInputs(grad, hidden, streams, maps)
