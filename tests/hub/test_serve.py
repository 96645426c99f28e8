"""`mhc serve`, with the real `openai` client on loopback."""

from contextlib import contextmanager

import openai
import pytest
import torch
from peft import get_peft_model

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from mhc_training import lora_config
from modeling_mhc import add_hyper_connections
from modeling_mhc.io.loading import load_model
from support.exports import saved_model, small_tokenizer
from support.processes import ROOT, free_port
from support.runs import fork_instead_of_spawning, serving_child, wait_until_listening
from support.small_models import stirred_model
from support.stock_models import FAMILIES, stir, stock
from support.xing import write_xing

MESSAGES = [{"role": "user", "content": "In 1801 the union is"}]


@contextmanager
def client_of(folder, *options, prepare=fork_instead_of_spawning):
    port = free_port()
    with serving_child([*options, "serve", str(folder), "--port", str(port)], prepare) as (child, log):
        assert wait_until_listening(child, log) == [("127.0.0.1", port)]
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=f"http://127.0.0.1:{port}/v1", api_key="-", http_client=direct, max_retries=0
        ) as client:
            yield client


def greedy_reply(model, tokenizer):
    inputs = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=6, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


def assert_replies(client, folder, expected):
    request = {"model": str(folder), "messages": MESSAGES, "max_tokens": 6, "temperature": 0}
    assert client.chat.completions.create(**request).choices[0].message.content == expected
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices) == expected


@torch.no_grad()
def speaking_ascii(model, tokenizer):
    """A stream holds back the first bytes of a character."""
    is_word = [tokenizer.decode([index]).isalpha() and tokenizer.decode([index]).isascii() for index in range(380)]
    model.lm_head.weight[~torch.tensor(is_word + [False] * 20)] *= 1e-3
    return model


@pytest.mark.parametrize("family", ["deepseek_v3", *FAMILIES])
def test_each_family_replies_as_generate_does(tmp_path, family):
    tokenizer = small_tokenizer()
    model = (
        stir(add_hyper_connections(stock(family, vocab_size=400)))
        if family in FAMILIES
        else stirred_model(vocab_size=400)
    )
    speaking_ascii(model, tokenizer)
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    with client_of(tmp_path) as client:
        assert_replies(client, tmp_path, greedy_reply(model, tokenizer))


def test_an_adapter_on_a_model_with_a_plugins_constraint(tmp_path, only_built_in_kinds):
    plugin = "--plugin", str(ROOT / "examples/orthogonal.py")
    run_plugins(plugin[1:])
    tokenizer, base = small_tokenizer(), saved_model(tmp_path / "model", hc_kind="orthogonal")
    speaking_ascii(load_model(str(base)), tokenizer).save_pretrained(base)
    model = load_model(str(base))
    adapted = get_peft_model(model, lora_config(model, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with client_of(tmp_path / "adapter", *plugin, prepare=None) as client:
        assert_replies(client, tmp_path / "adapter", greedy_reply(adapted, tokenizer))


def test_xing_completes_a_prompt(tmp_path):
    with client_of(write_xing(tmp_path)) as client:
        usage = client.completions.create(model=str(tmp_path), prompt="the union", max_tokens=3, temperature=0).usage
    assert usage.completion_tokens == 3


def test_generate_applies_the_chat_template(tmp_path, capsys, refusal):
    folder, tokenizer = saved_model(tmp_path), small_tokenizer()
    flags = "--prompt", MESSAGES[0]["content"], "--chat", "--temperature", "0", "--max-new-tokens", "6"
    assert main(["generate", str(folder), *flags]) == 0
    assert capsys.readouterr().out == greedy_reply(load_model(str(folder)), tokenizer) + "\n"
    (folder / "chat_template.jinja").unlink()
    assert "has no chat template" in refusal("generate", folder, *flags)
