"""`generate(use_mtp=True)`."""

import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from scipy.stats import chisquare
from transformers import DynamicCache

from mhc_configuration.kinds import KINDS
from modeling_mhc import add_hyper_connections
from modeling_mhc.hf_compat import CACHE
from modeling_mhc.mtp.drafting import MtpDrafter, check_can_draft
from support.small_models import assert_same, fresh_model, random_ids, stirred_model
from support.stock_models import stock

# With so few tokens, random drafts are often right.
FEW_TOKENS = {"vocab_size": 4, "num_hidden_layers": 1, "num_mtp_layers": 1}


def passes_and_output(model, **options):
    passes = []
    with model.model.register_forward_hook(lambda *_: passes.append(1)):
        output = model.generate(**options)
    return len(passes), output


@pytest.mark.parametrize("fields", [*({"hc_kind": kind} for kind in KINDS), {"mtp_form": "plain"}], ids=str)
def test_greedy_output_is_the_same_and_drafts_are_what_training_scores(fields, monkeypatch):
    model, drafts, next_logits = stirred_model(**FEW_TOKENS | fields), {}, MtpDrafter._next_logits

    def keeping(self, ids, *args, **kwargs):
        drafts[ids.shape[1]] = next_logits(self, ids, *args, **kwargs)
        return drafts[ids.shape[1]]

    monkeypatch.setattr(MtpDrafter, "_next_logits", keeping)
    options = {"input_ids": torch.tensor([[0, 3, 1, 2]]), "max_new_tokens": 24, "no_repeat_ngram_size": 4}
    passes, ids = passes_and_output(model, **options, use_mtp=True)
    assert torch.equal(ids, model.generate(**options))
    assert 12 < passes < 24  # Some drafts were accepted, and some were not.
    whole = []
    with model.lm_head.register_forward_hook(lambda _, args, logits: whole.append(logits)):
        model(ids, labels=ids, output_mtp_loss=True)
    assert_same(drafts, {length: whole[1][:, length - 2] for length in drafts})


def test_it_ends_where_plain_decoding_does():
    model, prompt = stirred_model(**FEW_TOKENS), torch.tensor([[0, 3, 1, 2]])
    cases = [{"max_new_tokens": count} for count in range(1, 8)] + [{"eos_token_id": end} for end in range(4)]
    cases += [{"stopping_criteria": [lambda ids, _, at=at: torch.tensor([ids.shape[1] == at])]} for at in range(5, 16)]
    cases += [{"attention_mask": torch.tensor([[0, 0, 1, 1]])}, {"repetition_penalty": 1.5}]
    for case in cases:
        options = {"input_ids": prompt, "max_new_tokens": 14, "no_repeat_ngram_size": 4, "pad_token_id": 0} | case
        assert model.generate(**options, use_mtp=True).tolist() == model.generate(**options).tolist(), case


@pytest.mark.parametrize("stops", [[], [lambda ids, _: ids[:, -1] == 9]], ids=["sampled drafts", "likeliest drafts"])
@torch.no_grad()
def test_sampling_keeps_its_distribution(stops):
    """Of the second token, which is the drafted one, and the third."""
    model, draws = fresh_model(**FEW_TOKENS | {"vocab_size": 3, "initializer_range": 0.15}), 300
    texts = torch.cartesian_prod(torch.tensor([1]), *[torch.arange(3)] * 3)
    chances = (model(texts).logits[:, :-1] / 0.8).softmax(-1).gather(-1, texts[:, 1:, None]).prod(1).view(3, 9).sum(0)
    options = {"do_sample": True, "temperature": 0.8, "max_new_tokens": 3, "stopping_criteria": stops, "use_mtp": True}
    drawn = torch.cat([model.generate(texts[:1, :1], **options) for _ in range(draws)])
    counts = (3 * drawn[:, 2] + drawn[:, 3]).bincount(minlength=9)
    assert chisquare(counts, draws * chances.double() / chances.double().sum()).pvalue > 0.01


@pytest.mark.parametrize("drafter", ["use_mtp", "prompt_lookup_num_tokens", "assistant_model"])
def test_drafting_takes_an_empty_cache_and_refuses_the_last_turns(drafter):
    model = stirred_model(**FEW_TOKENS) if drafter == "use_mtp" else add_hyper_connections(stock("llama"))
    drafting = {drafter: stock("llama") if drafter == "assistant_model" else 1 if "lookup" in drafter else True}
    options, prompt = {"max_new_tokens": 8, "no_repeat_ngram_size": 4}, torch.tensor([[0, 3, 1, 2]])
    with_cache = {CACHE: DynamicCache()}
    first_turn = model.generate(prompt, **options, **drafting, **with_cache)
    assert torch.equal(first_turn, model.generate(prompt, **options))
    prompt = torch.cat([first_turn, prompt], dim=1)
    with pytest.raises(ValueError, match="needs an empty cache, and this one holds 11 tokens"):
        model.generate(prompt, **options, **drafting, **with_cache)
    assert torch.equal(model.generate(prompt, **options, **with_cache), model.generate(prompt, **options))


def test_what_cannot_draft_says_so():
    with pytest.raises(ValueError, match="as input_ids"):
        fresh_model(num_mtp_layers=1).generate(inputs_embeds=torch.randn(1, 3, 32), use_mtp=True, max_new_tokens=2)
    with pytest.raises(ValueError, match=r"no multi-token prediction block.*--mtp-only"):
        fresh_model().generate(random_ids(1), use_mtp=True, max_new_tokens=2)
    tuned = get_peft_model(
        fresh_model(num_mtp_layers=1), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(ValueError, match="learns a prompt"):
        check_can_draft(tuned)
