"""`mhc train` on conversations, against each conversation taken through the model alone."""

import json
import math
import re
from functools import partial
from signal import SIGKILL

import datasets
import pytest
import torch
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from mhc_cli.main import main
from modeling_mhc import add_hyper_connections
from support.chats import CHATML, VOCABULARY, chat, chat_tokenizer, loss_by_hand, some_chats, write_chats
from support.faults import signal_at
from support.processes import ranks
from support.runs import assert_same_run, in_children, rows, sentences, tuning_command, weights, write_json_lines
from support.small_models import stirred_model
from support.stock_models import stir, stock

CHATS = some_chats(6)
HELD_OUT = [chat("Who?", "We"), chat("And what is its state?", "The union is strong and free", "Yes?", "Yes")]


def with_chat_tokenizer(model, folder):
    model.save_pretrained(folder)
    chat_tokenizer(CHATML).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    torch.manual_seed(0)
    model = stir(add_hyper_connections(stock("llama", vocab_size=VOCABULARY)))
    return with_chat_tokenizer(model, tmp_path_factory.mktemp("llama"))


def command(folder, model, name="run", chats=CHATS, **settings):
    data, held_out = write_chats(folder / "chats.jsonl", chats), write_chats(folder / "held-out.jsonl", HELD_OUT)
    defaults = {"eval_data": held_out, "global_batch_size": 6, "sequence_length": 256}
    return tuning_command(model, data, folder / name, **defaults | settings)


@pytest.mark.parametrize("at_once", [1, 3])
def test_both_losses_are_means_over_the_replies_tokens_however_the_batch_is_split(tmp_path, llama, at_once):
    settings = {"per_device_train_batch_size": at_once, "eval_on_start": True, "max_steps": 1}
    assert main(command(tmp_path, llama, **settings)) == 0
    before, first = rows(tmp_path / "run")
    model = AutoModelForCausalLM.from_pretrained(llama)
    assert first["loss"] == pytest.approx(loss_by_hand(model, CHATS), rel=1e-5)
    assert before["eval_loss"] == pytest.approx(loss_by_hand(model, HELD_OUT), rel=1e-5)
    ends = json.loads((tmp_path / "run/generation_config.json").read_text())["eos_token_id"]
    assert chat_tokenizer().decode(ends) == "</s><|im_end|>"


def test_the_first_loss_is_trls(tmp_path, llama):
    assert main(command(tmp_path, llama, max_steps=1)) == 0
    replies = [
        {"prompt": messages[:turn], "completion": [messages[turn]]}
        for messages in CHATS
        for turn in range(1, len(messages), 2)
    ]
    args = SFTConfig(
        str(tmp_path),
        max_steps=1,
        per_device_train_batch_size=len(replies),
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
    )
    trainer = SFTTrainer(str(llama), args=args, train_dataset=datasets.Dataset.from_list(replies))
    assert rows(tmp_path / "run")[0]["loss"] == pytest.approx(trainer.train().training_loss, rel=1e-5)


def test_lora_resumes_bit_for_bit_and_reads_whole_conversations_once(tmp_path, llama, capsys, refusal):
    chats, settings = some_chats(25), {"lora": True, "eval_data": None, "max_steps": None, "save_steps": 2}
    assert main(command(tmp_path, llama, "whole", chats, **settings)) == 0
    held_out = int(re.search(r"Conversations held out: (\d+) whole\n", capsys.readouterr().err)[1])
    assert rows(tmp_path / "whole")[-1]["step"] == math.ceil((25 - held_out) / 6)
    resumed = [*command(tmp_path, llama, "resumed", chats, **settings), "--resume"]
    kill = partial(signal_at, SIGKILL, "mhc_training.loop.saving.CompleteCheckpoints.on_save", call=2)
    assert in_children(resumed, kill)[0] == [-SIGKILL]
    assert main(resumed) == 0
    torch.testing.assert_close(weights(tmp_path / "resumed"), weights(tmp_path / "whole"), rtol=0, atol=0)

    (tmp_path / "resumed/chat_template.jinja").write_text(CHATML.replace("\n", " "))
    assert "chat template is not the one" in refusal(*resumed)


@pytest.mark.parametrize(
    "layout",
    [{}, *(pytest.param(each, marks=pytest.mark.slow) for each in ({"fsdp": True}, {"pipeline_parallel_size": 2}))],
    ids=["DDP", "FSDP2", "pipeline"],
)
def test_two_processes_match_one(tmp_path, layout):
    torch.manual_seed(2)
    fields = {"vocab_size": VOCABULARY, "max_position_embeddings": 256, "num_hidden_layers": 4, "num_mtp_layers": 1}
    model = with_chat_tokenizer(stirred_model(**fields), tmp_path / "model")
    settings = {"max_steps": 2, "global_batch_size": 4, "sequence_loss_weight": 0.1, "bias_update_rate": 0.001}
    statuses, log = in_children(command(tmp_path, model, **settings, **layout), environments=ranks(2))
    assert statuses == [0, 0], log
    assert main(command(tmp_path, model, "alone", **settings)) == 0
    assert_same_run(tmp_path / "run", tmp_path / "alone", ("layers.0.attn_hc.", "layers.3.ffn_hc.", "mtp.0."))


def test_a_stream_and_a_mixture_read_the_same_conversations(tmp_path, llama, monkeypatch):
    expected = pytest.approx(loss_by_hand(AutoModelForCausalLM.from_pretrained(llama), CHATS), rel=1e-5)
    mixed = command(tmp_path, llama, "mixed", CHATS[:4], max_steps=1, data_weights="2,1")
    assert main([*mixed, "--data", str(write_chats(tmp_path / "more.jsonl", CHATS[4:]))]) == 0
    assert rows(tmp_path / "mixed")[0]["loss"] == expected

    stream = datasets.Dataset.from_dict({"messages": CHATS}).to_iterable_dataset()
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: stream)
    settings = {"stream": True, "eval_data": tmp_path / "held-out.jsonl", "max_steps": 1, "global_batch_size": 6}
    assert main(tuning_command(llama, "owner/chats", tmp_path / "streamed", **settings)) == 0
    assert rows(tmp_path / "streamed")[0]["loss"] == expected


def test_the_model_card_counts_no_padding(tmp_path, llama, capsys):
    assert (
        main(command(tmp_path, llama, max_steps=1)) == main(["push", str(tmp_path / "run"), "me/m", "--dry-run"]) == 0
    )
    tokens = sum(len(chat_tokenizer(CHATML).apply_chat_template(each).input_ids) for each in CHATS)
    assert f"| Tokens | about {tokens} |" in capsys.readouterr().out


@pytest.mark.usefixtures("quick_reports")
def test_a_conversation_whose_prompt_fills_the_context_is_still_inspected(tmp_path, llama):
    data = write_chats(tmp_path / "long.jsonl", [messages := chat("Long" * 100, "Yes")])
    assert main(["inspect", str(llama), "--data", str(data), "--output-dir", str(tmp_path / "report")]) == 0
    report = json.loads((tmp_path / "report/stability.json").read_text())
    assert report["tokens"] == len(chat_tokenizer(CHATML).apply_chat_template(messages).input_ids)


def test_refusals(tmp_path, llama, refusal):
    text = write_json_lines(tmp_path / "text.jsonl", sentences(50))
    assert "has conversations and" in refusal(*command(tmp_path, llama, eval_data=text))
    assert "no reply starts within 8 tokens" in refusal(*command(tmp_path, llama, sequence_length=8))
    assert "to hold any out" in refusal(*command(tmp_path, llama, chats=CHATS[:1], eval_data=None))
    from_scratch = "train", "--data", tmp_path / "chats.jsonl", "--output-dir", tmp_path / "run"
    assert "need a --model or a --tokenizer" in refusal(*from_scratch)
    assert not list(tmp_path.glob("run/[!.]*"))
