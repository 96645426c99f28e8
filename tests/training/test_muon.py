"""`--optim muon`, against torch's own optimizers on one matrix at a time."""

import copy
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
    """Views, as a checkpoint holds them."""
    if ".experts." not in name:
        return [tensor]
    return [part for expert in tensor for part in expert.chunk(2 if "gate_up" in name else 1)]


@pytest.mark.parametrize(
    "make", [partial(fresh_model, hc_collapse="learned"), lambda: add_hyper_connections(stock("qwen3_moe"))]
)
def test_it_takes_the_projections_and_experts_alone(make):
    model = make()
    hidden = hidden_matrices(model)
    assert {name for name, weight in model.named_parameters() if weight in hidden} == {
        name for name, _ in model.named_parameters() if "_proj" in name
    }


def test_each_expert_steps_as_torchs_muon_and_the_rest_as_adamw(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # Torch's would round to it, on a CPU too.
    model = stirred_model()
    twin = copy.deepcopy(model).requires_grad_(False)
    groups = parameter_groups(model, 0.1, learning_rate=0.01, embedding_lr_scale=10, hc_lr_scale=3)
    ours, theirs, views = Muon(with_muon_groups(groups, model), **ADAM), [], {}
    for name, weight in twin.named_parameters():
        views[name] = matrices_of(name, weight)
        if "_proj" in name:
            theirs.append(torch.optim.Muon(views[name], lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"))
        else:
            rate = 0.1 if "embed" in name else 0.03 if "_hc." in name else 0.01
            theirs.append(torch.optim.AdamW([weight], **ADAM | {"lr": rate}, weight_decay=0.1 * (weight.ndim > 1)))

    for _ in range(3):
        for name, weight in model.named_parameters():
            weight.grad = torch.randn_like(weight)
            if ".experts." in name:  # One that got no token, and one that would drown the rest.
                weight.grad[0], weight.grad[1] = 0, 1000 * weight.grad[1]
            for view, gradient in zip(views[name], matrices_of(name, weight.grad), strict=True):
                view.grad = gradient.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-6)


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
