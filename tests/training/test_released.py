"""Transformers' own models with a residual design, through `mhc train`, `inspect`, `eval` and `generate`."""

import json
from functools import partial
from signal import SIGKILL

import pytest
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForImageTextToText

from mhc_cli.main import main
from modeling_mhc.connections.base import is_connection_weight
from support.chats import CHATML, VOCABULARY, chat_tokenizer, loss_by_hand, some_chats, write_chats
from support.faults import signal_at
from support.fused_models import DESIGN_OF, READS, connections_in, every_design, every_type, for_types
from support.processes import ranks
from support.runs import assert_same_run, in_children, rows, sentences, tuning_command, weights, write_json_lines
from support.stock_models import stir_design, stock

CHATS = some_chats(4)


def saved_model(model_type, folder, with_vision=False):
    sizes = {"vocab_size": VOCABULARY} | ({"unpadded_vocab_size": VOCABULARY} if "inkling" in model_type else {})
    model = stock(model_type, **sizes)
    if with_vision:
        vision = {"depth": 1, "num_hidden_layers": 1, "hidden_size": 16, "num_heads": 2, "num_attention_heads": 2}
        vision |= {"intermediate_size": 16, "out_hidden_size": 32, "text_hidden_size": 32}
        config = AutoConfig.for_model(model_type, text_config=model.config.to_dict(), vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config).eval()
    stir_design(model).save_pretrained(folder / "model")
    chat_tokenizer(CHATML).save_pretrained(folder / "model")
    return model


def command(folder, name="run", **settings):
    data, held_out = (
        write_chats(folder / "chats.jsonl", CHATS),
        write_chats(folder / "held-out.jsonl", some_chats(2, 1)),
    )
    defaults = {"eval_data": held_out, "global_batch_size": 4, "per_device_train_batch_size": 2, "max_steps": 2}
    return tuning_command(folder / "model", data, folder / name, **defaults | settings)


@pytest.fixture
def run_fused(launches):
    """Runs a command, which must launch that design's read on the CPU kernels."""

    def run(model_type, *argv):
        launches.clear()
        assert main(list(map(str, argv))) == 0
        assert launches["cpu", READS[DESIGN_OF[model_type]]] > 3

    return run


@every_type
@pytest.mark.usefixtures("quick_reports")
def test_each_type_is_tuned_inspected_scored_and_sampled_on_the_kernels(tmp_path, model_type, run_fused):
    original, run = saved_model(model_type, tmp_path), tmp_path / "run"
    run_fused(model_type, *command(tmp_path))
    assert rows(run)[0]["loss"] == pytest.approx(loss_by_hand(original, CHATS), rel=1e-5)

    config = json.loads((run / "config.json").read_text())
    assert (config["model_type"], config["architectures"]) == (original.config.model_type, [type(original).__name__])
    assert "auto_map" not in config
    assert weights(run).keys() == weights(tmp_path / "model").keys()
    tuned = type(original).from_pretrained(run)
    assert rows(run)[-1]["eval_loss"] == pytest.approx(loss_by_hand(tuned, some_chats(2, 1)), rel=1e-5)
    for name, connection in connections_in(tuned).items():
        pairs = list(zip(connection.parameters(), original.get_submodule(name).parameters(), strict=True))
        assert all(new.dtype == torch.float32 for new, _ in pairs)
        # At this size, a message_input connection has only one source to attend to, so its query has no gradient.
        assert any(not torch.equal(new, old) for new, old in pairs) or name.endswith("message_input"), name

    text = write_json_lines(tmp_path / "text.jsonl", sentences(2))
    run_fused(model_type, "inspect", run, "--data", tmp_path / "chats.jsonl", "--output-dir", tmp_path / "report")
    run_fused(model_type, "eval", run, "--text", text, "--device", "auto", "--output-dir", tmp_path / "scores")
    run_fused(model_type, "generate", run, "--chat", "--prompt", "Hi", "--max-new-tokens", 3, "--dtype", "bfloat16")


@every_type
def test_lora_trains_the_connections_and_leaves_a_vision_tower_alone(tmp_path, model_type, capsys):
    original = saved_model(model_type, tmp_path, with_vision=model_type in ("qwen4_exp", "inkling2_loop"))
    assert main(command(tmp_path, lora=True)) == 0
    stored = weights(tmp_path / "run")
    assert not [key for key in stored if "vis" in key]
    assert sum(
        each.numel() for key, each in stored.items() if ".lora_" not in key and is_connection_weight(key)
    ) == sum(each.numel() for name, each in original.named_parameters() if is_connection_weight(name))
    adapted = PeftModel.from_pretrained(original, tmp_path / "run")
    assert rows(tmp_path / "run")[-1]["eval_loss"] == pytest.approx(loss_by_hand(adapted, some_chats(2, 1)), rel=1e-5)
    assert main(["generate", str(tmp_path / "run"), "--prompt", "Hi", "--max-new-tokens", "2"]) == 0


@every_design
@pytest.mark.parametrize("lora", [False, True], ids=["whole", "LoRA"])
def test_a_stopped_run_resumes_bit_for_bit(tmp_path, model_type, lora):
    saved_model(model_type, tmp_path)
    settings = {"lora": lora, "lr_scheduler_type": "constant", "save_steps": 1}
    assert main(command(tmp_path, "unbroken", **settings)) == 0
    assert main(command(tmp_path, max_steps=1, **settings)) == 0
    assert main([*command(tmp_path, **settings), "--resume"]) == 0
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), rtol=0, atol=0)


@every_design
@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(False, True), (True, False)], ids=["DDP, FSDP2", "FSDP2, DDP"])
def test_a_killed_run_on_two_processes_goes_on_as_one_would(tmp_path, model_type, first, second):
    saved_model(model_type, tmp_path, with_vision=model_type == "qwen4_exp")
    settings = {"max_steps": 3, "save_steps": 1, "lora": model_type == "hy_v4", "adam_epsilon": 1e-4}
    resumed = [*command(tmp_path, **settings), "--resume", "--fsdp"]
    kill = partial(signal_at, SIGKILL, "mhc_training.loop.saving.CompleteCheckpoints.on_save", call=2)
    statuses, log = in_children([*resumed, str(first)], kill, kill, environments=ranks(2))
    assert -SIGKILL in statuses, log
    statuses, log = in_children([*resumed, str(second)], environments=ranks(2))
    assert statuses == [0, 0], log
    assert main(command(tmp_path, "alone", **settings)) == 0
    assert_same_run(tmp_path / "run", tmp_path / "alone", inert=())


@for_types("hy_v4")
def test_refusals_and_the_dry_run(tmp_path, model_type, refusal, capsys):
    original = saved_model(model_type, tmp_path)
    for setting in ({"hc_kind": "hc"}, {"stream_recompute": True}, {"document_masking": True}, {"optim": "muon"}):
        assert "a hy_v4" in refusal(*command(tmp_path, **setting))
    assert "take it as it is" in refusal("upgrade", tmp_path / "model", "--output-dir", tmp_path / "run")
    assert main([*command(tmp_path), "--dry-run"]) == 0
    assert f"Parameters: {original.num_parameters():,}" in capsys.readouterr().out
