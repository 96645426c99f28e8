"""`ExpertBalancer`, which has the paper's exact rule."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from mhc_training import ExpertBalancer, ExpertBalancingCallback
from support.balancing import biases, train_in_trainer
from support.processes import ROOT
from support.runs import record, rows, train, weights
from support.small_models import BALANCED, assert_same, fresh_model, gradients, random_ids, routing_biases
from support.stock_models import stock

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def two_passes(model):
    """The loads are 32, 8, 24 and 0."""
    (bias,) = routing_biases(model)
    for forced, length in (([5, 0, 5, 0], 12), ([5, 5, 0, 0], 4)):
        bias.data.copy_(torch.tensor(forced))
        (model(ids := random_ids(length=length), labels=ids).loss * length / 16).backward()


@pytest.mark.parametrize("fields", [BALANCED, {}], ids=["trained", "frozen"])
@pytest.mark.parametrize("place", [0, 2, 3], ids=["before clipping", "after the optimizer", "after zero_grad"])
def test_one_step_by_hand(fields, place):
    model = fresh_model(num_hidden_layers=2, **fields).train()
    balancer, optimizer = ExpertBalancer(model, rate=0.25), torch.optim.AdamW(model.parameters(), lr=0.1)
    two_passes(model)
    calls = [lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9), optimizer.step, optimizer.zero_grad]
    calls.insert(place, balancer.step)
    for call in (*calls, balancer.step):  # The second step has no gradient to read.
        call()
    assert biases(model).tolist() == [[4.75, 5.25, -0.25, 0.25]]
    assert balancer.max_violation == pytest.approx(1, rel=1e-5)


def test_an_even_load_moves_nothing_though_the_micro_batches_were_uneven():
    model = fresh_model(num_hidden_layers=2, **BALANCED).train()
    balancer, (bias,) = ExpertBalancer(model, rate=0.25), routing_biases(model)
    for forced, length in (([5, 0, 5, 0], 7), ([5, 0, 0, 5], 3), ([0, 5, 5, 0], 10)):  # The loads are 20, 20, 34 and 6.
        bias.data.copy_(torch.tensor(forced))
        (model(ids := random_ids(length=length), labels=ids).loss * length / 20).backward()
    balancer.step()
    assert bias.tolist() == [0, 5, 4.75, 0.25]


def test_without_its_step_the_optimizer_moves_the_biases_and_it_only_reports():
    model = fresh_model(num_hidden_layers=2, **BALANCED).train()
    balancer, optimizer = ExpertBalancer(model), torch.optim.Adam(model.parameters(), lr=0.5, eps=1e-20)
    two_passes(model)
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step(), optimizer.zero_grad()
    assert_same(biases(model), torch.tensor([[4.5, 5.5, -0.5, 0.5]]))
    assert balancer.max_violation == pytest.approx(1, rel=1e-5)


def test_it_evens_out_a_skewed_router():
    model, ids = fresh_model(num_hidden_layers=2).train(), random_ids(8, 32)
    routing_biases(model)[0][0] = 0.3
    balancer, violations = ExpertBalancer(model, rate=0.005), []
    for _ in range(60):
        model(ids, labels=ids).loss.backward()
        balancer.step()
        violations.append(balancer.max_violation)
    assert violations[0] > 0.5
    assert min(violations[-10:]) < 0.1


def test_its_weight_overrules_the_configs_until_it_is_removed():
    model, ids = fresh_model(**BALANCED | {"sequence_loss_weight": 3}).train(), random_ids()
    by_config = gradients(model, ids)
    balancer = ExpertBalancer(model, sequence_loss_weight=0)
    name = "model.layers.1.mlp.gate.weight"
    assert_same(gradients(model, ids)[name], gradients(model.eval(), ids)[name])
    assert not torch.allclose(gradients(model.train(), ids)[name], by_config[name])
    balancer.remove()
    assert_same(gradients(model, ids), by_config)


@pytest.mark.parametrize(("own", "expected"), [(0.25, 0.25), (0, 0.001)])
def test_with_no_rate_it_takes_the_models_if_that_has_one(own, expected):
    assert ExpertBalancer(fresh_model(bias_update_rate=own)).rate == expected


def test_a_stock_model_is_refused():
    with pytest.raises(ValueError, match="give their biases no gradient"):
        ExpertBalancer(stock("deepseek_v3"))


def test_the_callback_keeps_the_biases_from_trainers_optimizer():
    model = fresh_model(**BALANCED)
    settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "learning_rate": 0.1, "label_smoothing_factor": 0.1}
    train_in_trainer(model, random_ids(16), [ExpertBalancingCallback(0.25)], **settings)
    assert set(biases(model).abs().unique().tolist()) - {0} == {0.25}


def test_a_stock_trainers_checkpoint_of_format_3_resumes_by_the_changelogs_step(tmp_path):
    """Its optimizer has no state for the biases. `expected.json` is from the unbroken run of that release."""
    sample = ROOT / "tests/data/trainer_format_3"
    expected = json.loads((sample / "expected.json").read_text())
    checkpoint = str(shutil.copytree(sample / "checkpoint-2", tmp_path / "checkpoint-2"))
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(checkpoint, bias_update_rate=0.0))
    settings = {"max_steps": 4, "learning_rate": 0.01, "per_device_train_batch_size": 2}
    ids = torch.tensor(expected["input_ids"])
    train_in_trainer(model, ids, [ExpertBalancingCallback(rate=0.005)], resume=checkpoint, **settings)
    assert_same(biases(model), torch.tensor(expected["biases"]))
    assert_same(model.eval()(ids[:1]).logits[0, -1], torch.tensor(expected["logits"]))


@pytest.mark.parametrize("settings", [{}, {"label_smoothing_factor": 0.1}], ids=["the model's loss", "Trainer's loss"])
def test_mhc_train_moves_them_by_the_rate_however_the_batch_is_split(tmp_path, settings):
    settings = settings | {"max_steps": 1, "bias_update_rate": 0.25, "sequence_loss_weight": 1.0}
    whole, split = train(tmp_path, "whole", **settings), train(tmp_path, per_device_train_batch_size=1, **settings)
    assert set(weights(whole)[BIAS].abs().tolist()) - {0} == {0.25}
    assert torch.equal(weights(split)[BIAS], weights(whole)[BIAS])
    for key in ("grad_norm", "expert_max_violation"):
        assert rows(split)[0][key] == pytest.approx(rows(whole)[0][key], rel=1e-4)


@pytest.mark.parametrize("rate", [0.0, 0.25])
def test_fine_tuning_takes_the_configs_rate(tmp_path, rate):
    base = train(tmp_path, "base", max_steps=1, bias_update_rate=rate)
    run = train(tmp_path, "run", model=str(base), initializer_range=None, max_steps=1)
    assert record(run)["recipe"]["bias_update_rate"] == rate
    assert (weights(run)[BIAS] - weights(base)[BIAS]).abs().max() == rate
    assert rows(run)[0]["expert_max_violation"] > 0
