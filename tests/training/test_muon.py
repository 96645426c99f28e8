"""`--optim muon`, against torch's own optimizers on one matrix at a time."""

from functools import partial
from signal import SIGTERM, raise_signal

import pytest
import torch

from mhc_cli.main import main
from mhc_training import parameter_groups
from mhc_training.loop.trainer import RecipeTrainer
from mhc_training.muon import Muon, _orthogonalised, hidden_matrices, with_muon_groups
from modeling_mhc import add_hyper_connections
from support.runs import record, rows, train, train_command, weights
from support.small_models import fresh_model, stirred_model
from support.stock_models import stock

ADAM = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-20}


def matrices_of(name, tensor):
    """The rows of each, in the sizes of the test's models."""
    rows = torch.arange(tensor.shape[:-1].numel()).view(tensor.shape[:-1])
    if ".experts." in name:
        return [part for expert in rows for part in expert.chunk(2 if "gate_up" in name else 1)]
    if "kv_b_proj" in name:  # Each of two heads has 8 rows of keys, and then 16 of values.
        return [torch.cat([rows[:8], rows[24:32]]), torch.cat([rows[8:24], rows[32:]])]
    sizes = {"gate_up_proj": [48, 48], "qkv_proj": [32, 16, 16], "kv_a_proj_with_mqa": [16, 8]}
    return rows.split(sizes.get(name.split(".")[-2], len(rows)))


@pytest.mark.parametrize(
    "make", [partial(fresh_model, hc_collapse="learned"), lambda: add_hyper_connections(stock("qwen3_moe"))]
)
def test_it_takes_the_projections_and_experts_alone(make):
    model = make()
    hidden = hidden_matrices(model)
    assert {name for name, weight in model.named_parameters() if weight in hidden} == {
        name for name, _ in model.named_parameters() if "_proj" in name
    }


@pytest.mark.parametrize("make", [stirred_model, lambda: add_hyper_connections(stock("phi3"))])
def test_each_matrix_steps_as_torchs_muon_and_the_rest_as_adamw(monkeypatch, make):
    # torch.optim.Muon would round to bfloat16, even on a CPU.
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    model = make()
    groups = parameter_groups(model, 0.1, learning_rate=0.01, embedding_lr_scale=10, hc_lr_scale=3)
    ours, theirs, twins = Muon(with_muon_groups(groups, model), hidden_matrices(model), **ADAM), [], []
    for name, weight in model.named_parameters():
        if "_proj" in name:
            kind, rate = partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"), 0.01
        else:
            kind, rate = (
                partial(torch.optim.AdamW, **ADAM),
                0.1 if "embed" in name else 0.03 if "_hc." in name else 0.01,
            )
        for rows_of_one in matrices_of(name, weight) if "_proj" in name else [slice(None)]:
            twin = torch.atleast_2d(weight.detach()).flatten(0, -2)[rows_of_one].clone()
            twins.append((weight, rows_of_one, twin))
            theirs.append(kind([twin], lr=rate, weight_decay=0.1 * (weight.ndim > 1)))

    for _ in range(3):
        for name, weight in model.named_parameters():
            weight.grad = torch.randn_like(weight)
            if ".experts." in name:  # Expert 0 got no tokens, and expert 1's gradient dwarfs the others'.
                weight.grad[0], weight.grad[1] = 0, 1000 * weight.grad[1]
        for weight, rows_of_one, twin in twins:
            twin.grad = torch.atleast_2d(weight.grad).flatten(0, -2)[rows_of_one].clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for weight, rows_of_one, twin in twins:
        torch.testing.assert_close(torch.atleast_2d(weight).flatten(0, -2)[rows_of_one], twin, rtol=0, atol=1e-6)


def test_the_hidden_matrices_are_one_group_in_the_models_order():
    model = fresh_model()
    *adamw, muon = with_muon_groups(parameter_groups(model), model)
    names = {weight: name for name, weight in model.named_parameters()}
    assert [names[weight] for weight in muon["params"]] == [name for name in names.values() if "_proj" in name]
    assert [group.get("use_muon") for group in (*adamw, muon)] == [None, None, True]


def test_a_process_may_hold_no_expert():
    assert _orthogonalised(torch.empty(0, 8, 4)).shape == (0, 8, 4)


def test_a_run_resumes_bit_for_bit(tmp_path, monkeypatch, refusal):
    settings = {"optim": "muon", "embedding_lr_scale": 7, "hc_lr_scale": 2}
    whole, step = train(tmp_path, "whole", **settings), RecipeTrainer.training_step
    assert record(whole)["training_arguments"]["optim"] == "muon"
    assert "momentum" in str(torch.load(whole / "checkpoint-6/optimizer.pt")["state"])

    def stopping(trainer, *args):
        if trainer.state.global_step == 2:
            raise_signal(SIGTERM)
        return step(trainer, *args)

    monkeypatch.setattr(RecipeTrainer, "training_step", stopping)
    assert main(train_command(tmp_path, "parts", **settings)) == 128 + SIGTERM
    resume = ["train", "--output-dir", str(tmp_path / "parts"), "--resume"]
    assert "optim = 'muon'" in refusal(*resume, "--optim", "adamw_torch")
    assert "embedding_lr_scale = 7" in refusal(*resume, "--embedding-lr-scale", 1)
    assert main(resume) == 0
    torch.testing.assert_close(weights(tmp_path / "parts"), weights(whole), rtol=0, atol=0)
    assert rows(tmp_path / "parts")[-1]["eval_loss"] == rows(whole)[-1]["eval_loss"]
