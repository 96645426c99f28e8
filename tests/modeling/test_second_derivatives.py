"""Hessian-vector products on the reference backend, against differences of the gradient in float64."""

import pytest
import torch
from torch import nn

from modeling_mhc.loss import summed_loss
from support.kernel_cases import relative_error
from support.small_models import random_ids, stirred_model

CASES = {
    "multi-token prediction": ({"num_mtp_layers": 1}, {}),
    "skip_logits, tied": ({"tie_word_embeddings": True}, {"skip_logits": True}),
    "balancing": ({"bias_update_rate": 0.001, "sequence_loss_weight": 3.0}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_every_way_to_a_hessian_vector_product_is_right(case):
    fields, options = CASES[case]
    model, ids = stirred_model(num_hidden_layers=2, **fields).double().train(), random_ids(length=6)
    model.set_hc_backend("reference"), model.set_attn_implementation("eager")
    model.set_experts_implementation("batched_mm")
    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    # A small direction vector reveals any error that does not scale with it.
    direction = {name: 0.01 * torch.randn_like(weight) for name, weight in weights.items()}

    def loss(weights):
        return torch.func.functional_call(model, weights, (ids,), {"labels": ids, "use_cache": False} | options).loss

    def gradient(step, create_graph=False):
        moved = {name: (weights[name] + step * direction[name]).requires_grad_() for name in weights}
        return torch.autograd.grad(loss(moved), list(moved.values()), create_graph=create_graph), list(moved.values())

    def flat(tensors):
        return torch.cat([each.flatten() for each in tensors])

    def slope(weights):
        return flat(torch.func.grad(loss)(weights).values()) @ flat(direction.values())

    # Transformers' norms, routers and loss round to float32, which dictates the step size and the tolerance.
    expected = (flat(gradient(2e-3)[0]) - flat(gradient(-2e-3)[0])) / 4e-3
    first, leaves = gradient(0, create_graph=True)
    products = {
        "autograd.grad twice": torch.autograd.grad(
            flat(first) @ flat(direction.values()), leaves, materialize_grads=True
        ),
        "func.grad twice": torch.func.grad(slope)(weights).values(),
        "func.jvp of func.grad": torch.func.jvp(torch.func.grad(loss), (weights,), (direction,))[1].values(),
    }
    for way, product in products.items():
        assert relative_error(flat(product), expected) < 2e-3, way


@pytest.mark.parametrize("is_head_trained", [True, False])
def test_the_chunked_loss_passes_gradgradcheck(is_head_trained):
    head, targets = nn.Linear(3, 5, bias=False).double(), torch.tensor([1, -100, 4, 0])
    weight, hidden = head.weight.detach(), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    del head.weight

    def loss(hidden, weight):
        head.weight = weight
        return summed_loss(head, hidden, targets, "auto")

    assert torch.autograd.gradgradcheck(loss, (hidden, weight.requires_grad_(is_head_trained)))


def test_vmap_gives_each_rows_gradient():
    model, ids = stirred_model(num_hidden_layers=2, num_mtp_layers=1, sequence_loss_weight=3.0).train(), random_ids()
    model.set_hc_backend("reference"), model.set_attn_implementation("eager")
    model.set_experts_implementation("batched_mm")
    name, causal = "model.layers.1.mlp.gate.weight", torch.full((1, 1, 12, 12), -torch.inf).triu(1)

    def loss(weight, row):
        inputs = {"input_ids": row[None], "labels": row[None], "attention_mask": causal, "use_cache": False}
        return torch.func.functional_call(model, {name: weight}, (), inputs).loss

    weight = model.get_parameter(name)
    expected = torch.stack([torch.autograd.grad(loss(weight, row), weight)[0] for row in ids])
    assert relative_error(torch.func.vmap(torch.func.grad(loss), (None, 0))(weight.detach(), ids), expected) < 1e-5
