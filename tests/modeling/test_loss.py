"""`skip_logits` against Transformers' own loss."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from modeling_mhc import add_hyper_connections
from support.memory import peak_bytes
from support.small_models import BALANCED, assert_same, random_ids, stirred_model
from support.stock_models import stock

MODELS = {
    "deepseek": stirred_model,
    "tied": lambda: add_hyper_connections(stock("llama", tie_word_embeddings=True)),
    "router loss": lambda: add_hyper_connections(stock("qwen3_moe", output_router_logits=True)),
}


def loss_and_gradients(model, ids, **kwargs):
    model.zero_grad()
    output = model(ids, **kwargs)
    assert (output.logits is None) == kwargs.get("skip_logits", False)
    (3 * output.loss).backward()
    return {"loss": output.loss} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("extra", ["num_items_in_batch", "shift_labels", None])
def test_the_loss_and_gradients_are_the_stock_ones(name, extra):
    model, ids = MODELS[name](), random_ids(batch=3, length=11)
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.3, -100)
    kwargs = {"labels": labels} | {
        "num_items_in_batch": {extra: torch.tensor(70)},
        "shift_labels": {extra: labels},
    }.get(extra, {})
    expected = loss_and_gradients(model, ids, **kwargs)
    assert_same(loss_and_gradients(model, ids, skip_logits=True, **kwargs), expected)
    with torch.no_grad():
        assert_same(model(ids, skip_logits=True, **kwargs).loss, expected["loss"])


def test_a_frozen_head_and_fewer_tokens_than_chunks():
    model, ids = stirred_model(), random_ids(batch=1, length=3)
    model.lm_head.requires_grad_(False)
    assert_same(
        loss_and_gradients(model, ids, labels=ids, skip_logits=True), loss_and_gradients(model, ids, labels=ids)
    )


def test_in_bf16_the_heads_gradient_is_about_as_near_to_float64_as_the_stock_one():
    model, ids = stirred_model(first_k_dense_replace=3), random_ids(batch=8, length=32)
    exact = loss_and_gradients(copy.deepcopy(model).double(), ids, labels=ids)["lm_head.weight"]
    with torch.autocast("cpu", torch.bfloat16):
        stock_error, error = (
            (loss_and_gradients(model, ids, labels=ids, skip_logits=skips)["lm_head.weight"] - exact).norm()
            for skips in (False, True)
        )
    assert error < 1.25 * stock_error


def test_the_papers_vocabulary_takes_under_a_quarter_of_the_memory():
    model, ids = stirred_model(vocab_size=129_280, hidden_size=8, num_hidden_layers=1), random_ids(batch=1, length=128)
    whole, chunked = (
        peak_bytes(lambda skips=skips: loss_and_gradients(model, ids, labels=ids, skip_logits=skips))
        for skips in (False, True)
    )
    assert whole > 2 * 128 * 129_280 * 4
    assert chunked < whole / 4


def test_refusals():
    ids = random_ids()
    with pytest.raises(ValueError, match="needs labels"):
        stirred_model()(ids, skip_logits=True)
    with pytest.raises(ValueError, match="plain lm_head"):
        get_peft_model(stirred_model(), LoraConfig(target_modules=["lm_head"]))(ids, labels=ids, skip_logits=True)
    with pytest.raises(ValueError, match="float16"):
        stirred_model(rms_norm_eps=1e-6).half()(ids, labels=ids, skip_logits=True)


@pytest.mark.parametrize("options", [{}, {"skip_logits": True}], ids=["logits", "skip_logits"])
@pytest.mark.parametrize("count", [None, 0, torch.tensor(0), torch.tensor(30)])
def test_a_batch_with_no_targets_has_no_gradient(options, count):
    """Without the batch's size it still balances the experts, as any pass does."""
    model, ids = stirred_model(num_mtp_layers=1, **{} if count is None else BALANCED).train(), random_ids()
    found = loss_and_gradients(model, ids, labels=torch.full_like(ids, -100), num_items_in_batch=count, **options)
    loss = found.pop("loss")
    # With no options, Transformers' own loss runs, and is NaN when there are no targets.
    assert loss == 0 or not options
    assert max(gradient.abs().max() for gradient in found.values()) < 1e-14


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral"])
def test_accumulation_counts_the_families_own_balance_loss_once(family):
    original, row = stock(family, output_router_logits=True, router_aux_loss_coef=1.0), random_ids(batch=1)
    model = add_hyper_connections(copy.deepcopy(original))
    expected = original(row, labels=row).loss
    assert_same(sum(model(row, labels=row, num_items_in_batch=8 * 11).loss for _ in range(8)), expected)
