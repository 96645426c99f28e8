"""The kinds beside mHC, against their formulas in float64, and constraints that users register."""

import itertools
import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM

from modeling_mhc import Constraint, register_constraint
from support.processes import ROOT
from support.runs import rows, train
from support.small_models import (
    assert_same,
    fresh_model,
    gradients,
    is_connection,
    random_ids,
    small_config,
    stirred_model,
)

KINDS = ["hc", "lite", "identity", "kronecker"]
pytestmark = pytest.mark.usefixtures("only_built_in_kinds")


def expected_maps(kind, connection, x):
    """For one token's streams `[4, C]`."""
    fn, base, scale = (parameter.detach().double() for parameter in (connection.fn, connection.base, connection.scale))
    if kind == "hc":
        dynamic = torch.tanh(fn @ (x / x.square().mean(1, keepdim=True).sqrt()).T)
        res = scale[2] * dynamic[2:] + base[8:].view(4, 4).T
        return scale[0] * dynamic[0] + base[:4], scale[1] * dynamic[1] + base[4:8], res
    z = fn @ x.flatten() / x.square().mean().sqrt()
    res = identity = torch.eye(4).double()
    if kind == "kronecker":
        keeps = (scale[2] * z[8:] + base[8:]).view(2, 2).softmax(-1)[:, 0]
        res = torch.kron(*(torch.tensor([[p, 1 - p], [1 - p, p]]) for p in keeps))
    if kind == "lite":
        shares = (scale[2] * z[8:] + base[8:]).softmax(0)
        orders = itertools.permutations(range(4))
        res = sum(share * identity[list(order)] for share, order in zip(shares, orders, strict=True))
    return (scale[0] * z[:4] + base[:4]).sigmoid() + 1e-6, 2 * (scale[1] * z[4:8] + base[4:8]).sigmoid(), res


@pytest.mark.parametrize("kind", KINDS)
def test_a_connection_follows_its_formula(kind):
    connection, streams = stirred_model(hc_kind=kind).model.layers[0].ffn_hc, torch.randn(1, 4, 32)
    hidden, carry = connection.read((streams,))
    (new,), maps = connection.write(carry, hidden.tanh()), connection.maps(carry)
    x = streams[0].double()
    pre, post, res = expected = expected_maps(kind, connection, x)
    assert_same([each[0].double() for each in maps], list(expected))
    assert_same(new[0].double(), res @ x + torch.outer(post, torch.tanh(pre @ x)))


@pytest.mark.parametrize("kind", ["mhc", *KINDS, "single_pass", "depth_attention", "embedding_skip"])
def test_a_seed_gives_every_kind_the_baselines_weights_and_logits(kind):
    models = [(torch.manual_seed(3), fresh_model(hc_kind=name))[1] for name in ("residual", kind)]
    shared = {name: value for name, value in models[1].state_dict().items() if not is_connection(name)}
    torch.testing.assert_close(shared, dict(models[0].state_dict()), atol=0, rtol=0)
    ids = random_ids()
    torch.testing.assert_close(models[1](ids).logits, models[0](ids).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_the_same_fused_and_recomputed(kind):
    model, ids = stirred_model(hc_kind=kind, num_hidden_layers=2), random_ids()
    model.set_hc_backend("reference")
    expected = gradients(model, ids)
    model.set_hc_backend("cpu")
    with torch.profiler.profile() as recording:
        assert_same(gradients(model, ids), expected)
    assert {"_Step", "_StepBackward"} <= {event.name for event in recording.events()}
    model.enable_stream_recompute(3)
    assert_same(gradients(model, ids), expected)


@pytest.mark.parametrize("kind", [*KINDS, "single_pass", "gated", "depth_attention", "embedding_skip", "orthogonal"])
def test_trains_saves_loads_and_generates(tmp_path, kind):
    runpy.run_path(str(ROOT / "examples/orthogonal.py"))
    run = train(tmp_path, hc_kind=kind, max_steps=8)
    assert rows(run)[-1]["loss"] < rows(run)[0]["loss"]
    model, report = AutoModelForCausalLM.from_pretrained(run, output_loading_info=True)
    assert not any(report.values())
    assert all(weight.any() for weight in model.model.layers[1].attn_hc.parameters())
    ids = random_ids()
    cached, plain = (model.generate(ids, max_new_tokens=4, do_sample=False, use_cache=use) for use in (True, False))
    assert torch.equal(cached, plain)
    assert model.bfloat16()(ids).logits.isfinite().all()
    if kind == "orthogonal":
        res = model(ids, output_hc_maps=True).hc_maps[2].res
        assert_same(res @ res.mT, torch.eye(4).expand_as(res))
        assert (res - torch.eye(4)).abs().max() > 1e-3


def test_lite_refuses_too_many_permutations():
    with pytest.raises(
        ValueError, match=r"hc_mult must be one of 1, 2, 3, 4, 5, 6 for lite, since it weighs all n! permutations"
    ):
        small_config(hc_kind="lite", hc_mult=7)


@pytest.mark.parametrize(("name", "message"), [("mhc", "already"), ("a/b", "a-z"), ("", "a-z")])
def test_a_bad_name_is_refused(name, message):
    with pytest.raises(ValueError, match=message):
        register_constraint(name)(Constraint)


def test_a_constraint_of_the_wrong_shape_is_named():
    @register_constraint("flat")
    class Flat(Constraint):
        def initial_logits(self):
            return torch.zeros(16)

        def __call__(self, logits):
            return logits

    with pytest.raises(ValueError, match=r"Flat must return shape \[2, 12, 4, 4\]"):
        fresh_model(hc_kind="flat")(random_ids())
