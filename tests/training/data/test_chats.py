"""Chats that were rendered as text, in sequences, under document masking and in shards."""

import json

import numpy as np
import pytest
import torch

from mhc_cli.main import main
from mhc_training.config.plan import make_plan
from mhc_training.data.boundaries import next_turn_tokens, split_documents
from mhc_training.data.sequences import collate_documents, pack
from mhc_training.data.shards import open_shards
from mhc_training.data.tokenizer import opening_tokens
from mhc_training.loop.preparation import prepare_data
from support.chats import CHATML, INSTRUCTIONS, VOCABULARY, bare_ids, chat, chat_tokenizer
from support.runs import byte_tokenizer, sentences, train_command, write_json_lines
from support.small_models import stirred_model

FAMILIES = {
    "BOS in the template": {"template": INSTRUCTIONS, "opening": ["<s>"]},
    "two opening tokens": {"template": "[gMASK]<sop>" + CHATML, "opening": ["[gMASK]", "<sop>"]},
    "BOS, but not in the template": {"template": CHATML, "opening": ["<s>"], "end": "<|im_end|>"},
    "each turn has the end token": {"template": CHATML, "end": "<|im_end|>"},
}


def rendered(tokenizer, count=40):
    return [tokenizer.apply_chat_template(chat("Say", text, "And?", "No"), tokenize=False) for text in sentences(count)]


def tokenize(folder, tokenizer, documents):
    tokenizer.save_pretrained(folder / "tokenizer")
    text, shards = write_json_lines(folder / "chats.jsonl", documents), folder / "shards"
    flags = "--tokenizer", folder / "tokenizer", "--output-dir", shards, "--special-tokens", "parse"
    assert main(["tokenize", *map(str, (text, *flags))]) == 0
    return shards


@pytest.mark.parametrize(
    ("opening", "document", "expected"),
    [
        (["<s>"], "<s>[INST]a[/INST]b</s>", "<s>[INST]a[/INST]b</s>"),
        (["<s>"], "a</s>b", "<s>a</s>b</s>"),
        (["<s>"], "<s><s>a", "<s>a</s>"),
        (["[gMASK]", "<sop>"], "[gMASK]<sop>a", "[gMASK]<sop>a</s>"),
        (["</s>"], "</s>a</s>", "</s>a</s>"),
        ([], "<s>a</s>", "<s>a</s>"),
    ],
)
def test_a_document_has_one_opening_and_one_end(opening, document, expected):
    tokenizer = chat_tokenizer(opening=opening)
    [ids] = pack([document] * 2, tokenizer, 99, opening_tokens(tokenizer), parses_special_tokens=True)
    assert ids.tolist() == bare_ids(tokenizer, expected) * 2


def test_the_manuals_recipe_gives_the_tokens_of_transformers_own_chat_template(tmp_path):
    tokenizer = chat_tokenizer(**FAMILIES["BOS in the template"])
    shards = tokenize(tmp_path, tokenizer, rendered(tokenizer))
    chats = [tokenizer.apply_chat_template(chat("Say", text, "And?", "No")).input_ids for text in sentences(40)]
    from_text = {"data": str(tmp_path / "chats.jsonl"), "tokenizer": str(shards), "special_tokens": "parse"}
    for settings in (from_text, {"data": str(shards)}):
        rows = prepare_data(make_plan(settings, tmp_path / "run"), None).parts[0].rows
        ids = np.concatenate([rows[index]["input_ids"] for index in range(len(rows))])
        _, *documents, _ = np.split(ids, np.flatnonzero(ids == tokenizer.bos_token_id))
        assert len(documents) > 30
        assert all(document.tolist() in chats for document in documents)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_end_of_a_turn_does_not_end_the_document(family):
    tokenizer = chat_tokenizer(**FAMILIES[family])
    marks = tokenizer.eos_token_id, opening_tokens(tokenizer), next_turn_tokens(tokenizer)
    texts = [*rendered(tokenizer, 2), "\nPlain text.", *rendered(tokenizer, 1)]
    documents = [next(pack([text], tokenizer, 999, marks[1], parses_special_tokens=True)).tolist() for text in texts]
    ids = [token for document in documents for token in document]
    positions = collate_documents([{"input_ids": torch.tensor(ids)}], *marks)["position_ids"][0]
    assert positions.tolist() == [place for document in documents for place in range(len(document))]
    for size in (1, 2, 7, 999):
        assert list(split_documents((ids[at : at + size] for at in range(0, len(ids), size)), *marks)) == documents


def test_shards_give_whole_chats_and_are_scored_with_their_special_tokens(tmp_path, capsys):
    tokenizer = chat_tokenizer(**FAMILIES["BOS in the template"])
    shards = tokenize(tmp_path, tokenizer, chats := rendered(tokenizer))
    assert main(["data", str(shards), "--show", "99"]) == 0
    shown = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert sorted(f"<s>{each}</s>" for each in shown) == chats

    stirred_model(vocab_size=VOCABULARY, num_hidden_layers=1).save_pretrained(model := tmp_path / "tokenizer")
    assert main(["eval", str(model), "--text", str(shards), "--limit", "1", "--output-dir", str(tmp_path / "o")]) == 0
    result = json.loads((tmp_path / "o/results.json").read_text())["results"]["tokenizer"]["text"]
    assert result["tokens"] == len(shown[0]) - len("</s>") + 1


@pytest.mark.parametrize("other", [byte_tokenizer(), chat_tokenizer()], ids=["other tokens", "no BOS"])
def test_shards_whose_tokenizer_was_replaced_are_refused_by_every_command(tmp_path, refusal, other):
    shards, model = tokenize(tmp_path, chat_tokenizer(opening=["<s>"]), sentences(40)), tmp_path / "tokenizer"
    stirred_model(vocab_size=VOCABULARY, num_hidden_layers=1).save_pretrained(model)
    other.backend_tokenizer.save(str(shards / "tokenizer.json"))
    assert open_shards(shards)[0]["finished"]
    output = "--output-dir", tmp_path / "out"
    for command in (
        ["data", shards],
        ["data", shards, tmp_path / "chats.jsonl"],
        ["eval", model, "--text", shards, *output],
        ["inspect", model, "--data", shards, *output],
        train_command(tmp_path, data=str(shards)),
        [*train_command(tmp_path, data=str(shards)), "--dry-run"],
    ):
        assert f"The tokenizer in {shards} (tokenizer.json" in refusal(*command), command
