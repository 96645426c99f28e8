import json
import math
import statistics

import evaluate
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_eval import TEXT_METRIC_PATH
from mhc_eval.benchmarks.text import _stderr_of_ratio
from support.runs import byte_tokenizer, write_json_lines

DOCUMENTS = ["Café au lait.", "We the people. " * 6]  # 14 bytes, and 90 that take two windows of 64.


@pytest.fixture
def metric(tmp_path):
    return evaluate.load(TEXT_METRIC_PATH, keep_in_memory=True, cache_dir=tmp_path)


def nats_by_hand(model, tokenizer):
    def nats(ids, last):
        ids = torch.tensor([ids])
        log_probabilities = model(ids[:, :-1]).logits.log_softmax(-1).gather(-1, ids[:, 1:, None])
        return -log_probabilities[0, -last:].sum().item()

    short, long = ([tokenizer.bos_token_id, *tokenizer(document).input_ids] for document in DOCUMENTS)
    return nats(short, 14) + nats(long[:65], 64) + nats(long[-65:], 26)


def test_the_command_and_the_metric_match_the_models_own_logits(checkpoints, tmp_path, metric):
    nats = nats_by_hand(AutoModelForCausalLM.from_pretrained(checkpoints[0]), byte_tokenizer())
    expected = {
        "bits_per_byte": nats / math.log(2) / 104,
        "perplexity": math.exp(nats / 104),
        "tokens": 104,
        "bytes": 104,
    }
    assert metric.compute(predictions=DOCUMENTS, model=checkpoints[0]) == pytest.approx(expected, rel=1e-5)

    text = write_json_lines(tmp_path / "text.jsonl", DOCUMENTS)
    assert main(["eval", checkpoints[0], "--text", str(text), "--batch-size", "2", "--output-dir", str(tmp_path)]) == 0
    [results] = json.loads((tmp_path / "results.json").read_text())["results"].values()
    assert list(results) == ["text"]
    assert {key: results["text"][key] for key in expected} == pytest.approx(expected, rel=1e-5)
    assert "The paper's" not in (tmp_path / "results.md").read_text()


def test_text_that_is_not_utf_8_is_scored_only_once_its_encoding_is_named(checkpoints, tmp_path, refusal):
    (text := tmp_path / "text.txt").write_bytes(DOCUMENTS[0].encode("cp1252"))
    command = ["eval", checkpoints[0], "--text", str(text), "--output-dir", str(tmp_path / "scores")]
    assert "line 1: the byte 0xe9 is not valid UTF-8" in refusal(*command)
    assert main([*command, "--encoding", "cp1252"]) == 0
    [results] = json.loads((tmp_path / "scores/results.json").read_text())["results"].values()
    assert results["text"]["bytes"] == 14


def test_a_model_that_knows_nothing_even_if_its_tokenizer_adds_a_token(checkpoints, metric):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(checkpoints[0]).train(), byte_tokenizer()
    torch.nn.init.zeros_(model.lm_head.weight)
    start = tokenizer.bos_token, tokenizer.bos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(f"{start[0]} $A", special_tokens=[start])
    result = metric.compute(predictions=DOCUMENTS, model=model, tokenizer=tokenizer)
    assert (result["bits_per_byte"], result["perplexity"]) == pytest.approx((math.log2(257), 257), rel=1e-5)
    assert model.training


def test_documents_of_one_size_have_the_usual_standard_error():
    bits = [10.0, 14.0, 21.0, 11.0]
    assert _stderr_of_ratio(bits, [5] * 4) == pytest.approx(statistics.stdev(bits) / 5 / 4**0.5)
