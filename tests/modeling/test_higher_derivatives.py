"""Second derivatives, forward mode and `torch.func` are right, or an error that names the `reference` backend."""

from functools import partial

import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.utils.checkpoint import checkpoint

from mhc_kernels import hyper_connect
from mhc_kernels.connect import read, rms_norm
from mhc_kernels.reference import Norm
from support.checks import with_no_verdicts
from support.kernel_cases import FUSED, device_for, make_case, relative_error, with_free_maps
from support.small_models import stirred_model

KINDS = ["mhc", "hc", "lite", "identity", "residual", "single_pass", "kronecker", "gated", "depth_attention"]


def by_grad_twice(loss, x, direction):
    (gradient,) = torch.autograd.grad(loss(x := x.detach().requires_grad_()), x, create_graph=True)
    return torch.autograd.grad(gradient, x, direction)[0]


def by_backward_twice(loss, x, direction):
    loss(x := x.detach().requires_grad_()).backward(create_graph=True, inputs=[x])
    gradient, x.grad = x.grad, None
    gradient.backward(direction, inputs=[x])
    return x.grad


def by_torch_func(loss, x, direction):
    return torch.func.jvp(torch.func.grad(loss), (x,), (direction,))[1]


def by_differences(loss, x, direction, step=1e-3):
    """Central differences of the gradient, of the fourth order."""
    at = {steps: functional.vjp(loss, x + steps * step * direction)[1] for steps in (-2, -1, 1, 2)}
    return (8 * (at[1] - at[-1]) - (at[2] - at[-2])) / (12 * step)


BY_AUTOGRAD = {
    "grad": by_grad_twice,
    "backward": by_backward_twice,
    "vhp": lambda *args: functional.vhp(*args)[1],
    "hvp": lambda *args: functional.hvp(*args)[1],
    "hessian": lambda loss, x, direction: torch.tensordot(functional.hessian(loss, x), direction, x.ndim),
    "checkpointed": lambda loss, *args: by_grad_twice(partial(checkpoint, loss, use_reentrant=False), *args),
}
pytestmark = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")


def loss_of(backend, part, case):
    """A function of the streams, whose last term would hide a lost derivative of the others."""
    _, fn, base, scale, _ = case

    def only_the_projection(x):  # This isolates the projection's gradient from the other kernels.
        found = []
        read(x, lambda x, project: found.append(project(x, fn, 1e-6)) or found[0], backend)
        return found[0]

    parts = {
        "step": lambda x: hyper_connect(x, torch.tanh, fn, base, scale, iters=2, backend=backend),
        "write": lambda x: hyper_connect(case.streams, lambda _: x[:, 0], fn, base, scale, iters=2, backend=backend),
        "gather": lambda x: read(x, lambda *_: base.expand(len(x), -1), backend)[0],
        "own maps": lambda x: with_free_maps(x, torch.tanh, fn, base, scale, backend),
        "projection": only_the_projection,
        "norm": lambda x: rms_norm(x, Norm(fn[0, : x.shape[-1]], 1e-6, x.dtype), backend),
    }
    return lambda x: parts[part](x).sin().sum() + x.pow(3).sum()


PARTS = ["step", "write", "gather", "own maps", "projection", "norm"]


@pytest.mark.parametrize("part", PARTS)
def test_every_route_is_refused_on_the_cpu_kernels_and_right_on_the_reference(part):
    case = make_case((1,), width=8)
    exact = case.to(torch.float64)
    expected = by_differences(loss_of("reference", part, exact), exact.streams, exact.upstream)
    for name, route in (BY_AUTOGRAD | {"torch.func": by_torch_func}).items():
        actual = route(loss_of("reference", part, exact), exact.streams, exact.upstream)
        assert relative_error(actual, expected) < 1e-7, name
        with pytest.raises(RuntimeError, match="'reference'"):
            route(loss_of("cpu", part, case), case.streams, case.upstream)


@pytest.mark.parametrize("backend", FUSED)
def test_a_recorded_gradient_keeps_its_value_and_refuses_every_source(backend):
    streams, *weights, upstream = (each.requires_grad_() for each in make_case((2,)).to(device_for(backend)))
    output = hyper_connect(streams, torch.tanh, *weights, iters=1, backend=backend)
    (plain,) = torch.autograd.grad(output, streams, upstream, retain_graph=True)
    (recorded,) = torch.autograd.grad(output, streams, upstream, create_graph=True)
    assert torch.equal(recorded, plain)
    for source in (streams, *weights, upstream):
        with pytest.raises(RuntimeError, match=r"no second derivatives.*'reference'"):
            torch.autograd.grad(recorded.sum(), source, allow_unused=True, retain_graph=True)


@pytest.mark.parametrize("part", ["step", "own maps", "norm"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_keeps_its_tangents(part, mode, caplog):
    case = make_case((2,), width=8)
    exact = case.to(torch.float64)
    expected = (functional.vjp(loss_of("reference", part, exact), exact.streams)[1] * exact.upstream).sum()
    with with_no_verdicts(), mode(), forward_ad.dual_level():
        dual = forward_ad.make_dual(case.streams, case.upstream)
        assert relative_error(forward_ad.unpack_dual(loss_of("auto", part, case)(dual)).tangent, expected) < 1e-5
        with pytest.raises(RuntimeError, match=r"forward-mode.*'reference'"):
            loss_of("cpu", part, case)(dual)
    assert "forward-mode" in caplog.text


def test_batched_gradients_are_refused():
    case = make_case((1,), width=8)
    with pytest.raises(RuntimeError, match="'reference'"):
        functional.jacobian(loss_of("cpu", "step", case), case.streams, vectorize=True)


@pytest.mark.parametrize(("kind", "recomputes"), [*((kind, False) for kind in KINDS), ("mhc", True)])
def test_a_models_hessian_vector_product(kind, recomputes):
    fields = {"num_hidden_layers": 1, "hc_sinkhorn_iters": 2, "attn_implementation": "eager"}
    model, (x, direction) = stirred_model(hc_kind=kind, **fields), torch.randn(2, 1, 3, 32)
    if recomputes:
        model.enable_stream_recompute(2)

    def loss(x):
        return model(inputs_embeds=x, use_cache=False).logits.logsumexp(-1).sum()

    with pytest.raises(RuntimeError, match="'reference'"):
        by_grad_twice(loss, x, direction)
    on_default = by_torch_func(loss, x, direction)
    model.set_hc_backend("reference")
    on_reference = by_grad_twice(loss, x, direction)

    model.double()
    expected = by_differences(loss, x.double(), direction.double())  # Transformers' norms still round to float32.
    for actual in (on_default, on_reference):
        assert relative_error(actual, expected) < 1e-3
