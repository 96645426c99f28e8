"""Special tokens in what `mhc generate` and `mhc serve` read and write."""

import pytest

from mhc_serving.generation import Sampling, Writer
from mhc_serving.protocol import Chat
from support.chats import CHATML, INSTRUCTIONS, VOCABULARY, WITH_SWITCH, bare_ids, chat, chat_tokenizer
from support.small_models import stirred_model


@pytest.fixture(scope="module")
def model():
    return stirred_model(vocab_size=VOCABULARY, num_hidden_layers=1, num_mtp_layers=1, eos_token_id=258)


@pytest.mark.parametrize(
    ("opening", "new_text"), [(["<s>"], "<s>"), (["[gMASK]", "<sop>"], "[gMASK]<sop>"), ([], "</s>")]
)
def test_a_prompt_has_its_opening_once(model, opening, new_text):
    start = "".join(opening)
    for template in (CHATML, start + CHATML):
        writer = Writer(model, tokenizer := chat_tokenizer(template, opening))
        assert writer.prompt("We") == writer.prompt(start + "We") == bare_ids(tokenizer, start + "We")
        expected = f"{start}<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
        assert writer.chat_prompt(chat("Hi")) == bare_ids(tokenizer, expected)
        assert writer.new_text_prompt() == bare_ids(tokenizer, new_text)


@pytest.mark.parametrize(
    ("written", "stop", "expected", "tokens"),
    [
        ("ab<|im_end|>cd", ["<|im_end|>"], "ab", 3),
        ("ab<|im_end|>cd", ["<|im_start|>", "<", "end"], "abcd", 6),
        ("a<|im_end|>b<|im_end|>\nuser", ["<|im_end|>\nu"], "ab", 6),
        ("ab<|im_end|>cd", ["b<|im_end|>c"], "a", 4),
        ("a<|im_end|>", ["<|im_end|>\n"], "a", 3),
        ("é<sop>é<|im_start|>", ["<|im_start|>"], "éé", 6),
        ("a<sop>bc", ["ab"], "", 3),
        ("<think>a</think>b", [], "<think>a</think>b", 5),
        ("<think>a</think>b", ["</think>"], "<think>a", 3),
    ],
)
def test_a_stop_string_may_hold_special_tokens(model, written, stop, expected, tokens):
    tokenizer, pieces = chat_tokenizer(INSTRUCTIONS), []
    script = iter(bare_ids(tokenizer, written + "</s>"))

    def dictate(module, args, logits):
        logits[0, -1, next(script)] = 1e9

    with model.lm_head.register_forward_hook(dictate):
        ending = Writer(model, tokenizer).write([5], Sampling(temperature=0, stop=stop), pieces.append, continues=False)
    assert ("".join(pieces), ending) == (expected, ("stop", tokens))


def test_a_request_can_switch_thinking_off(model):
    writer = Writer(model, tokenizer := chat_tokenizer(WITH_SWITCH))
    for switches in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        expected = tokenizer.apply_chat_template(chat("Hi"), add_generation_prompt=True, **switches).input_ids
        assert Chat(model="m", messages=chat("Hi"), chat_template_kwargs=switches).prompts(writer) == [expected]
    assert tokenizer.decode(expected).endswith("</think>\n\n")
