"""The block and its loss."""

import copy
import logging

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, DeepseekV3Config, Trainer, TrainingArguments
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer

from mhc_configuration.kinds import KINDS
from modeling_mhc import MHCDeepseekV3Config
from modeling_mhc.hf_compat import enable_checkpointing
from support.small_models import BALANCED, assert_same, fresh_model, gradients, random_ids, stirred_model

FORMS = ["streams", "plain"]


def with_block(**fields):
    model = stirred_model(**{"num_mtp_layers": 1} | fields)
    for name, weight in model.mtp.named_parameters():
        if "norm" in name:
            torch.nn.init.uniform_(weight, 0.5, 1.5)
    return model


def block_logits(model, ids, **inputs):
    """`[blocks, batch, seq, vocabulary]`. The hook also makes the loss go through the head's own forward pass."""
    seen = []
    with model.lm_head.register_forward_hook(lambda _, args, logits: seen.append(logits)):
        model(ids, labels=ids, output_mtp_loss=True, use_cache=False, **inputs)
    return torch.stack(seen[1:])


def summed(model, ids, labels=None, **inputs):
    labels = ids if labels is None else labels
    return model(ids, labels=labels, output_mtp_loss=True, num_items_in_batch=1, use_cache=False, **inputs).mtp_loss


def float64_logits(model, ids):
    """For all but the last position. Attention and experts are those of a stock layer."""
    config, own = model.config, {name: each.double() for name, each in model.mtp[0].state_dict().items()}
    stock_config = DeepseekV3Config(**config.to_dict(), attn_implementation="sdpa", experts_implementation="eager")
    layer = DeepseekV3DecoderLayer(stock_config, config.num_hidden_layers).double()
    layer.load_state_dict({name: own[name] for name in layer.state_dict()})
    decoded, length = model.model(ids, output_hc_streams=True), ids.shape[1] - 1
    following = model.model.embed_tokens.weight.double()[ids[:, 1:]]
    rotary = model.model.rotary_emb(following, torch.arange(length)[None])

    def norm(name, x):
        return x / x.square().mean(-1, keepdim=True).sqrt() * own[f"{name}.weight"]

    def connection(name, x, branch):
        z = x.flatten(2) @ own[f"{name}.fn"].T / x.flatten(2).square().mean(-1, keepdim=True).sqrt()
        z = z * own[f"{name}.scale"].repeat_interleave(torch.tensor([4, 4, 16])) + own[f"{name}.base"]
        comb = z[..., 8:].unflatten(-1, (4, 4)).softmax(-1) + 1e-6
        for axis in (-2, *(-1, -2) * 19):
            comb = comb / (comb.sum(axis, keepdim=True) + 1e-6)
        output = branch(torch.einsum("bti,btic->btc", z[..., :4].sigmoid() + 1e-6, x))
        return comb.mT @ x + torch.einsum("bti,btc->btic", 2 * z[..., 4:8].sigmoid(), output)

    if config.mtp_form == "plain":
        joined = torch.cat([norm("enorm", following), norm("hnorm", decoded.last_hidden_state[:, :-1].double())], -1)
        hidden = norm("shared_head.norm", layer(joined @ own["eh_proj.weight"].T, position_embeddings=rotary))
    else:
        x = norm("hnorm", decoded.hc_streams[-1][:, :-1].double()) @ own["h_proj.weight"].T
        x = x + (norm("enorm", following) @ own["e_proj.weight"].T)[:, :, None]
        x = connection("attn_hc", x, lambda h: layer.self_attn(layer.input_layernorm(h), rotary, None)[0])
        x = connection("ffn_hc", x, lambda h: layer.mlp(layer.post_attention_layernorm(h)))
        hidden = norm("norm", x.mean(2))
    return hidden @ model.lm_head.weight.double().T


@pytest.mark.parametrize("form", FORMS)
def test_logits_loss_and_gradients_are_those_of_the_definition(form):
    model, ids = with_block(mtp_form=form).train(), random_ids()
    expected = float64_logits(model, ids)
    assert_same(block_logits(model, ids)[0, :, :-1], expected.float())
    ahead = cross_entropy(expected[:, :-1].flatten(0, 1), ids[:, 2:].flatten(), reduction="sum") / ids[:, 1:].numel()
    total = cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) + 0.3 * ahead
    names, weights = zip(*(each for each in model.named_parameters() if "mtp" not in each[0]), strict=True)
    wanted = dict(zip(names, torch.autograd.grad(total, weights), strict=True))
    for options in ({}, {"skip_logits": True}):
        output = model(ids, labels=ids, **options)
        assert_same((output.loss, output.mtp_loss), (total.float(), ahead.float()))
    found = gradients(model, ids)
    assert_same({name: found[name] for name in names}, wanted)


@pytest.mark.parametrize("kind", KINDS)
def test_a_position_sees_its_next_token_and_no_later_one(kind):
    model, ids = with_block(hc_kind=kind, num_mtp_layers=2), random_ids()
    changed = ids.clone()
    changed[:, 7] += 1 - 2 * (ids[:, 7] > 2).long()
    moved = (block_logits(model, ids) - block_logits(model, changed)).abs().amax((1, 3)) > 1e-5
    assert moved.tolist() == [[position >= first for position in range(12)] for first in (6, 5)]
    assert all(each.isfinite().all() for each in gradients(model.train(), ids).values())


def test_evaluation_and_a_weight_of_0_give_the_next_tokens_loss_and_a_seed_the_same_model():
    models = {}
    for blocks in (0, 1):
        torch.manual_seed(0)
        models[blocks] = fresh_model(num_mtp_layers=blocks)
    ids = random_ids()
    expected, output = (model(ids, labels=ids) for model in models.values())
    assert output.keys() == expected.keys()
    assert torch.equal(output.loss, expected.loss)
    assert torch.equal(models[1](ids, labels=ids, output_mtp_loss=True).loss, expected.loss)
    assert models[1].train()(ids, None, None, None, None, ids, return_dict=False)[0] > expected.loss + 1
    models[1].config.mtp_loss_weight = 0
    assert torch.equal(models[1](ids, labels=ids).loss, expected.loss)


@pytest.mark.parametrize("blocks", [1, 2])
def test_padding_and_packed_documents_count_as_the_texts_alone(blocks):
    model, (first, second) = with_block(num_mtp_layers=blocks), random_ids(1, 12).split([5, 7], 1)
    expected = summed(model, first) + summed(model, second)
    packed = torch.cat([torch.arange(5), torch.arange(7)])[None]
    assert_same(summed(model, torch.cat([first, second], 1), position_ids=packed), expected)
    for pad in ((0, 2), (2, 0)):
        ids = torch.cat([torch.nn.functional.pad(first, pad, value=1), second])
        assert_same(summed(model, ids, attention_mask=ids.ne(1).long()), expected)


def test_ignored_labels_are_not_scored_and_accumulated_batches_add_up():
    model, ids = with_block().train(), random_ids()
    labels = ids.clone()
    labels[0, :9] = -100
    losses = cross_entropy(block_logits(model, ids)[0, :, :-2].mT, ids[:, 2:], reduction="none")
    assert_same(summed(model, ids, labels), losses[0, 7:].sum() + losses[1].sum())
    parts = [model(ids[[row]], labels=labels[[row]], num_items_in_batch=3 + 11).loss for row in range(2)]
    assert_same(sum(parts), model(ids, labels=labels).loss)


@pytest.mark.parametrize("saving", ["reentrant", "not reentrant", "recompute"])
def test_saving_memory_keeps_the_gradients(saving):
    model, ids = with_block(hc_kind="single_pass").train(), random_ids()
    expected = gradients(model, ids)
    if saving == "recompute":
        model.enable_stream_recompute(2)
    else:
        enable_checkpointing(model, {"use_reentrant": saving == "reentrant"})
    assert_same(gradients(model, ids), expected)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("way", ["weights", "autocast", "streams"])
def test_in_bf16(form, way):
    model, ids = with_block(mtp_form=form).train(), random_ids(4, 32)
    expected = model(ids, labels=ids).mtp_loss
    model.to(torch.bfloat16) if way == "weights" else model.set_hc_stream_dtype(torch.bfloat16)
    with torch.autocast("cpu", enabled=way == "autocast"):
        output = model(ids, labels=ids)
    output.loss.backward()
    assert output.mtp_loss.item() == pytest.approx(expected.item(), rel=5e-3)
    assert model.mtp[0].mlp.gate.weight.dtype == torch.float32


def test_the_stock_trainer_trains_and_balances_it_and_scores_the_next_token_alone(tmp_path):
    model, ids = with_block(**BALANCED), random_ids(4)
    before, data = copy.deepcopy(model.mtp.state_dict()), [{"input_ids": row, "labels": row} for row in ids]
    args = TrainingArguments(tmp_path, max_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer = Trainer(model, args, train_dataset=data, eval_dataset=data)
    trainer.train()
    for name in ("h_proj.weight", "attn_hc.fn", "mlp.gate.e_score_correction_bias"):
        assert not torch.equal(model.mtp[0].state_dict()[name], before[f"0.{name}"])
    expected = cross_entropy(model.eval()(ids).logits[:, :-1].mT, ids[:, 1:])
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_it_compiles_as_one_graph():
    model, ids = with_block(num_hidden_layers=1).train(), random_ids()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert_same(*(each(ids, labels=ids, use_cache=False).loss for each in (compiled, model)))


def test_only_a_config_that_asks_for_a_block_has_one():
    assert MHCDeepseekV3Config().num_mtp_layers == MHCDeepseekV3Config.from_preset("27b").num_mtp_layers == 0
    with pytest.raises(ValueError, match="output_mtp_loss needs labels, and a model"):
        fresh_model()(ids := random_ids(), labels=ids, output_mtp_loss=True)
    for field, value in {"num_mtp_layers": -1, "mtp_form": "v3", "mtp_loss_weight": -1.0}.items():
        with pytest.raises(ValueError, match=f"{field} must be"):
            AutoModelForCausalLM.from_config(MHCDeepseekV3Config.from_preset("tiny", **{field: value}))


def test_trl_freezes_it_with_a_message_and_then_trains_under_ddp(tmp_path, caplog, one_process_group):
    import datasets
    import trl

    from support.runs import byte_tokenizer

    model, tokenizer = with_block(vocab_size=260), byte_tokenizer()
    before, texts = copy.deepcopy(model), datasets.Dataset.from_dict({"text": ["In peace", "and war"]})
    settings = {"max_steps": 2, "use_cpu": True, "bf16": False, "save_strategy": "no", "weight_decay": 0.1}
    args = trl.SFTConfig(tmp_path, report_to="none", **settings)
    trainer = trl.SFTTrainer(model, args=args, train_dataset=texts, processing_class=tokenizer)
    assert "multi-token prediction block, so it is now frozen" in caplog.text
    trainer.train()
    torch.testing.assert_close(model.mtp.state_dict(), before.mtp.state_dict(), rtol=0, atol=0)
    assert not torch.equal(model.lm_head.weight, before.lm_head.weight)

    with one_process_group():
        parallel, ids = torch.nn.parallel.DistributedDataParallel(model), random_ids()
        for _ in range(2):  # DDP reports an unused parameter only in the following step.
            parallel(ids, labels=ids, fused_lm_head=True).loss.backward()


def test_any_other_loss_that_leaves_it_untrained_gets_a_message(caplog):
    model, ids = with_block().train(), random_ids()
    logging.getLogger("modeling_mhc").warning_once.cache_clear()
    model(ids, labels=ids)
    assert not caplog.text
    model(ids)
    assert "does not train the multi-token prediction block" in caplog.text
