"""Small models that vLLM's CPU kernels take, engines for them, and Transformers' answers to compare with."""

import copy
from contextlib import contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM
from vllm import LLM, SamplingParams

from modeling_mhc.connections.base import is_connection_weight
from modeling_mhc.upgrade.families import FAMILY_CLASSES
from support.small_models import fresh_model
from support.stock_models import stock

VOCAB = 260
LIGHT = {"kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.05}
LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK = {"hidden_size": 64, "moe_intermediate_size": 64, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16}
_UPGRADED = {"hidden_size": 64, "num_attention_heads": 2, "head_dim": 32, "intermediate_size": 64}


def cases(quick, slow):
    """Parametrises a test by pairs of a family and the fields of its config."""

    def case(family, fields, marks=()):
        return pytest.param(family, fields, marks=marks, id=f"{family}-{fields.get('hc_kind', 'mhc')}")

    pairs = [*(case(*each) for each in quick), *(case(*each, pytest.mark.slow) for each in slow)]
    return pytest.mark.parametrize(("family", "fields"), pairs)


@torch.no_grad()
def small_model(family, **fields):
    """No connection, norm or routing bias is near its initialisation, at which a mistake might change nothing."""
    if family == "deepseek_v3":
        model = fresh_model(**_DEEPSEEK | {"vocab_size": VOCAB, "routed_scaling_factor": 2.5} | fields)
    else:
        own = {name: value for name, value in fields.items() if not name.startswith("hc_")}
        sizes = _UPGRADED | ({"moe_intermediate_size": 64} if family == "qwen3_moe" else {})
        like = stock(family, **sizes | own).config.to_dict() | fields
        ours = FAMILY_CLASSES[family].models["AutoModelForCausalLM"]
        model = ours(ours.config_class.from_dict(like)).eval()
    for name, tensor in model.state_dict().items():
        if is_connection_weight(name):
            tensor.normal_(std=1.0 if name.endswith(("base", "scale")) else 0.1)
        elif "norm" in name or name.endswith("bias"):
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model


@contextmanager
def engine_for(folder, **options):
    usual = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "max_num_seqs": 4}
    engine = LLM(str(folder), **LIGHT | usual | options)
    try:
        yield engine
    finally:
        engine.llm_engine.engine_core.shutdown()


def model_inside(engine):
    return engine.apply_model(lambda model: model)[0]


def random_prompts(*lengths):
    generator = torch.Generator().manual_seed(sum(lengths))
    return [torch.randint(2, 256, [length], generator=generator).tolist() for length in lengths]


def ask(engine, prompts, new_tokens=6, scores_prompts=True, **options):
    """Greedy replies, with the probability of every token."""
    settings = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=0, prompt_logprobs=0 if scores_prompts else None
    )
    return engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False, **options)


def tokens_of(reply):
    return [*reply.prompt_token_ids, *reply.outputs[0].token_ids]


def log_probabilities(reply):
    """Of its last tokens: all but the first, if the prompt was scored."""
    scored = [*(reply.prompt_logprobs or [None])[1:], *reply.outputs[0].logprobs]
    pairs = zip(scored, tokens_of(reply)[-len(scored) :], strict=True)
    return torch.tensor([choices[token].logprob for choices, token in pairs], dtype=torch.float64)


@torch.no_grad()
def by_transformers(model, tokens):
    """The log-probability of each token but the first, and the likeliest token in its place."""
    ids = torch.tensor([tokens])
    scores = model(ids, use_cache=False).logits[0, :-1].double().log_softmax(-1)
    return scores.gather(1, ids[0, 1:, None])[:, 0], scores.argmax(-1).tolist()


def on_reference_backend(model):
    """So that the expected values owe nothing to the kernels."""
    (model := copy.deepcopy(model)).set_hc_backend("reference")
    return model


def largest_error(model, replies):
    """Of the log-probabilities. The replies must be Transformers' greedy ones."""
    errors, model = [], on_reference_backend(model)
    for reply in replies:
        expected, likeliest = by_transformers(model, tokens_of(reply))
        actual, new_tokens = log_probabilities(reply), list(reply.outputs[0].token_ids)
        assert new_tokens == likeliest[-len(new_tokens) :]
        errors.append((actual - expected[-len(actual) :]).abs().max())
    return float(torch.stack(errors).max())


def bf16_ratio(model, folder, replies):
    """The replies' mean distance from the float32 model's log-probabilities, over that of Transformers' own bf16."""
    models = on_reference_backend(model), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    exact, theirs = (torch.cat([by_transformers(each, tokens_of(reply))[0] for reply in replies]) for each in models)
    ours = torch.cat([log_probabilities(reply) for reply in replies])
    return float((ours - exact).abs().mean() / (theirs - exact).abs().mean())
