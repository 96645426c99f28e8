"""Lines that people type, run on the stock model and on ours. Each must give the same, or fail the same."""

import copy
import re
import warnings

import datasets
import peft
import pytest
import torch
import transformers
import trl
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import modeling_mhc
from modeling_mhc import add_hyper_connections
from support.runs import byte_tokenizer
from support.small_models import is_connection
from support.stock_models import FAMILIES, saved, stock

IDS = torch.randint(2, 250, (2, 9), generator=torch.Generator().manual_seed(0))
GREEDY = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
WITH_EXPERTS = ("deepseek_v3", "qwen3_moe", "mixtral")
ONE_OF_EACH_SORT = ("deepseek_v3", "llama", "mixtral")
LINES = {}


def line(*only, **variants):
    """Adds a line for these families, or for all, with one row for each variant."""

    def add(function):
        for name, argument in variants.items() or [("", None)]:
            arguments = [argument] * bool(variants)
            LINES[f"{function.__name__} {name}".strip()] = function, arguments, only or ("deepseek_v3", *FAMILIES)

    return add


class Side:
    """Loads the stock model, or ours from the same folder."""

    def __init__(self, source, is_ours, work):
        self.source, self.is_ours, self.work = source, is_ours, work
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)

    def load(self, head="ForCausalLM", **options):
        if self.is_ours and self.source.name == "deepseek_v3" and hasattr(modeling_mhc, f"MHCDeepseekV3{head}"):
            model = getattr(modeling_mhc, f"MHCDeepseekV3{head}").from_pretrained(self.source, **options)
        else:
            model = getattr(transformers, f"AutoModel{head}").from_pretrained(self.source, **options)
            model = add_hyper_connections(model) if self.is_ours else model
        torch.manual_seed(0)
        return model


def stirred(model):
    """A new adapter changes nothing, and would hide a weight that is dropped."""
    for name, weight in model.named_parameters():
        if weight.requires_grad and ("lora_" in name or "ia3_" in name):
            weight.data.normal_(std=0.2, generator=torch.Generator().manual_seed(len(name)))
    return model.eval()


def trained_weights(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad and not is_connection(name)}


# PEFT


@line(
    defaults=lambda: LoraConfig(),
    all_linear=lambda: LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    dora=lambda: LoraConfig(target_modules=["o_proj"], use_dora=True, modules_to_save=["norm"]),
    ia3=lambda: peft.IA3Config(task_type="CAUSAL_LM"),
    prompt=lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    prefix=lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
)
def get_peft_model_with(side, make_config):
    model = stirred(get_peft_model(side.load(), make_config()))
    return trained_weights(model), model(input_ids=IDS).logits


@line()
def an_adapter_of_the_stock_model(side):
    base = AutoModelForCausalLM.from_pretrained(side.source)
    stirred(get_peft_model(base, LoraConfig(target_modules="all-linear"))).save_pretrained(side.work)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        model = PeftModel.from_pretrained(side.load(), side.work)
    adapted = model(IDS).logits
    with model.disable_adapter():
        assert not torch.allclose(model(IDS).logits, adapted, atol=0.01)
    direct = side.load()
    direct.load_adapter(str(side.work))
    return adapted, model.merge_and_unload()(IDS).logits, direct(IDS).logits


@line(*WITH_EXPERTS)
def an_adapter_from_when_each_expert_was_a_module(side):
    stored = load_file(side.source / "model.safetensors")
    experts = {key.removesuffix(".weight"): each for key, each in stored.items() if ".experts." in key}
    tensors = {
        f"base_model.model.{key}.lora_{part}.weight": 0.2 * torch.randn(shape)
        for key, each in sorted(experts.items())
        for part, shape in (("A", (2, each.shape[1])), ("B", (len(each), 2)))
    }
    targets = {key.rpartition(".")[2] for key in experts}
    LoraConfig(r=2, target_modules=sorted(targets), peft_version="0.18.0").save_pretrained(side.work)
    save_file(tensors, side.work / "adapter_model.safetensors")
    logits = PeftModel.from_pretrained(side.load(), side.work)(IDS).logits
    assert not torch.allclose(logits, side.load()(IDS).logits, atol=0.01)
    return logits


@line()
def a_batch_of_mixed_adapters(side):
    model = get_peft_model(side.load(), LoraConfig(target_modules=["o_proj"], init_lora_weights=False)).eval()
    return model.generate(input_ids=IDS, adapter_names=["default", "__base__"], **GREEDY)


# Transformers


@line(sequences="ForSequenceClassification", tokens="ForTokenClassification", answers="ForQuestionAnswering")
def a_head_for(side, head):
    model = side.load(head, pad_token_id=0)
    for name, weight in model.named_parameters():
        if name.startswith(("score", "qa_outputs")):
            weight.data.normal_()
    first = IDS[:, 0] % 2
    labels = {"ForSequenceClassification": {"labels": first}, "ForTokenClassification": {"labels": IDS % 2}}
    labels = labels.get(head, {"start_positions": first, "end_positions": first})
    model.save_pretrained(side.work)
    again = getattr(transformers, f"AutoModel{head}").from_pretrained(side.work)
    assert type(again) is type(model)
    if side.is_ours:
        assert len(again(IDS, output_hc_maps=True).hc_maps) == 2 * model.config.num_hidden_layers
    return again(IDS, **labels).to_tuple()[:2]


@line(
    beams={"num_beams": 2},
    static_cache={"cache_implementation": "static"},
    lookup={"prompt_lookup_num_tokens": 2},
    sampling={"do_sample": True, "top_k": 5},
)
def generate_with(side, options):
    return side.load().generate(IDS[:1], **GREEDY | options)


@line()
def a_pipeline(side):
    return transformers.pipeline("text-generation", side.load(), tokenizer=side.tokenizer)(
        "In", return_tensors=True, **GREEDY
    )[0]["generated_token_ids"]


@line()
def resizing_and_embeddings_as_input(side):
    model = side.load()
    model.resize_token_embeddings(270, mean_resizing=False)
    return model(inputs_embeds=model.get_input_embeddings()(IDS), logits_to_keep=2).logits


@line()
def attentions_and_hidden_states(side):
    output = side.load(attn_implementation="eager")(IDS, output_attentions=True, output_hidden_states=True)
    return output.attentions, output.hidden_states


@line()
def gradients_under_checkpointing(side):
    model = side.load().train()
    model.gradient_checkpointing_enable()
    model(IDS, labels=IDS).loss.backward()
    return model.get_input_embeddings().weight.grad


# torch


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids, use_cache=False).logits


def exported(side, **options):
    model = side.load(num_hidden_layers=1 + (side.source.name == "deepseek_v3"), **options)
    for module in model.modules():
        if isinstance(module, modeling_mhc.HyperConnection):
            module.settings = module.settings._replace(iters=1)  # Each round is 6 more nodes to export.
    length = torch.export.Dim("length", max=64)
    return torch.export.export(Logits(model).eval(), (IDS,), dynamic_shapes=[{1: length}])


@line("deepseek_v3", "llama")
def export(side):
    program = exported(side, **{"experts_implementation": "batched_mm"} if side.source.name in WITH_EXPERTS else {})
    assert not any("mhc." in str(node.target) for node in program.graph.nodes)
    return program.module()(IDS[:, :5])


@line("llama")
def onnx(side):
    return torch.onnx.export(exported(side), verbose=False)(IDS[:, :5].contiguous())[0]


# TRL

TEXTS = ["In peace", "and war"]


@line(
    *ONE_OF_EACH_SORT,
    SFT=("SFT", {"text": TEXTS}, {}),
    DPO=("DPO", {"prompt": TEXTS, "chosen": TEXTS, "rejected": TEXTS[::-1]}, {}),
    GRPO=("GRPO", {"prompt": TEXTS}, {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}),
)
def one_step_of(side, case):
    method, columns, settings = case
    settings = settings | {"max_steps": 1, "use_cpu": True, "bf16": False, "optim": "sgd", "learning_rate": 0.1}
    settings |= {"max_grad_norm": 0, "per_device_train_batch_size": 2, "report_to": "none", "save_strategy": "no"}
    reward = {"reward_funcs": lambda completion_ids, **_: [ids[0] / 99 for ids in completion_ids]}
    model = side.load()
    before = copy.deepcopy(model.model.norm.weight)
    getattr(trl, f"{method}Trainer")(
        model,
        args=getattr(trl, f"{method}Config")(side.work, **settings),
        train_dataset=datasets.Dataset.from_dict(columns),
        **reward if method == "GRPO" else {},
    ).train()
    assert not torch.equal(model.model.norm.weight, before)
    return trained_weights(model)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    tokenizer = byte_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    for family in ("deepseek_v3", *FAMILIES):
        torch.manual_seed(0)
        tokenizer.save_pretrained(saved(stock(family), root / family))
    return root


# The stock model itself fails these cases, with these errors. Newer libraries may support some of them.
NOT_IN_STOCK = {
    "get_peft_model_with defaults": ((*WITH_EXPERTS, "smollm3", "phi3", "olmo2"), "target_modules"),
    "get_peft_model_with ia3": (("deepseek_v3", "qwen3_moe", "smollm3", "phi3", "olmo2"), "target_modules"),
    "get_peft_model_with prefix": (("deepseek_v3",), "[Ss]izes? of tensor"),
    "a_head_for tokens": (("gemma3_text", "olmo2"), "Unrecognized configuration class"),
    "a_head_for answers": (("deepseek_v3", "phi3", "gemma3_text", "olmo2"), "Unrecognized configuration class"),
}


@pytest.mark.parametrize(("name", "family"), [(name, family) for name, (*_, only) in LINES.items() for family in only])
def test_the_same_line_gives_the_same_result(sources, tmp_path, name, family):
    function, arguments, _ = LINES[name]
    families, cause = NOT_IN_STOCK.get(name, ((), ""))

    def run(is_ours):
        torch.manual_seed(0)
        return function(Side(sources / family, is_ours, tmp_path / str(is_ours)), *arguments)

    try:
        expected = run(is_ours=False)
    except (ValueError, RuntimeError) as error:
        if family not in families or not re.search(cause, str(error)):
            raise
        if not name.endswith("defaults") or family in WITH_EXPERTS:
            with pytest.raises(type(error), match=cause):
                run(is_ours=True)
            pytest.skip(f"The stock model cannot do it either: {str(error)[:80]}")
        assert run(is_ours=True)[0]  # We add default LoRA targets for these families.
    else:
        torch.testing.assert_close(run(is_ours=True), expected, rtol=1e-4, atol=1e-4)
