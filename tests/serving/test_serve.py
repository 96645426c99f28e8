"""`mhc serve`, with the real `openai` client on loopback."""

import http.client
import json
from contextlib import closing, contextmanager
from types import SimpleNamespace

import openai
import pytest
import torch
from peft import get_peft_model
from pydantic import ValidationError
from tokenizers import decoders

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from mhc_serving.generation import Sampling, Writer
from mhc_serving.protocol import Chat, Completion
from mhc_training import lora_config
from modeling_mhc import add_hyper_connections
from modeling_mhc.io.loading import load_model, load_tokenizer
from support.exports import saved_model, small_tokenizer
from support.processes import ROOT, free_port
from support.runs import serving_child, wait_until_listening
from support.small_models import stirred_model
from support.stock_models import FAMILIES, stir, stock
from support.xing import write_xing

MESSAGES = [{"role": "user", "content": "In 1801 the union is"}]


@contextmanager
def client_of(folder, *options, prepare=None, flags=()):
    port = free_port()
    with serving_child([*options, "serve", str(folder), "--port", str(port), *flags], prepare) as (child, log):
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


def test_drafting_changes_no_reply_and_no_count(tmp_path, refusal):
    tokenizer, model = small_tokenizer(), stirred_model(vocab_size=400, num_mtp_layers=1)
    with torch.no_grad():  # With two likely tokens, many drafts are right.
        model.lm_head.weight.zero_()[tokenizer.convert_tokens_to_ids(["a", "b"]), 0] = torch.tensor([9.0, -9.0])
    model.save_pretrained(tmp_path), tokenizer.save_pretrained(tmp_path)
    plain = Writer(model, tokenizer)
    with client_of(tmp_path, flags=["--use-mtp"]) as client:
        assert_replies(client, tmp_path, greedy_reply(model, tokenizer))
        for stop in ("aa", "ab", "ba", "bb", "aaa", "bbb", "aab", "bba"):
            pieces = []
            ending = plain.write(plain.prompt("In"), Sampling(20, 0, stop=[stop]), pieces.append, continues=True)
            reply = client.completions.create(model=str(tmp_path), prompt="In", max_tokens=20, temperature=0, stop=stop)
            assert (reply.choices[0].text, reply.usage.completion_tokens) == ("".join(pieces), ending.tokens)
    without = saved_model(tmp_path / "without")
    assert "no multi-token prediction block" in refusal("serve", without, "--use-mtp", "--port", free_port())


def test_an_adapter_on_a_model_with_a_plugins_constraint(tmp_path, only_built_in_kinds):
    plugin = "--plugin", str(ROOT / "examples/orthogonal.py")
    run_plugins(plugin[1:])
    tokenizer, base = small_tokenizer(), saved_model(tmp_path / "model", hc_kind="orthogonal")
    speaking_ascii(load_model(str(base)), tokenizer).save_pretrained(base)
    model = load_model(str(base))
    adapted = get_peft_model(model, lora_config(model, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    with client_of(tmp_path / "adapter", *plugin) as client:
        assert_replies(client, tmp_path / "adapter", greedy_reply(adapted, tokenizer))


def test_xing_completes_a_prompt(tmp_path):
    with client_of(write_xing(tmp_path)) as client:
        usage = client.completions.create(model=str(tmp_path), prompt="the union", max_tokens=3, temperature=0).usage
    assert usage.completion_tokens == 3


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model with a context of 48, that never ends by itself, and whose saved generation config is greedy."""
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("served"), small_tokenizer()
    model = speaking_ascii(stirred_model(vocab_size=400, max_position_embeddings=48), tokenizer)
    model.lm_head.weight.data *= 10
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    with client_of(folder) as client:

        def complete(**fields):
            request = {"model": str(folder), "prompt": "the union", "max_tokens": 12} | fields
            return client.completions.create(**request)

        def chat(**fields):
            return client.chat.completions.create(**{"model": str(folder), "messages": MESSAGES} | fields)

        def text(**fields):
            whole = complete(**fields).choices[0].text
            assert "".join(chunk.choices[0].text for chunk in complete(**fields, stream=True)) == whole
            return whole

        yield SimpleNamespace(client=client, complete=complete, chat=chat, text=text, model=model, tokenizer=tokenizer)


def test_it_samples_as_generate_does(served):
    ids = served.tokenizer("the union", return_tensors="pt").input_ids
    for settings in ({"temperature": 1.5}, {"top_p": 0.7}):
        torch.manual_seed(5)
        expected = served.model.generate(ids, do_sample=True, top_k=0, max_new_tokens=12, **settings)[0, ids.shape[1] :]
        assert served.text(seed=5, **settings) == served.tokenizer.decode(expected) != served.text(temperature=0)
    assert served.text(top_p=0) == served.text(temperature=0) == served.text(temperature=1e-40)
    assert len({served.complete(temperature=2).choices[0].text for _ in range(3)}) == 3
    assert served.chat(seed=1).choices[0].message != served.chat(seed=2).choices[0].message


def test_a_reply_ends_before_its_stop_string(served):
    whole = served.text(seed=0)
    for stop in (whole[7:15], whole[-1], whole[:2]):
        assert served.text(seed=0, stop=["never said", stop]) == whole.partition(stop)[0]
        assert served.complete(seed=0, stop=stop).choices[0].finish_reason == "stop"
    assert served.text(seed=0, stop=whole[-3:] + "!") == whole
    reply = served.chat(seed=0).choices[0].message.content
    assert served.chat(seed=0, stop=reply[9:14]).choices[0].message.content == reply.partition(reply[9:14])[0]


def test_several_choices_and_prompts_and_the_echo(served):
    ids = served.tokenizer("a nation").input_ids
    answer = served.complete(prompt=["the union", "a nation"], n=2, seed=3, echo=True)
    assert [choice.text for choice in answer.choices] == [
        start + served.text(prompt=prompt, seed=seed)
        for start, prompt in (("the union", "the union"), ("a nation", ids))
        for seed in (3, 4)
    ]
    assert answer.usage.completion_tokens == 4 * 12
    *chunks, last = served.chat(n=2, max_completion_tokens=3, stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].index for chunk in chunks if chunk.choices[0].finish_reason] == [0, 1]
    assert last.usage.completion_tokens == 6


def test_biases_and_penalties(served):
    a, b = served.tokenizer.convert_tokens_to_ids(["\u0100", "!"])  # These two tokens' logits are near 0.
    biased = {"temperature": 0, "logit_bias": {a: 100, b: 97}, "max_tokens": 5}
    assert served.text(**biased) == served.text(**biased, presence_penalty=2) == "\0" * 5
    assert served.text(**biased, frequency_penalty=2) == "\0\0!\0!"
    ended = served.complete(logit_bias={served.tokenizer.eos_token_id: 100}).choices[0]
    assert (ended.text, ended.finish_reason) == ("", "stop")


@pytest.mark.parametrize("limit", [None, 1000])
def test_it_stops_at_the_context(served, limit):
    for answer in (served.complete(max_tokens=limit, temperature=0), served.chat(max_tokens=limit, temperature=0)):
        assert (answer.usage.total_tokens, answer.choices[0].finish_reason) == (48, "length")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("endpoint", "fields", "reason"),
    [
        ("complete", {"logprobs": 0}, "logprobs: this server does not support it"),
        ("complete", {"best_of": 3}, "best_of"),
        ("complete", {"suffix": "end"}, "suffix"),
        ("complete", {"extra_body": {"top_k": 3}}, "top_k"),
        ("complete", {"temperature": -1}, "temperature"),
        ("complete", {"max_tokens": 0}, "max_tokens"),
        ("complete", {"prompt": ""}, "The prompt is empty"),
        ("complete", {"prompt": []}, "The prompt is empty"),
        ("complete", {"prompt": "9 " * 48}, "fill the context of 48"),
        ("complete", {"prompt": "9" * 100_000}, "100,000 characters"),
        ("complete", {"prompt": [400]}, "token 400"),
        ("complete", {"logit_bias": {-1: 1}}, "logit_bias has token -1"),
        ("complete", {"logit_bias": dict.fromkeys(range(16_385), 1)}, "logit_bias: .* the limit is 16,384"),
        ("complete", {"stop": ["a"] * 17}, "stop: it has 17 items, but the limit is 16"),
        ("complete", {"prompt": [[1]] * 129}, "prompt: it asks for 129 completions, but the limit is 128"),
        ("chat", {"extra_body": {"messages": MESSAGES * 4097}}, "messages: .* the limit is 4,096"),
        ("chat", {"extra_body": {"chat_template_kwargs": {"tools": 1}}}, "chat_template_kwargs.tools"),
        ("chat", {"logprobs": True}, "logprobs"),
        ("chat", {"response_format": {"type": "json_object"}}, "response_format"),
        ("chat", {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ("chat", {"messages": []}, "messages"),
        ("chat", {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content"),
    ],
)
def test_what_it_does_not_do_is_refused_by_name(served, endpoint, fields, reason, stream):
    with pytest.raises(openai.BadRequestError, match=reason):
        getattr(served, endpoint)(**fields, stream=stream)


def test_what_asks_for_nothing_is_accepted_and_other_names_are_not_found(served):
    served.chat(logprobs=False, tools=[], response_format={"type": "text"}, stop=None, user="me", max_tokens=1)
    served.complete(model=served.client.models.list().data[0].id, best_of=1, logprobs=None)
    with pytest.raises(openai.NotFoundError, match="not 'gpt2'"):
        served.complete(model="gpt2")
    with pytest.raises(openai.NotFoundError, match="This server has POST /v1/completions"):
        served.client.embeddings.create(model="a", input="b")


def send(served, method, path, body=None, **headers):
    with closing(http.client.HTTPConnection("127.0.0.1", served.client.base_url.port, timeout=60)) as connection:
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_a_large_request_is_refused_before_it_is_read(served):
    with pytest.raises(openai.APIStatusError, match=r"413.*The limit is 1,048,576 bytes"):
        served.complete(prompt="a" * 2_000_000)
    # The refusal comes from the header alone, since no body is sent.
    assert send(served, "POST", "/v1/completions", Content_Length="2000000")[0] == 413
    assert send(served, "POST", "/v1/completions", iter([b" " * 2**16] * 17))[0] == 413
    request = json.dumps({"model": served.client.models.list().data[0].id, "prompt": "a", "max_tokens": 1}).encode()
    chunks = iter([request, b" " * (2**20 - len(request))])
    assert send(served, "POST", "/v1/completions", chunks, Content_Type="application/json")[0] == 200


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        (Completion, {"prompt": [None] * 1000}),
        (Completion, {"prompt": [[None] * 1000] * 9}),
        (Completion, {"prompt": "a", "stop": [0] * 1000}),
        (Completion, {"prompt": "a"} | dict.fromkeys(map(str, range(1000)), 0)),
        (Chat, {"messages": [{}] * 1000}),
        (Chat, {"messages": [{"role": "user", "content": [{}] * 1000}]}),
    ],
)
def test_many_mistakes_cost_no_more_than_one(kind, fields):
    with pytest.raises(ValidationError) as caught:
        kind.model_validate({"model": "m"} | fields)
    assert caught.value.error_count() <= 4


def test_on_loopback_it_answers_only_to_this_machines_names(served):
    for host in ("localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]:8000"):
        assert send(served, "GET", "/health", Host=host) == (200, {"status": "ok"})
    for host in ("other.example", "localhost.other.example:8000", "127.0.0.1.other.example", "[", ""):
        for method, path in (("GET", "/v1/models"), ("POST", "/v1/completions")):
            status, answer = send(served, method, path, Host=host)
            assert (status, f"not to Host {host!r}" in answer["error"]["message"]) == (403, True)


def test_a_sentencepiece_completion_joins_up_with_its_prompt(tmp_path):
    tokenizer = load_tokenizer(str(write_xing(tmp_path)))
    tokenizer.backend_tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    prompt, text, pieces = "In 1801 \U0001f642", " the \u65e5\u672c\u8a9e  is free", []
    ids = tokenizer(prompt).input_ids
    answer = iter([*tokenizer(prompt + text).input_ids[len(ids) :], tokenizer.eos_token_id])
    model, uses_cudnn = load_model(str(tmp_path)), []

    def dictate(module, args, logits):
        uses_cudnn.append(torch.backends.cuda.cudnn_sdp_enabled())
        logits[0, -1, next(answer)] = 1e9

    model.lm_head.register_forward_hook(dictate)
    assert Writer(model, tokenizer).write(ids, Sampling(), pieces.append, continues=True).reason == "stop"
    assert "".join(pieces) == text
    assert not any(uses_cudnn)


def test_generate_stops_at_the_context_too(tmp_path, capsys, refusal):
    folder = saved_model(tmp_path, max_position_embeddings=8)
    assert main(["generate", str(folder), "--prompt", "the", "--seed", "0"]) == 0
    assert "context of 8 tokens is full" in capsys.readouterr().err
    assert "fill the context of 8" in refusal("generate", folder, "--prompt", "9 " * 9)


def test_generate_applies_the_chat_template(tmp_path, capsys, refusal):
    folder, tokenizer = saved_model(tmp_path), small_tokenizer()
    flags = "--prompt", MESSAGES[0]["content"], "--chat", "--temperature", "0", "--max-new-tokens", "6"
    assert main(["generate", str(folder), *flags]) == 0
    assert capsys.readouterr().out == greedy_reply(load_model(str(folder)), tokenizer) + "\n"
    (folder / "chat_template.jinja").unlink()
    assert "has no chat template" in refusal("generate", folder, *flags)
