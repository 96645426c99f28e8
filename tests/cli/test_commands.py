import json
import re
import shutil
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mhc_cli.main import build_parser, main
from mhc_cli.options import training_settings
from mhc_configuration.kinds import KINDS
from mhc_configuration.presets import PRESETS
from modeling_mhc.io.devices import default_dtype
from support.dtypes import watch_dtypes
from support.processes import run, run_python
from support.runs import byte_tokenizer, train_command
from support.small_models import stirred_model

GENERATE = "transformers.GenerationMixin.generate"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.manual_seed(0)
    stirred_model(vocab_size=257).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def test_help_loads_no_torch():
    result = run(sys.executable, "-X", "importtime", "-m", "mhc_cli", "--help")
    assert "generate" in result.stdout
    assert "mhc_cli.train" in result.stderr
    assert "torch" not in result.stderr


def test_help_names_every_preset_and_kind(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    with pytest.raises(SystemExit):
        build_parser().parse_args(["train", "--help"])
    helps = {entry.split()[0]: re.split(r"[\s,]+", entry) for entry in capsys.readouterr().out.split("\n  --")}
    assert set(PRESETS) <= set(helps["preset"])
    assert set(KINDS) <= set(helps["hc-kind"])


def test_generate_streams_the_greedy_text(checkpoint, monkeypatch):
    tokenizer, writes = AutoTokenizer.from_pretrained(checkpoint), []
    ids = AutoModelForCausalLM.from_pretrained(checkpoint).generate(
        **tokenizer("We the", return_tensors="pt"), max_new_tokens=9
    )
    monkeypatch.setattr("builtins.print", lambda text="", **_: writes.append(text))
    assert main(["generate", str(checkpoint), "--prompt", "We the", "--temperature", "0", "--max-new-tokens", "9"]) == 0
    assert "".join(writes) == tokenizer.decode(ids[0], skip_special_tokens=True)
    assert len(writes) > 5  # The first bytes of a character are held back.


def test_sampling_follows_the_seed_even_with_no_prompt(checkpoint, capsys):
    def sample(seed):
        assert main(["generate", str(checkpoint), "--prompt", "", "--max-new-tokens", "9", "--seed", seed]) == 0
        return capsys.readouterr().out

    assert sample("1") == sample("1") != sample("2")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "float32", "bfloat16"])
def test_generate_takes_a_dtype_and_has_one_for_each_device(checkpoint, dtype):
    with watch_dtypes() as seen:
        flags = ["--dtype", dtype] if dtype else []
        assert main(["generate", str(checkpoint), "--prompt", "We", "--max-new-tokens", "2", *flags]) == 0
    assert seen["streams"] == {getattr(torch, dtype or ("bfloat16" if torch.cuda.is_available() else "float32"))}
    assert seen["router"] == seen["maps"] == {torch.float32}


@pytest.mark.parametrize(("has_bf16", "dtype"), [(True, "bfloat16"), (False, "auto")])
def test_a_gpu_gets_bf16_if_it_has_it(monkeypatch, has_bf16, dtype):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    assert default_dtype(torch.device("cuda")) == dtype


@pytest.mark.parametrize(("device", "cause"), [("cuda:99", "is not on this machine"), ("gpu", "such as cpu or cuda:0")])
def test_generate_names_a_bad_device(refusal, checkpoint, device, cause):
    assert cause in refusal("generate", checkpoint, "--prompt", "We", "--device", device)


def test_generate_runs_without_cudnns_attention(checkpoint, monkeypatch):
    enabled = []
    monkeypatch.setattr(GENERATE, lambda *_, **__: enabled.append(torch.backends.cuda.cudnn_sdp_enabled()))
    assert main(["generate", str(checkpoint), "--prompt", "We", "--device", "cpu"]) == 0
    assert enabled == [False]


def test_generate_out_of_memory(refusal, checkpoint, monkeypatch):
    monkeypatch.setattr(GENERATE, lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert f"tried to allocate {2**60} bytes. Shorten --prompt" in refusal("generate", checkpoint, "--prompt", "We")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "is not a model folder"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "model.safetensors"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "has no tokenizer"),
        (lambda folder: (folder / "tokenizer.json").write_text('{"a": '), "tokenizer.json is damaged or cut short"),
        (lambda folder: edit_config(folder, mhc_format_version=5), "Upgrade mhc-transformers"),
        (lambda folder: edit_config(folder, hc_collapse="learned"), "lacks 3 of the model's weights"),
        (lambda folder: edit_config(folder, hc_mult=2), "another shape"),
    ],
)
def test_generate_names_what_is_wrong_with_a_checkpoint(refusal, checkpoint, tmp_path, damage, cause):
    copy = shutil.copytree(checkpoint, tmp_path / "copy")
    damage(copy)
    assert cause in refusal("generate", copy, "--prompt", "We")


def test_only_train_takes_other_flags(refusal):
    assert "unrecognized arguments: --shw" in refusal("data", "--shw")


@pytest.mark.parametrize(
    "command",
    [
        "train --preset none",
        "data none.txt",
        "generate ./none --prompt a",
        "eval ./none --output-dir out",
        "inspect ./none --output-dir out",
        "compare --kinds mhc --output-dir out",
        "upgrade ./none --output-dir out",
        "push ./none a/b",
    ],
)
def test_only_debug_shows_the_traceback(capsys, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    for line in (command, f"{command} --debug", f"--debug {command}"):
        assert main(line.split()) == 1
        assert ("Traceback (most recent" in capsys.readouterr().err) == ("--debug" in line)


def test_debug_with_a_value_is_still_trainers_setting():
    for flags, settings in (("--debug", {}), ("--debug underflow_overflow", {"debug": "underflow_overflow"})):
        args = build_parser().parse_args(["train", *flags.split()])
        assert training_settings(args, actions=("resume", "overwrite", "dry_run")) == settings


@pytest.mark.parametrize(
    ("error", "message"), [(MemoryError(), "Out of memory. Shorten"), (KeyError("a"), "error: KeyError: 'a'")]
)
def test_an_error_with_little_text_still_gets_a_message(refusal, checkpoint, error, message):
    with mock.patch(GENERATE, side_effect=error):
        assert message in refusal("generate", checkpoint, "--prompt", "We", has_traceback=isinstance(error, KeyError))


def test_a_prompt_that_is_not_utf8(refusal, checkpoint):
    assert "--prompt is not valid UTF-8" in refusal("generate", checkpoint, "--prompt", "Caf\udce9")


def test_a_repeated_list_flag_adds_up():
    args = build_parser().parse_args(["eval", "m", "--output-dir", "o", "--tasks", "a,b", "--tasks", "c"])
    assert args.tasks == ["a", "b", "c"]


@pytest.mark.parametrize("prompt", ["", "We"])
def test_a_prompt_gets_one_bos_token_and_no_end(tmp_path, prompt):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    for part in (tokenizer, stirred_model(vocab_size=258)):
        part.save_pretrained(tmp_path)
    with mock.patch(GENERATE) as generate:
        assert main(["generate", str(tmp_path), "--prompt", prompt]) == 0
    assert tokenizer.decode(generate.call_args.kwargs["input_ids"][0]) == f"<s>{prompt}"


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [
        ("serve m", "uvicorn", "serve"),
        ("inspect m --output-dir o", "matplotlib", "reports"),
        ("compare --output-dir o", "scipy", "reports"),
        ("export m --format gguf --output-dir o", "gguf", "export"),
        ("data a.txt.lz4", "lz4", "lz4"),
    ],
)
@pytest.mark.slow
def test_a_command_names_the_extra_that_it_lacks(tmp_path, command, module, extra):
    (tmp_path / "a.txt.lz4").write_text("a")
    script = (
        f"import sys; sys.modules[{module!r}] = None; from mhc_cli.main import main; print(main({command.split()}))"
    )
    result = run_python(script, cwd=tmp_path)
    assert result.stdout.strip() == "1"
    assert f'pip install ".[{extra}]"' in result.stderr
    assert not (tmp_path / "o").exists()


@pytest.mark.slow
def test_training_scoring_and_pushing_need_no_extra(tmp_path):
    absent = ["uvicorn", "fastapi", "matplotlib", "gguf", "lz4", "sentencepiece"]
    commands = [
        train_command(tmp_path, max_steps=1),
        ["generate", "run", "--prompt", "In", "--max-new-tokens", "1"],
        ["eval", "run", "--text", "corpus.jsonl", "--limit", "1", "--output-dir", "scores"],
        ["push", "run", "me/model", "--dry-run"],
    ]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent})); from mhc_cli.main import main"
    run_python(f"{script}; sys.exit(max(map(main, {commands})))", cwd=tmp_path)
