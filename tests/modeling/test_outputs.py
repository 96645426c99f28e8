"""Hidden states, attention weights, router logits, streams and maps."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, Trainer, TrainingArguments

from modeling_mhc import MHCDeepseekV3ForCausalLM, add_hyper_connections
from modeling_mhc.hf_compat import CACHE, enable_checkpointing
from support.small_models import assert_same, fresh_model, is_connection, random_ids, stirred_model, stock_model
from support.stock_models import saved, stock

STOCK_FLAGS = {"output_hidden_states": True, "output_attentions": True, "output_router_logits": True}


@pytest.mark.parametrize("kind", ["mhc", "residual"])
def test_stock_outputs_have_the_stock_shapes_values_and_order(kind):
    model, ids = fresh_model(hc_kind=kind), random_ids()
    stock = stock_model(model.config)
    stock.load_state_dict({name: value for name, value in model.state_dict().items() if not is_connection(name)})
    for each in (model, stock):
        each.set_attn_implementation("eager")
    for options in ({}, {"return_dict": False}):
        ours, theirs = (each(ids, labels=ids, use_cache=False, **STOCK_FLAGS, **options) for each in (model, stock))
        torch.testing.assert_close(ours[:], theirs[:], atol=1e-4, rtol=1e-4)


def test_hidden_states_are_the_streams_means():
    output = stirred_model(AutoModel)(random_ids(), output_hidden_states=True, output_hc_streams=True)
    assert [streams.shape for streams in output.hc_streams] == [(2, 12, 4, 32)] * 4
    means = [streams.mean(-2) for streams in output.hc_streams[:-1]]
    assert_same(output.hidden_states, (*means, output.last_hidden_state))


def test_hidden_states_can_be_selected_and_set_in_the_config():
    model, ids = stirred_model(AutoModel, output_hidden_states=True, return_dict=False), random_ids()
    everything = model(ids, use_cache=False)[1]
    index = -2 if CACHE == "cache" else 1  # Transformers 5.17 counts the layers' outputs, and only from the start.
    selected = model(ids, output_hidden_states=[index], return_dict=True).hidden_states
    assert [state is not None for state in selected[-3:]] == [False, True, False]
    assert torch.equal(selected[-2], everything[2])


@pytest.mark.parametrize("kind", ["mhc", "residual"])
@pytest.mark.parametrize("auto_class", [AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification])
def test_the_maps_explain_the_streams(auto_class, kind):
    model, ids = stirred_model(auto_class, hc_kind=kind, pad_token_id=0), random_ids()
    layer, seen = model.base_model.layers[1], {}
    layer.self_attn.register_forward_hook(lambda _, args, output: seen.update(attention=output[0]))
    layer.mlp.register_forward_hook(lambda _, args, output: seen.update(mlp=output))
    layer.input_layernorm.register_forward_pre_hook(lambda _, args: seen.update(read=args[0]))

    output = model(ids, output_hc_streams=True, output_hc_maps=True)
    assert len(output.hc_maps) == 6
    streams = output.hc_streams[1]
    assert_same(seen["read"], (output.hc_maps[2].pre[..., None] * streams).sum(-2))
    for maps, branch_output in zip(output.hc_maps[2:4], (seen["attention"], seen["mlp"]), strict=True):
        streams = maps.res @ streams + maps.post[..., None] * branch_output[:, :, None]
    assert_same(streams, output.hc_streams[2])

    unasked = model(ids)
    assert (unasked.hc_streams, unasked.hc_maps) == (None, None)


def test_maps_are_recorded_once_under_checkpointing():
    model = stirred_model().train()
    enable_checkpointing(model)
    output = model(random_ids(), output_hc_maps=True, use_cache=False)
    output.hc_maps[3].res.square().sum().backward()
    assert len(output.hc_maps) == 6
    assert model.model.layers[1].ffn_hc.base.grad[8:].abs().min() > 0


def test_the_streams_are_those_after_a_layers_hooks():
    model = stirred_model()
    model.model.layers[0].register_forward_hook(lambda layer, args, streams: torch.ones_like(streams))
    assert (model(random_ids(), output_hc_streams=True).hc_streams[1] == 1).all()


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "llama"])
def test_a_hidden_state_has_the_stock_models_gradient(tmp_path, model_type, checkpointing):
    theirs, ids = stock(model_type), random_ids()
    if model_type == "llama":
        ours = add_hyper_connections(copy.deepcopy(theirs))
    else:
        ours = MHCDeepseekV3ForCausalLM.from_pretrained(saved(theirs, tmp_path))
    if checkpointing:
        enable_checkpointing(ours)

    def gradients(model):
        output = model.train()(ids, labels=ids, output_hidden_states=True, use_cache=False)
        return torch.autograd.grad(output.loss, [*output.hidden_states, model.model.embed_tokens.weight])

    assert_same(gradients(ours), gradients(theirs))


@pytest.mark.parametrize("make", [stirred_model, lambda: add_hyper_connections(stock("llama"))])
def test_trainer_shifts_smoothed_labels(tmp_path, make):
    model, ids = make(), random_ids()
    trainer = Trainer(model, TrainingArguments(tmp_path, label_smoothing_factor=0.1, use_cpu=True, report_to="none"))
    logits = model(ids).logits[:, :-1].flatten(0, 1)
    expected = torch.nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), label_smoothing=0.1)
    assert_same(trainer.compute_loss(model, {"input_ids": ids, "labels": ids}), expected)
