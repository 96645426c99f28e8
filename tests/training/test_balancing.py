import pytest
import torch

from mhc_training import ExpertBalancer
from modeling_mhc.hf_compat import enable_checkpointing
from support.small_models import assert_same, fresh_model, gradients, random_ids


def routing_bias(model):
    return model.model.layers[1].mlp.gate.e_score_correction_bias


def loads(model):
    return [sum(layer.mlp.gate.loads_by_device.values()) for layer in model.model.layers[1:]]


def test_one_step_by_hand():
    model = fresh_model(num_hidden_layers=2).train()
    balancer = ExpertBalancer(model, rate=0.25)
    for chosen, length in (([5, 0, 5, 0], 12), ([5, 5, 0, 0], 4)):  # Loads of 32, 8, 24 and 0 over the two passes.
        routing_bias(model).copy_(torch.tensor(chosen))
        model(random_ids(length=length))
    for _ in range(2):  # The second has nothing to count.
        balancer.step()
        assert routing_bias(model).tolist() == [4.75, 5.25, -0.25, 0.25]
        assert balancer.max_violation == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_evaluation_add_no_counts(reentrant):
    model, ids, other = fresh_model().train(), random_ids(), random_ids()
    balancer = ExpertBalancer(model, rate=0, sequence_loss_weight=0)
    gradients(model, ids)
    expected = loads(model)
    balancer.step()

    enable_checkpointing(model, {"use_reentrant": reentrant})
    gradients(model, ids)
    with torch.no_grad():
        model(other)
    model.eval()(other)
    torch.testing.assert_close(loads(model), expected)
    assert expected[0].sum() == 2 * ids.numel()


def test_it_evens_out_a_skewed_router():
    model, ids = fresh_model(num_hidden_layers=2).train(), random_ids(8, 32)
    routing_bias(model)[0] = 0.3
    balancer, violations = ExpertBalancer(model, rate=0.005), []
    for _ in range(60):
        model(ids)
        balancer.step()
        violations.append(balancer.max_violation)
    assert violations[0] > 0.8
    assert violations[-1] < 0.1


def loss_from_the_formula(model, ids):
    output, total = model(ids, labels=ids, output_router_logits=True), 0
    for logits in output.router_logits:
        for scores in logits.sigmoid().chunk(len(ids)):
            tokens, experts = scores.shape
            for i in range(experts):
                f = experts / (2 * tokens) * (scores.topk(2).indices == i).sum()
                total = total + f * (scores[:, i] / scores.sum(-1)).mean() / len(ids)
    return output.loss, total


@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_sequence_wise_loss_is_the_formulas_and_changes_only_the_gradient(checkpointing):
    model, ids = fresh_model(sequence_loss_weight=0).train(), random_ids()
    routing_bias(model)[0] = 0.5  # It decides the routing, and must not enter the counts.
    plain, balance = loss_from_the_formula(model, ids)
    expected = torch.autograd.grad(plain + 3 * balance, list(model.parameters()))

    balancer = ExpertBalancer(model, sequence_loss_weight=3)
    if checkpointing:
        enable_checkpointing(model)
    assert_same(tuple(gradients(model, ids).values()), expected)
    assert_same(balancer.sequence_loss, 3 * balance)
    assert model(ids, labels=ids, return_dict=False)[0] == plain

    model.zero_grad()
    for row in ids.split(1):  # As Trainer accumulates.
        model(row, labels=row, num_items_in_batch=ids[:, 1:].numel()).loss.backward()
    assert_same(tuple(parameter.grad for parameter in model.parameters()), expected)


def test_padding_counts_for_nothing():
    model, ids = fresh_model().train(), random_ids(batch=1)
    balancer, results = ExpertBalancer(model, rate=0, sequence_loss_weight=1), []
    for inputs in ((ids[:, :7],), (ids, (torch.arange(12) < 7)[None])):
        model(*inputs)
        results.append((balancer.sequence_loss, loads(model)))
        balancer.step()
    assert_same(*results)


def test_reentrant_checkpointing_is_refused_since_it_would_lose_the_loss():
    model = fresh_model().train()
    enable_checkpointing(model, {"use_reentrant": True})
    balancer = ExpertBalancer(model)
    with pytest.raises(ValueError, match="use_reentrant=False"):
        gradients(model, random_ids())
    balancer.remove()
    gradients(model, random_ids())
