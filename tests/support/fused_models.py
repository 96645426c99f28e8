"""The nine types that `use_fused_kernels` takes, and what the tests compare of them."""

import copy

import pytest
import torch
import transformers
from packaging.version import Version
from transformers import CONFIG_MAPPING

from modeling_mhc import use_fused_kernels
from support.stock_models import stir_design, stock

IS_OLD_TRANSFORMERS = Version(transformers.__version__) < Version("5.27")
DESIGN_OF = {
    **dict.fromkeys(["deepseek_v4", "glm5_next", "hy_v4", "hy_v4_vl"], "mhc"),
    **dict.fromkeys(["qwen4", "qwen4_moe", "qwen4_exp"], "gated"),
    **dict.fromkeys(["inkling2", "inkling2_loop"], "attention"),
}
# The launch that each design makes once for each read.
READS = {"mhc": "step", "gated": "gated_step", "attention": "attend"}
_CONNECTIONS = ("HyperConnection", "V4HyperHead", "VLHyperHead", "GatedResidual", "AttentionResidual")


def for_types(*model_types):
    """Skips only those that the installed Transformers lacks."""
    lacks = {name: pytest.mark.skipif(name not in CONFIG_MAPPING, reason=f"There is no {name}") for name in model_types}
    return pytest.mark.parametrize("model_type", [pytest.param(name, marks=mark) for name, mark in lacks.items()])


every_type = for_types(*DESIGN_OF)
every_design = for_types("deepseek_v4", "hy_v4", "qwen4_exp", "inkling2_loop")


def stock_and_fused(model_type, backend="cpu", **overrides):
    """A backend that is named cannot fall back."""
    original = stir_design(stock(model_type, **overrides))
    return original, use_fused_kernels(copy.deepcopy(original), backend=backend)


def with_every_expert(model_type):
    """Gives the config fields with which rounding cannot change a token's experts."""
    return {"num_experts_per_tok": 4} | ({"mlp_layer_types": ["moe"] * 3} if model_type == "deepseek_v4" else {})


def connections_in(model):
    return {name: each for name, each in model.named_modules() if type(each).__name__.endswith(_CONNECTIONS)}


def count_reads(original, ids):
    """Counts the calls of a stock model's connections in one forward pass."""
    calls = []
    hooks = [each.register_forward_hook(lambda *_: calls.append(1)) for each in connections_in(original).values()]
    with torch.no_grad():
        original(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return len(calls)


def logits_and_gradients(model, ids, call=None):
    torch.manual_seed(0)  # For dropout.
    model.zero_grad()
    output = (model.train() if call is None else call)(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    whole = {name: each.full_tensor() if hasattr(each, "full_tensor") else each for name, each in gradients.items()}
    return {"logits": output.logits.detach()} | whole


def assert_same_step(original, fused, ids, call=None):
    """The logits and each gradient must match to a relative 1e-4."""
    actual, expected = logits_and_gradients(fused, ids, call), logits_and_gradients(original, ids)
    actual = {name.replace("._checkpoint_wrapped_module", ""): value for name, value in actual.items()}
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert (actual[name] - value).norm() <= 1e-4 * value.norm() + _rounding_of_sum(original, name), name


def _rounding_of_sum(model, name):
    """The head's scale multiplies its `fn`, so its gradient is the sum of `fn * fn.grad / scale`, which can cancel."""
    if not name.endswith(".hc_scale"):
        return 0
    head = model.get_submodule(name.removesuffix(".hc_scale"))
    return torch.finfo(torch.float32).eps * (head.hc_fn * head.hc_fn.grad / head.hc_scale).abs().sum()
