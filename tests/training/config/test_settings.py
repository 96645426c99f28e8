"""Flags, the YAML file, and what is refused before a run starts."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from mhc_cli.main import main
from mhc_configuration import MHCDeepseekV3Config
from mhc_training.config.cost.estimates import activation_bytes_per_token, estimate
from mhc_training.config.plan import make_plan
from mhc_training.config.settings import parse_setting, read_settings
from modeling_mhc import MHCDeepseekV3ForCausalLM
from models import kept_bytes
from support.runs import train_command


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("learning-rate", "3e-4", 3e-4),
        ("learning_rate", "1", 1.0),
        ("max_steps", "1e3", 1000),
        ("seed", "010", 10),
        ("bf16", "no", False),
        ("save_strategy", "no", "no"),
        ("run_name", "007", "007"),
        ("run_name", "a: b #c", "a: b #c"),
        ("data", "*.txt", "*.txt"),
        ("q_lora_rank", "null", None),
        ("report_to", "[tensorboard, wandb]", ["tensorboard", "wandb"]),
        ("lr_scheduler_kwargs", "{min_lr: 1e-5}", {"min_lr": 1e-5}),
    ],
)
def test_a_settings_type_decides_how_its_text_is_read(name, text, value):
    key, parsed = parse_setting(name, text)
    assert (key, parsed, type(parsed)) == (name.replace("-", "_"), value, type(value))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_an_editor_saves_it(tmp_path, encoding):
    text = (
        "# Ours\nlearning_rate: 3e-4\n\nrun-name: café\nreport_to:\n  - wandb\nlr_scheduler_kwargs:\n  min_lr: 1e-5\n"
    )
    (tmp_path / "a.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert read_settings(tmp_path / "a.yaml") == {
        "learning_rate": 3e-4,
        "run_name": "café",
        "report_to": ["wandb"],
        "lr_scheduler_kwargs": {"min_lr": 1e-5},
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlerning_rate: 1", ", line 2: lerning_rate is not a setting. The nearest is learning_rate."),
        ("seed: 1\nseed: 2", ", line 2: seed is set twice."),
        ("hidden_size: wide", ", line 1: hidden_size must be of type int; got 'wide'."),
        ("learning_rate: 0,001", ", line 1: learning_rate must be of type float; got '0,001'."),
        ("model: [a, b]", ", line 1: model takes one value"),
        ("model:\n  hidden_size: 8", ", line 1: settings have no sections. Move hidden_size out of model"),
        ("seed: 1\n\tbf16: true", ", line 2: this is not valid YAML"),
        ("- seed", ": it must hold lines of the form"),
    ],
)
def test_a_config_files_fault_is_named_with_its_line(tmp_path, refusal, text, message):
    (tmp_path / "a.yaml").write_text(text)
    assert f"a.yaml{message}" in refusal("train", "--config", tmp_path / "a.yaml", "--dry-run")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--preset huge", "preset must be one of tiny"),
        ("--hc-kind other", "hc_kind must be one of mhc"),
        ("--max-steps 0", "--max-steps: must be a whole number, at least 1"),
        ("--seed -1", "--seed: must be"),
        ("--hiden-size 8", "The nearest is hidden_size"),
        ("--learning-rate -1", "learning_rate must be at least 0"),
        ("--learning-rate .nan", "learning_rate must be at least 0 and finite"),
        ("--per-device-train-batch-size 3", "must be the product"),
        ("--gradient-accumulation-steps 0", "must be above 0"),
        ("--max-position-embeddings 8", "sequence_length (16) is above max_position_embeddings (8)"),
        ("--vocab-size 100", "the tokenizer needs 257"),
        ("--num-train-epochs 1", "not both"),
        ("--hub-token secret", "Set HF_TOKEN"),
        ("--report-to tensorbord", "report_to must be among"),
        ("--report-to comet_ml", "not installed"),
        ("--optim other", "optim must be one of muon, adamw_torch"),
        ("--hidden-size 30", "hidden_size must be a multiple of 4"),
        ("--mtp-loss-weight 0.2", "mtp_loss_weight would have no effect: the model has no multi-token"),
        ("--use-liger-kernel", "use_liger_kernel needs a GPU"),
        ("--bf16-full-eval", "bf16_full_eval would have no effect"),
        ("--hub-model-id me/a", "hub_model_id would have no effect"),
        ("--return-dict false", "return_dict would have no effect"),
        ("--lr-scheduler-kwargs {min_lr:1}", "lr_scheduler_kwargs would have no effect"),
        ("--lr-scheduler-type constant", "warmup_steps would have no effect"),
        ("--optim sgd --adam-beta1 0.5", "adam_beta1 would have no effect: sgd"),
        ("--optim-args a=1", "optim_args would have no effect"),
        ("--metric-for-best-model acc", "must be eval_loss"),
        ("--learning-rate 1e-3 --learning_rate 2e-3", "learning_rate is given twice"),
        ("--fsdp", "--fsdp shards a model over processes"),
        ("--attn-implementation flash_attention_2", "error: FlashAttention2"),
        ("--fp16", "overflows float16"),
        ("--tokenizer ./missing", "has no tokenizer"),
        ("--model ./missing", "is not a model folder"),
        ("--data a.txt b.txt", "Quote a glob"),
        ("--sequence-length 4000", "tokens to train or evaluate on, fewer than one sequence of 4,000"),
    ],
)
def test_train_refuses_and_writes_nothing(refusal, tmp_path, flags, cause):
    assert cause in refusal(*train_command(tmp_path), *flags.split())
    assert not (tmp_path / "run").exists()


def test_a_model_that_cannot_fit_is_refused(refusal, tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"total": 2**34}))
    assert "27.05B parameters takes at least 403" in refusal("train", "--preset", "27b", "--output-dir", tmp_path)
    batch = "--global-batch-size", 4096, "--per-device-train-batch-size", 4096
    assert "Lower per_device_train_batch_size" in refusal("train", *batch, "--output-dir", tmp_path)


@pytest.mark.slow
def test_a_dry_run_prints_table_5s_figures_and_writes_nothing(tmp_path, capsys):
    assert (
        main(["train", "--preset", "27b", "--dry-run", "--device-memory", "600", "--output-dir", str(tmp_path / "run")])
        == 0
    )
    report = capsys.readouterr().out
    for figure in ("Parameters: 27,04", "(4,13", "Tokens:     262,144,000,000", "FLOPs:", "403.05 GiB"):
        assert figure in report
    assert not (tmp_path / "run").exists()


def test_the_flops_are_torchs_count_with_half_of_attention(tmp_path):
    eager = {"experts_implementation": "eager", "attn_implementation": "eager"}
    plan = make_plan({"max_steps": 1, "global_batch_size": 1, "hc_kind": "residual"} | eager, tmp_path)
    with FlopCounterMode(display=False) as counter:
        MHCDeepseekV3ForCausalLM(plan.config)(torch.arange(256)[None]).logits.sum().backward()
    total, attention = counter.get_total_flops(), counter.get_flop_counts()["Global"][torch.ops.aten.bmm]
    assert attention > 0.1 * total
    assert estimate(plan).flops == pytest.approx(total - attention / 2, rel=0.002)  # Torch counts the masked half too.


@pytest.mark.parametrize(("kind", "recompute"), [("mhc", False), ("mhc", True), ("residual", False)])
def test_the_activations_are_a_close_lower_bound(kind, recompute):
    model = MHCDeepseekV3ForCausalLM(MHCDeepseekV3Config.from_preset("tiny", hc_kind=kind, vocab_size=64))
    if recompute:
        model.enable_stream_recompute()
    measured = kept_bytes(model, torch.randint(64, (2, 256))) / 512
    assert 0.75 * measured < activation_bytes_per_token(model.config, 4, False, recompute) <= measured


def test_a_setting_that_only_says_what_happens_anyway_is_taken(tmp_path):
    plan = make_plan({"do_train": True, "use_liger_kernel": False, "num_mtp_layers": 0}, tmp_path)
    assert plan.config.num_mtp_layers == 0


def test_checkpointing_is_one_setting_under_both_of_its_names(tmp_path):
    (path := tmp_path / "both.yaml").write_text("gradient_checkpointing: true\nactivation_checkpointing: false")
    with pytest.raises(ValueError, match="activation_checkpointing is set twice"):
        read_settings(path)
