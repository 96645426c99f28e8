import json
import re
import runpy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from modeling_mhc import add_hyper_connections
from support.processes import ROOT
from support.runs import byte_tokenizer
from support.small_models import assert_same
from support.stock_models import stock


def test_nanogpt_starts_as_the_plain_model_and_learns():
    path = ROOT / "examples/nanogpt.py"
    example, ids = runpy.run_path(str(path)), torch.randint(256, (2, 9))
    model = example["GPT"]()
    x = model.tokens(ids) + model.positions.weight[:9]
    for block in model.blocks:
        x = x + block.attention(x)
        x = x + block.mlp(x)
    assert_same(model(ids), model.head(x))
    assert example["train"](model, "Four streams. " * 20) < 1
    assert all(connection.fn.any() for block in model.blocks for connection in (block.attn_hc, block.ffn_hc))


def test_nanogpt_marks_its_ten_lines_of_mhc():
    code = (ROOT / "examples/nanogpt.py").read_text().split('"""')[2].splitlines()
    marked = [line for line in code if line.endswith("# mHC")]
    assert len(marked) <= 10
    assert {line for line in code if re.search("mhc|_hc|HyperConnection|_streams|parameter_groups", line)} <= {*marked}
    assert any("HyperConnection(" in line for line in marked)


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_trl_tunes_a_model_on_the_replies_in_chats(tmp_path, monkeypatch, is_upgraded):
    monkeypatch.chdir(tmp_path)
    source, tokenizer = stock("smollm3"), byte_tokenizer()
    tokenizer.chat_template = (
        "{% for each in messages %}{{ each.role }}:{{ each.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    for part in (add_hyper_connections(source) if is_upgraded else source, tokenizer):
        part.save_pretrained("start")
    turns = zip(["user", "assistant"] * 2, ["How many?", "Four.", "Sure?", "Yes."], strict=True)
    chat = [{"role": role, "content": content} for role, content in turns]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 8)
    monkeypatch.setattr("sys.argv", ["trl_chat.py", "start", "chats.jsonl", "tuned"])
    trainer = runpy.run_path(str(ROOT / "examples/trl_chat.py"))["trainer"]
    labels = next(iter(trainer.get_train_dataloader()))["labels"]
    assert {tokenizer.decode(row[row >= 0]) for row in labels} == {"Four.\n", "Yes.\n"}

    tuned = AutoModelForCausalLM.from_pretrained("tuned")
    ids = AutoTokenizer.from_pretrained("tuned").apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert tuned.model.layers[1].attn_hc.fn.any()
    assert tuned(ids, labels=ids).loss < source(ids, labels=ids).loss - 0.01
