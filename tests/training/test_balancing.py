import pytest
import torch

from mhc_training.balancing import ExpertBalancer
from support.small_models import fresh_model, gradients, random_ids


def routing_bias(model):
    return model.model.layers[1].mlp.gate.e_score_correction_bias


def test_one_step_by_hand():
    model = fresh_model(num_hidden_layers=2).train()
    routing_bias(model).copy_(torch.tensor([5, 0, 5, 0]))  # Every token takes experts 0 and 2.
    balancer = ExpertBalancer(model, rate=0.25)
    for _ in range(2):
        model(random_ids())
    assert balancer.loads[0].tolist() == [48, 0, 48, 0]
    balancer.step()
    assert routing_bias(model).tolist() == [4.75, 0.25, 4.75, 0.25]
    assert (balancer.max_violation, balancer.loads) == (1, {})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_evaluation_add_no_counts(reentrant):
    model, ids = fresh_model().train(), random_ids()
    balancer = ExpertBalancer(model, rate=0)
    gradients(model, ids)
    expected = dict(balancer.loads)
    balancer.step()

    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    gradients(model, ids)
    model.eval()(ids)
    torch.testing.assert_close(balancer.loads, expected)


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
