"""`add_hyper_connections`."""

import copy
import json
import pickle

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    GPT2Config,
    Trainer,
    TrainingArguments,
)
from transformers.models.llama.modeling_llama import LlamaDecoderLayer
from transformers.models.mistral import modeling_mistral

from mhc_cli.main import main
from modeling_mhc import add_hyper_connections
from modeling_mhc.hf_compat import CACHE, enable_checkpointing
from support.kernel_cases import relative_error
from support.runs import rows, sentences, write_json_lines
from support.small_models import assert_same, gradients, is_connection, random_ids
from support.stock_models import FAMILIES, saved, stir, stock


@pytest.mark.parametrize("model_type", FAMILIES)
def test_it_keeps_the_function_and_leaves_other_models_alone(model_type):
    source, ids = stock(model_type), random_ids()
    twin = AutoModelForCausalLM.from_config(source.config).eval()
    twin.load_state_dict(source.state_dict())
    source(ids, output_hidden_states=True)  # This leaves Transformers' hooks on the layers.
    mask = torch.ones_like(ids).index_put((torch.tensor(0), torch.arange(3)), torch.tensor(0))
    assert add_hyper_connections(source) is source
    actual, expected = (model(ids, attention_mask=mask, output_hidden_states=True) for model in (source, twin))
    assert relative_error(actual.logits, expected.logits) < 1e-5
    assert_same(actual.hidden_states, expected.hidden_states)
    options = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(source.generate(ids, **options), twin.generate(ids, **options))
    assert (twin.config.model_type, hasattr(twin.config, "hc_mult")) == (model_type, False)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_it_trains_saves_resumes_and_loads(tmp_path, model_type):
    source, ids = stock(model_type), random_ids()
    data = [{"input_ids": row, "labels": row} for row in ids]

    def trained(model, resume=None):
        arguments = TrainingArguments(tmp_path, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True)
        Trainer(add_hyper_connections(model), arguments, train_dataset=data).train(resume)
        return model.eval()

    model = trained(source)
    assert model.model.layers[1].attn_hc.fn.any()
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2", output_loading_info=True)
    assert (type(loaded), any(report.values())) == (type(model), False)
    assert_same(loaded(ids).logits, model(ids).logits)
    assert_same(trained(stock(model_type), str(tmp_path / "checkpoint-1")).state_dict(), model.state_dict())


def test_a_deep_model_with_no_norm_before_its_branches_keeps_its_function():
    source, ids = stock("olmo2", num_hidden_layers=40).double(), random_ids()
    expected = source(ids).logits
    assert relative_error(add_hyper_connections(source)(ids).logits, expected) < 1e-5


def test_streams_maps_caches_and_recomputation():
    model, ids = stir(add_hyper_connections(stock("qwen3"), hc_mult=2)), random_ids()
    output = model(ids[:, :-1], output_hc_maps=True, output_hc_streams=True, use_cache=True)
    assert (len(output.hc_maps), len(output.hc_streams), output.hc_streams[-1].shape) == (4, 3, (2, 11, 2, 32))
    assert_same(model(ids[:, -1:], past_key_values=output[CACHE]).logits, model(ids, return_dict=False)[0][:, -1:])
    expected = gradients(pickle.loads(pickle.dumps(model)).train(), ids)
    for switch_on in (model.train().enable_stream_recompute, lambda: enable_checkpointing(model)):
        switch_on()
        assert_same(gradients(model, ids), expected)


def test_a_decoder_alone_and_layers_under_accelerates_hooks(tmp_path):
    source, ids = AutoModel.from_pretrained(saved(stock("llama"), tmp_path)), random_ids()
    expected = source(ids).last_hidden_state
    for module in (source, *source.layers):
        add_hook_to_module(module, AlignDevicesHook("cpu"))
    output = add_hyper_connections(source)(ids, output_hc_maps=True)
    assert_same(output.last_hidden_state, expected)
    assert len(output.hc_maps) == 4


def test_connections_stay_float32_and_layers_whole(tmp_path):
    model = add_hyper_connections(stock("llama").bfloat16())
    for each in (model, AutoModelForCausalLM.from_pretrained(saved(model, tmp_path))):
        assert all((value.dtype == torch.float32) == is_connection(name) for name, value in each.named_parameters())
        assert each._no_split_modules == {"MHCLlamaDecoderLayer"}


def test_an_adapter_cannot_name_the_stock_model_as_its_base(tmp_path):
    assert not add_hyper_connections(AutoModelForCausalLM.from_pretrained(saved(stock("llama"), tmp_path))).name_or_path


def parallel_forward(self, hidden_states, **kwargs):
    normed = self.input_layernorm(hidden_states)
    return hidden_states + self.self_attn(hidden_states=normed, **kwargs)[0] + self.mlp(normed)


@pytest.mark.parametrize(
    ("change", "fields", "message"),
    [
        (lambda layer, _: layer.add_module("extra_norm", torch.nn.Identity()), {}, "LlamaDecoderLayer.*extra_norm"),
        (lambda layer, _: setattr(layer, "forward", print), {}, "replaced the forward"),
        (lambda _, patch: patch.setattr(LlamaDecoderLayer, "forward", parallel_forward), {}, "in Transformers 5"),
        (lambda *_: None, {"hc_mult": 0}, "hc_mult"),
        (lambda *_: None, {"hc_eps": 0.01}, "cannot keep"),
        (lambda *_: None, {"streams": 2}, "streams is not one of"),
    ],
)
def test_a_refused_model_is_unchanged(monkeypatch, change, fields, message):
    model = stock("llama")
    change(model.model.layers[1], monkeypatch)
    before = repr(model), copy.deepcopy(model.config)
    with pytest.raises(ValueError, match=message):
        add_hyper_connections(model, **fields)
    assert (repr(model), model.config) == before


def test_a_config_with_an_unknown_activation_is_refused():
    with pytest.raises(ValueError, match="hidden_act must be"):
        AutoConfig.for_model("mhc_llama", hidden_act="SILU")


def test_other_models_are_refused_by_name():
    with pytest.raises(ValueError, match="got GPT2Model"):
        add_hyper_connections(AutoModel.from_config(GPT2Config(n_layer=1, n_embd=12, vocab_size=9)))
    with pytest.raises(ValueError, match="already has"):
        add_hyper_connections(add_hyper_connections(stock("llama")))


@pytest.mark.parametrize("model_type", ["llama", "qwen3_moe"])
@pytest.mark.usefixtures("quick_reports")
def test_the_commands_take_it(tmp_path, monkeypatch, refusal, model_type):
    monkeypatch.chdir(tmp_path)
    saved(stock(model_type), tmp_path / "stock")
    write_json_lines(tmp_path / "text.jsonl", sentences(30))
    train = "train --data text.jsonl --max-steps 2 --sequence-length 16 --global-batch-size 2 --model"
    for command in (
        "upgrade stock --output-dir up",
        f"{train} up --output-dir full",
        f"{train} full --lora --output-dir lora",
        "eval stock up lora --text text.jsonl --limit 3 --output-dir scores",
        "inspect lora --data text.jsonl --max-tokens 40 --output-dir look",
        "generate lora --prompt In --max-new-tokens 2",
    ):
        assert main(command.split()) == 0
    scores = {
        name: tasks["text"]["score"]
        for name, tasks in json.loads((tmp_path / "scores/results.json").read_text())["results"].items()
    }
    assert scores["lora"] < scores["up"] == pytest.approx(scores["stock"], rel=1e-5)
    assert rows(tmp_path / "lora")[-1]["gain_forward"] == pytest.approx(1, abs=1e-4)
    assert bool(json.loads((tmp_path / "look/stability.json").read_text())["expert_load"]) == ("moe" in model_type)
    assert "mhc upgrade" in refusal(*f"{train} stock --output-dir other".split())
    assert "kv_lora_rank is not a field" in refusal(*f"{train} up --kv-lora-rank 8 --output-dir other".split())


@pytest.mark.parametrize(
    "auto_class", [AutoModelForSequenceClassification, AutoModelForTokenClassification, AutoModelForCausalLM]
)
def test_a_heads_decoder_is_refused_since_the_head_would_be_saved_without_connections(tmp_path, auto_class):
    built = stock("llama", auto_class)
    for model in (built, auto_class.from_pretrained(saved(built, tmp_path))):
        before = repr(model)
        with pytest.raises(ValueError, match="Pass that whole model"):
            add_hyper_connections(model.model)
        assert repr(model) == before


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_logit_lens_shows_what_it_does_on_the_stock_model(model_type):
    theirs, ids = stock(model_type), random_ids()

    def lens(model):
        states = model(ids, output_hidden_states=True).hidden_states[:-1]
        return [model.lm_head(model.model.norm(state)) for state in states]

    assert_same(lens(add_hyper_connections(copy.deepcopy(theirs))), lens(theirs))


@pytest.mark.parametrize(
    ("model_type", "fields", "options"),
    [
        ("gemma3_text", {"final_logit_softcapping": 0.5}, {}),
        ("gemma3_text", {"use_bidirectional_attention": True}, {}),
        ("phi3", {"sliding_window": 3}, {}),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 3}, {}),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 3}, {"output_router_logits": True}),
        ("mixtral", {"sliding_window": 3, "router_aux_loss_coef": 0.5}, {"output_router_logits": True}),
        ("mistral", {}, {"position_ids": torch.arange(12)[None].repeat(2, 1) % 7}),
    ],
)
def test_the_shared_forward_pass_keeps_what_is_particular_to_a_family(model_type, fields, options):
    theirs, ids = stock(model_type, **fields), random_ids()
    ours = add_hyper_connections(copy.deepcopy(theirs))
    assert_same(*(model(ids, labels=ids, use_cache=False, **options)[:] for model in (ours, theirs)))


def test_a_stock_decoder_that_makes_other_masks_is_refused(monkeypatch):
    model = stock("mistral")
    monkeypatch.setattr(modeling_mistral, "create_sliding_window_causal_mask", modeling_mistral.create_causal_mask)
    with pytest.raises(ValueError, match="MistralModel in Transformers 5"):
        add_hyper_connections(model)
