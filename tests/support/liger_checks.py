"""Liger's patches, with its fused loss in Triton's interpreter, against the same models without them."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from liger_kernel import transformers as liger
from transformers.integrations.liger import apply_liger_kernel

from modeling_mhc import add_hyper_connections
from support.small_models import assert_same, gradients, random_ids, stirred_model
from support.stock_models import stir, stock

MODELS = {
    "llama": lambda: stir(add_hyper_connections(stock("llama", num_hidden_layers=1))),
    "deepseek_v3 with a block": lambda: stirred_model(num_hidden_layers=1, num_mtp_layers=1),
    "deepseek_v3": lambda: stirred_model(num_hidden_layers=2, sequence_loss_weight=3.0),
}


def build(name):
    torch.manual_seed(0)
    return MODELS[name]().train()


def check(model, expected, scale=1.0):
    layer = model.model.layers[0]
    for module in (model.model.norm, layer.input_layernorm, layer.mlp):
        assert module.forward.__module__.startswith("liger_kernel"), module
    has_block = bool(getattr(model, "mtp", None))
    assert (model(ids, labels=ids).logits is not None) == has_block  # The fused loss makes none.
    model.zero_grad()
    (scale * model(ids, labels=ids, use_cache=False).loss).backward()
    assert_same({name: weight.grad / scale for name, weight in model.named_parameters()}, expected)


def experts_in_pytorch(x, gate_up, down, chosen, weights):
    gate, up = torch.einsum("tc,tkoc->tko", x, gate_up[chosen.long()]).chunk(2, -1)
    return torch.einsum("tki,tkci,tk->tc", torch.nn.functional.silu(gate) * up, down[chosen.long()], weights)


# These three kernels do not run in the interpreter.
importlib.import_module("liger_kernel.transformers.swiglu").LigerFusedMoEFunction = SimpleNamespace(
    apply=experts_in_pytorch
)
importlib.import_module("liger_kernel.transformers.swiglu").LigerSiLUMulFunction = SimpleNamespace(
    apply=lambda gate, up, *_: torch.nn.functional.silu(gate) * up
)
importlib.import_module("liger_kernel.transformers.rms_norm").LigerRMSNormFunction = SimpleNamespace(
    apply=lambda x, weight, eps, *_: torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
)
ids = random_ids(batch=1, length=4)
cases = {name: (build(name), gradients(build(name), ids)) for name in MODELS}
for name, (model, expected) in cases.items():
    apply_liger_kernel(model, {"rope": False})  # What Trainer's use_liger_kernel does.
    check(model, expected)

    getattr(liger, f"apply_liger_kernel_to_{name.split()[0]}")(rope=False)
    check(build(name), expected, scale=0.25)  # The balance loss must follow it.

liger.apply_liger_kernel_to_deepseek_v3(model=(model := build("deepseek_v3 with a block")))
with pytest.raises(ValueError, match="fused_linear_cross_entropy=False"):
    model.train()
