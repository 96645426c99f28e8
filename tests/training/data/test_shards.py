"""`mhc tokenize`, and training from what it writes."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from tokenizers.processors import TemplateProcessing

from mhc_cli.main import main
from mhc_training import tokenizing
from mhc_training.data import sequences
from mhc_training.data.shards import ShardRows, open_shards
from mhc_training.data.tokenizer import bpe_tokenizer, train_bpe
from support.faults import signal_at
from support.runs import (
    byte_tokenizer,
    in_children,
    record,
    rows,
    sentences,
    train,
    train_command,
    weights,
    write_json_lines,
)

DOCUMENTS = ["", *sentences(300), "Ünïon 🙂 " * 200, sentences(1)[0]]
SIZES = {"mhc_training.tokenizing._SHARD_CHARACTERS": 4000, "mhc_training.data.sequences._BATCH_CHARACTERS": 300}


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    """The command's arguments. It writes four shards and the held-out one, in many batches."""
    for name, size in SIZES.items():
        monkeypatch.setattr(name, size)
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save_pretrained(tmp_path / "bytes")
    text = write_json_lines(tmp_path / "corpus.jsonl", DOCUMENTS)

    def arguments(name="shards", data=text, tokenizer="bytes", workers=3):
        flags = "--tokenizer", tmp_path / tokenizer, "--output-dir", tmp_path / name, "--workers", workers
        return ["tokenize", *map(str, (data, *flags))]

    return arguments


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if not path.name.startswith(".")}


def flip(path, place=2500):
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("has_eval_data", [False, True])
def test_shards_give_the_run_that_their_text_gives(tmp_path, tokenize, has_eval_data):
    assert main(tokenize()) == 0
    assert len(list((tmp_path / "shards").glob("train-*.tokens"))) > 1
    # These steps take more than one epoch.
    settings = {"sequence_length": 60, "global_batch_size": 64, "max_steps": 5, "save_steps": 5}
    settings["eval_data"] = str(write_json_lines(tmp_path / "e.jsonl", sentences(9, seed=1))) if has_eval_data else None
    text = train(tmp_path, "text", tokenizer=str(tmp_path / "bytes"), **settings)
    shards = train(tmp_path, "run", data=str(tmp_path / "shards"), **settings)
    torch.testing.assert_close((weights(shards), rows(shards)), (weights(text), rows(text)), rtol=0, atol=0)
    assert record(shards)["data"]["digest"] == record(text)["data"]["digest"]


def test_the_shards_hold_every_document_and_any_row_can_be_read(tmp_path, tokenize, capsys):
    assert main(tokenize()) == main(["data", str(tmp_path / "shards"), "--show", "999"]) == 0
    assert set(map(json.loads, capsys.readouterr().out.splitlines())) == set(DOCUMENTS) - {""}
    shards = open_shards(tmp_path / "shards")[1]
    stream = np.concatenate([block for shard in shards for block in shard.read_blocks(range(shard.blocks))])
    for length in (7, 1024, 9000):  # A row of 9000 tokens spans three shards.
        found = ShardRows(shards, length)
        assert [found[index]["input_ids"].tolist() for index in range(len(found))] == (
            stream[: len(stream) // length * length].reshape(-1, length).tolist()
        )


def test_ids_past_16_bits_survive(tmp_path, tokenize):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([*(f"<{number}>" for number in range(66_000)), "nation"])
    tokenizer.save_pretrained(tmp_path / "wide")
    assert main(tokenize(tokenizer="wide")) == 0
    assert ShardRows(open_shards(tmp_path / "shards")[1], 1000)[0]["input_ids"].max() == 66_257


def kill_in_the_third_shard():
    tokenizing._SHARD_CHARACTERS, sequences._BATCH_CHARACTERS = SIZES.values()
    signal_at(signal.SIGKILL, "mhc_training.data.shards.Shard.write", call=3)


def test_it_carries_on_after_a_kill_and_mends_damage(tmp_path, tokenize, refusal, capsys):
    assert main(tokenize("whole", workers=1)) == 0
    assert in_children(tokenize(), kill_in_the_third_shard)[0] == [-signal.SIGKILL]
    assert "is not finished" in refusal(*train_command(tmp_path, data=str(tmp_path / "shards")))
    flip(tmp_path / "shards/train-0000.tokens")
    assert main(tokenize()) == 0
    assert "1 of them kept from before" in capsys.readouterr().err
    assert contents(tmp_path / "shards") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    "damage",
    [
        flip,
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-2052]),
        lambda path: path.write_bytes((old := path.read_bytes())[2052:4104] + old[:2052] + old[4104:]),
    ],
    ids=["a bit", "missing", "cut short", "blocks swapped"],
)
def test_a_damaged_shard_is_refused_by_name(tmp_path, tokenize, refusal, damage):
    assert main(tokenize()) == 0
    damage(tmp_path / "shards/train-0001.tokens")
    assert "train-0001.tokens is damaged" in refusal(*train_command(tmp_path, data=str(tmp_path / "shards")))
    assert not (tmp_path / "run").exists()


def test_damage_that_the_first_check_passes_over_is_never_trained_on(tmp_path, tokenize, refusal, monkeypatch):
    assert main(tokenize()) == 0
    flip(tmp_path / "shards/train-0001.tokens")
    monkeypatch.setattr("mhc_training.data.shards._BLOCKS_CHECKED_AT_START", 1)
    open_shards(tmp_path / "shards")
    command = train_command(tmp_path, data=str(tmp_path / "shards"), sequence_length=64, global_batch_size=64)
    assert "train-0001.tokens is damaged" in refusal(*command)


def test_another_tokenizer_or_corpus_is_refused(tmp_path, tokenize, refusal):
    bpe_tokenizer(train_bpe(["ab"] * 3, 6, vocab_size=258), 256).save_pretrained(tmp_path / "other")
    assert main(tokenize()) == main(tokenize("other shards", tokenizer="other")) == 0
    shards, before = tmp_path / "shards", contents(tmp_path / "shards")
    command = train_command(tmp_path, data=str(shards))
    assert f"{shards} was tokenised with another tokenizer" in refusal(*command, "--tokenizer", tmp_path / "other")
    assert "other shards was tokenised with" in refusal(*command, "--data", shards, "--data", tmp_path / "other shards")
    assert "tokenised already" in refusal(*command, "--text-field", "body")
    assert "another tokenizer's shards" in refusal(*tokenize(tokenizer="other"))
    assert "another corpus" in refusal(*tokenize(data=write_json_lines(tmp_path / "b.jsonl", sentences(50))))
    assert "tokenised already" in refusal(*tokenize("again", data=shards))
    assert "holds tokenizer.json" in refusal(*tokenize("bytes"))
    assert contents(shards) == before
    shutil.copy(tmp_path / "other shards/train-0001.tokens", shards)
    assert "train-0001.tokens is damaged, or is from another" in refusal(*command)
