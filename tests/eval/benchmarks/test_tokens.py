"""Prompts begin, and answers end, as in training. A reasoning model is scored on its answers."""

import json
import shutil

import pytest
import torch
from lm_eval.api.instance import Instance
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_eval.benchmarks.catalog import Catalog
from mhc_eval.benchmarks.engines.harness import Harness
from mhc_eval.benchmarks.scoring import score_task
from mhc_eval.benchmarks.text import score_text
from support.chats import ALWAYS_THINKING, CHATML, VOCABULARY, WITH_SWITCH, bare_ids, chat_tokenizer
from support.processes import ROOT
from support.runs import write_json_lines
from support.small_models import stirred_model

EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
OPENINGS = [["<s>"], ["[gMASK]", "<sop>"], []]


@pytest.fixture
def model():
    return stirred_model(vocab_size=VOCABULARY, num_hidden_layers=1, max_position_embeddings=2048)


@pytest.fixture(scope="module")
def tasks(data_dir):
    return {name: Catalog(data_dir).load(name) for name in ("triviaqa", "piqa")}


def request(kind, *arguments):
    return Instance(kind, {}, arguments, 0, metadata=("task", 0, 1))


def replying(model, tokenizer, reply):
    """Has the model write `reply(prompt)`. Returns the list that its prompts are added to."""
    prompts = []

    def generate(input_ids, **_):
        prompts.append(tokenizer.decode(input_ids[0]))
        return torch.cat([input_ids, torch.tensor([bare_ids(tokenizer, reply(prompts[-1]))])], dim=1)

    model.generate = generate
    return prompts


@torch.no_grad()
def likelihood(model, ids, last):
    ids = torch.tensor([ids])
    return model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[0, -last:].sum().item()


@pytest.mark.parametrize("is_spelled", [False, True])
@pytest.mark.parametrize("opening", OPENINGS, ids=str)
def test_every_text_has_its_opening_once(model, opening, is_spelled):
    tokenizer, start = chat_tokenizer(opening=opening), "".join(opening)
    harness, text = Harness(model, tokenizer, max_length=8), start * is_spelled + "We"
    prompts = replying(model, tokenizer, lambda prompt: "a")
    harness.generate_until([request("generate_until", text, {"until": [], "max_gen_toks": 1})])
    assert prompts == [start + "We"]
    [(found, _)] = harness.loglikelihood([request("loglikelihood", text, " do")])
    assert found == pytest.approx(likelihood(model, bare_ids(tokenizer, start + "We do"), 3), rel=1e-5)

    # With no opening, a document follows the end of another. The model has never seen this tokenizer's <s>.
    ids = bare_ids(tokenizer, (start or "</s>") + "We the people")
    in_first_window = 9 - max(1, len(opening))
    expected = likelihood(model, ids[:9], in_first_window) + likelihood(model, ids[-9:], 13 - in_first_window)
    document = text + " the people"
    assert harness.loglikelihood_rolling([request("loglikelihood_rolling", document)]) == pytest.approx([expected])
    entry, [sample] = score_text(harness, [document], parses_special_tokens=True)
    assert (sample["loglikelihood"], entry["tokens"], entry["bytes"]) == pytest.approx((expected, 13, 13))


def test_an_answer_ends_at_a_special_stop_string_and_at_any_end_token(model):
    """In a batch, a row goes on until all have stopped."""
    tokenizer = chat_tokenizer()
    model.generation_config.eos_token_id = bare_ids(tokenizer, "!")
    harness = Harness(model, tokenizer)
    for reply in ("4<sop>2<|im_end|>#### 7", "42!", "42</s>7"):
        replying(model, tokenizer, lambda prompt, reply=reply: reply)
        assert harness.generate_until([request("generate_until", "Q", {"until": ["<|im_end|>"]})]) == ["42"]


def reasoning(prompt):
    answer = f"Maker {prompt.rpartition('shelf ')[2][:3]}<|im_end|>"
    if prompt.endswith(EMPTY_THOUGHT):
        return answer
    return "<think>\n" * (not prompt.endswith("<think>\n")) + f"Who was it?\n</think>\n\n{answer}"


@pytest.mark.parametrize("template", [WITH_SWITCH, ALWAYS_THINKING, CHATML], ids=["switch", "template", "by itself"])
def test_a_reasoning_model_is_scored_on_its_answers(model, tasks, template):
    tokenizer = chat_tokenizer(template, end="<|im_end|>")
    replying(model, tokenizer, reasoning)
    harness = Harness(model, tokenizer)
    entry, answers = score_task(harness, "triviaqa", tasks["triviaqa"], None, is_chat=True)
    assert (entry["score"], answers[0]["response"]) == (100, "Maker 100")
    _, choices = score_task(harness, "piqa", tasks["piqa"], 1, is_chat=True)
    assert all(sample["prompt"].endswith(f"assistant\n{EMPTY_THOUGHT}") for sample in (*answers, *choices))


def test_a_model_that_does_not_think_gets_no_thought_and_one_that_must_is_refused(model, tasks):
    tokenizer = chat_tokenizer(CHATML)
    harness, _ = Harness(model, tokenizer), replying(model, tokenizer, lambda prompt: "Maker 100")
    for name, task in tasks.items():
        assert score_task(harness, name, task, 1, is_chat=True)[1][0]["prompt"].endswith("assistant\n")
    replying(model, tokenizer, lambda prompt: "<think>\nWell")
    with pytest.raises(ValueError, match="starts to think even after an empty thought"):
        score_task(harness, "triviaqa", tasks["triviaqa"], 1, is_chat=True)


def test_a_head_that_differs_from_its_tied_embedding_is_the_one_that_is_scored(model, tmp_path):
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = chat_tokenizer()
    _, [sample] = score_text(Harness(AutoModelForCausalLM.from_pretrained(tmp_path), tokenizer), ["We do"])
    assert sample["loglikelihood"] == pytest.approx(likelihood(model, bare_ids(tokenizer, "</s>We do"), 5), rel=1e-5)


def test_a_text_score_that_would_change_is_not_put_beside_stored_ones(model, checkpoints, tmp_path, refusal):
    model.save_pretrained(folder := tmp_path / "unused BOS"), chat_tokenizer().save_pretrained(folder)
    flags = "--text", str(write_json_lines(tmp_path / "a.jsonl", ["We do"])), "--output-dir", str(tmp_path / "out")
    shutil.copytree(ROOT / "tests/data/results_format_3", tmp_path / "out")
    assert "would not be comparable" in refusal("eval", folder, *flags)
    assert main(["eval", checkpoints[0], *flags]) == 0
