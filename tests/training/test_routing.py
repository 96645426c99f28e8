"""That routers learn in `mhc train`, from the same loss however a batch is split."""

import json
from unittest import mock

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from mhc_cli.main import main
from mhc_training.loop.trainer import RecipeTrainer
from mhc_training.routing import mean_switch_loss
from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM, add_hyper_connections
from support.processes import two_ranks
from support.runs import in_children, record, rows, sentences, train, weights, write_json_lines
from support.small_models import assert_same, fresh_model, random_ids
from support.stock_models import saved, stock


def test_the_loss_is_transformers_for_each_layer_and_sequence():
    logits = [torch.randn(3 * 5, 4) for _ in range(2)]
    each = [load_balancing_loss_func((sequence,), 4, 2) for layer in logits for sequence in layer.chunk(3)]
    assert_same(mean_switch_loss(logits, 2, torch.ones(3, 5, dtype=torch.bool)), torch.stack(each).mean())


def test_two_layers_that_overload_different_experts_do_not_cancel():
    """Each has the loads (1, 0) and the probabilities (3/4, 1/4), so 2 * 3/4. Pooled, they would look even."""
    first = torch.tensor([[3.0, 1.0]] * 4).log()
    assert float(mean_switch_loss([first, first.flip(-1)], 1, torch.ones(1, 4, dtype=torch.bool))) == pytest.approx(1.5)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_one_step_has_the_balance_loss_once_however_the_batch_is_split(tmp_path, family):
    """One step of SGD at a learning rate of 1 shows the gradient. The expected one is by Transformers' own function."""
    model = add_hyper_connections(stock(family, vocab_size=300, router_aux_loss_coef=2.0))
    base, batches = saved(model, tmp_path / "base"), []
    config = tmp_path / "run.json"
    settings = {"model": str(base), "data": str(write_json_lines(tmp_path / "text.jsonl", sentences(100)))}
    settings |= {"output_router_logits": True, "optim": "sgd", "learning_rate": 1, "warmup_steps": 0, "max_steps": 1}
    settings |= {"max_grad_norm": 0, "weight_decay": 0, "sequence_length": 16, "global_batch_size": 8}
    config.write_text(json.dumps(settings))

    def run(name, at_once, *flags, environments=({},)):
        command = ["train", "--config", str(config), "--output-dir", str(tmp_path / name), *flags]
        command += ["--per-device-train-batch-size", str(at_once)]
        if len(environments) == 1:
            assert main(command) == 0
        else:
            assert in_children(command, environments=environments)[0] == [0, 0]
        return {key: value for key, value in weights(tmp_path / name).items() if key.endswith("gate.weight")}

    step = RecipeTrainer.run_micro_batch
    with mock.patch.object(RecipeTrainer, "run_micro_batch", lambda *call: batches.append(call[2]) or step(*call)):
        whole = run("whole", 8)
    ids = batches[0]["input_ids"]
    output = model.train()(ids, labels=ids, output_router_logits=True, router_aux_loss_coef=0)
    experts, top_k = model.num_experts, model.num_experts_per_tok
    each = [
        load_balancing_loss_func((part,), experts, top_k) for layer in output.router_logits for part in layer.chunk(8)
    ]
    (output.loss + 2.0 * torch.stack(each).mean()).backward()
    routers = [layer.mlp.gate.weight for layer in model.model.layers]
    assert_same([whole[key] for key in sorted(whole)], [router.detach() - router.grad for router in routers])
    assert rows(tmp_path / "whole")[-1]["loss"] == pytest.approx(output.loss.item(), rel=1e-5)

    assert_same(run("split", 1), whole)
    if family == "mixtral":
        assert_same(run("two", 2, environments=two_ranks()), whole)
    else:  # With label smoothing, Trainer computes the loss itself.
        assert_same(run("smoothed", 2, "--label-smoothing-factor", "1e-9"), whole)


def router_gradient(model):
    model.eval()(ids := random_ids(), labels=ids).loss.backward()
    return model.model.layers[1].mlp.gate.weight.grad.norm()


def test_a_router_that_chooses_one_expert_learns(tmp_path):
    assert router_gradient(fresh_model(num_experts_per_tok=1)) > 1e-3
    assert router_gradient(fresh_model(num_experts_per_tok=1, norm_topk_prob=True)) < 1e-6
    assert record(train(tmp_path, num_experts_per_tok=1, max_steps=1))["model"]["norm_topk_prob"] is False
    assert MHCDeepseekV3Config().norm_topk_prob is True


@pytest.mark.parametrize(("stored", "expected"), [({}, True), ({"norm_topk_prob": None}, False)])
def test_a_stored_model_with_one_expert_keeps_its_function(tmp_path, stored, expected):
    stock("deepseek_v3", num_experts_per_tok=1).save_pretrained(tmp_path)
    fields = json.loads((tmp_path / "config.json").read_text())
    del fields["norm_topk_prob"]
    (tmp_path / "config.json").write_text(json.dumps(fields | stored))
    assert MHCDeepseekV3ForCausalLM.from_pretrained(tmp_path).config.norm_topk_prob is expected


@pytest.mark.parametrize("flags", ["--norm-topk-prob true", "--model-type mixtral"])
def test_a_router_that_cannot_learn_is_refused(refusal, flags):
    assert "routers cannot learn" in refusal("train", "--dry-run", "--num-experts-per-tok", "1", *flags.split())


def test_reentrant_checkpointing_would_lose_the_balance_loss(refusal):
    flags = "--activation-checkpointing", "--activation-checkpointing-kwargs", "{use_reentrant: true}"
    assert "Unset use_reentrant" in refusal("train", "--dry-run", "--model-type", "mixtral", *flags)
