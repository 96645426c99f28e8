import json
import runpy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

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
    assert sum(line.endswith("# mHC") for line in path.read_text().splitlines()) <= 10


def test_trl_tunes_an_upgraded_model_on_chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, tokenizer = stock("smollm3"), byte_tokenizer()
    tokenizer.chat_template = "{% for each in messages %}{{ each.role }}: {{ each.content }}\n{% endfor %}"
    for part in (source, tokenizer):
        part.save_pretrained("stock")
    chat = [{"role": "user", "content": "How many?"}, {"role": "assistant", "content": "Four."}]
    (tmp_path / "chats.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 16)
    monkeypatch.setattr("sys.argv", ["trl_chat.py", "stock", "chats.jsonl", "tuned"])
    runpy.run_path(str(ROOT / "examples/trl_chat.py"))

    tuned = AutoModelForCausalLM.from_pretrained("tuned")
    ids = AutoTokenizer.from_pretrained("tuned").apply_chat_template(chat, return_tensors="pt")["input_ids"]
    assert tuned.model.layers[1].attn_hc.fn.any()
    assert tuned(ids, labels=ids).loss < source(ids, labels=ids).loss - 0.01
