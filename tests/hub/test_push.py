"""`mhc push`, with the real client and a stand-in Hub on loopback."""

import json
import re
import sys

import pytest
import torch
from huggingface_hub import HfApi
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_configuration.remote_code.files import COPIED_FILES
from modeling_mhc.io.output_folder import RECORD
from support.exports import export, saved_model
from support.hub import REPO, TOKEN
from support.processes import run, run_python, without
from support.runs import train
from support.small_models import assert_same, random_ids, stirred_model
from support.stock_models import saved, stock
from support.xing import float64_logits, write_xing


def push(folder, *flags):
    assert main(["push", str(folder), REPO, *flags]) == 0


@pytest.fixture
def folder(tmp_path):
    return saved(stirred_model(vocab_size=257), tmp_path / "model")


@pytest.mark.slow
def test_a_run_loads_by_repo_id_with_only_torch_and_transformers(hub, tmp_path):
    trained, ids = train(tmp_path), random_ids()
    (trained / "notes.txt").write_text("private")
    push(trained, "--private")
    model_files = {"config.json", "generation_config.json", "model.safetensors", "modeling_mhc_deepseek_v3.py"}
    assert hub.files.keys() == {
        *model_files,
        *COPIED_FILES,
        RECORD,
        "README.md",
        "tokenizer.json",
        "tokenizer_config.json",
    }
    assert (hub.commits, hub.private) == (1, True)
    for secret in (TOKEN, str(tmp_path)):
        assert not [name for name, content in hub.files.items() if secret.encode() in content]

    (snippet,) = re.findall(r"```python\n(.*?)```", hub.files["README.md"].decode(), re.DOTALL)
    logits = f"import torch; torch.save(model(torch.tensor({ids.tolist()})).logits, 'logits.pt')"
    result = run_python(without("numba", "triton", "peft") + snippet + logits, cwd=tmp_path, **hub.environment)
    assert result.stdout.startswith("The")
    assert "slower 'reference' backend" in result.stderr
    assert_same(torch.load(tmp_path / "logits.pt"), AutoModelForCausalLM.from_pretrained(trained)(ids).logits)


def test_a_second_push_leaves_no_old_weights_and_keeps_an_edited_card(hub, folder, tmp_path):
    push(folder)
    first_card = hub.files["README.md"]
    sharded = saved(stirred_model(vocab_size=257, hc_mult=2), tmp_path / "sharded", max_shard_size="50KB")
    hub.files["notes.md"] = b"mine"
    push(sharded)
    assert {name for name in hub.files if "safetensors" in name} == {p.name for p in sharded.glob("*safetensors*")}
    assert hub.files["README.md"] != first_card

    hub.files["README.md"] = edited = hub.files["README.md"].replace(b"## Use", b"## My use")
    push(folder)
    assert (hub.files["README.md"], hub.files["notes.md"]) == (edited, b"mine")
    push(folder, "--new-card")
    assert hub.files["README.md"] == first_card
    (folder / "README.md").write_text("# Mine")
    push(folder)
    assert hub.files["README.md"] == b"# Mine"


def test_an_adapter_is_merged(hub, tmp_path):
    adapter, ids = train(tmp_path, "adapter", "--model", train(tmp_path), "--lora"), random_ids()
    push(adapter)
    (tmp_path / "fetched").mkdir()
    for name, content in hub.files.items():
        assert str(tmp_path).encode() not in content
        (tmp_path / "fetched" / name).write_bytes(content)
    expected = AutoPeftModelForCausalLM.from_pretrained(adapter)(ids).logits
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "fetched")(ids).logits, expected)
    assert b"LoRA, since merged" in hub.files["README.md"]


@pytest.mark.parametrize("route", ["push_to_hub", "save_pretrained"])
def test_transformers_own_uploads_hold_the_code(hub, tmp_path, monkeypatch, route):
    monkeypatch.setattr("transformers.utils.hub.hf_api", HfApi)
    monkeypatch.setattr("transformers.modeling_utils.hf_api", HfApi)
    if route == "push_to_hub":
        stirred_model().push_to_hub(REPO)
    else:
        stirred_model().save_pretrained(tmp_path / "model", push_to_hub=True, repo_id=REPO)
    assert hub.files.keys() >= {"modeling_mhc_deepseek_v3.py", *COPIED_FILES}
    assert b"AutoModelForCausalLM" in hub.files["config.json"]


def test_a_dry_run_contacts_no_one(hub, folder, monkeypatch, capsys):
    monkeypatch.delenv("HF_TOKEN")
    push(folder, "--dry-run")
    assert re.search(r"\d  model.safetensors\n.*# me/model", capsys.readouterr().out, re.DOTALL)
    assert hub.requests == 0


@pytest.mark.parametrize(
    ("token", "fault", "message"),
    [
        ("", None, "no Hub token"),
        ("hf_expired", None, "401.*token is not valid"),
        (TOKEN, "refuse", "403.*needs write access"),
        (TOKEN, "drop", "connection to the Hub failed"),
    ],
)
def test_failures_are_explained_without_the_token(hub, folder, monkeypatch, refusal, token, fault, message):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.fault = fault
    said = refusal("push", folder, REPO)
    assert re.search(message, said)
    assert "hf_" not in said
    assert not hub.files


def test_private_never_lands_in_a_public_repository(hub, folder, refusal):
    hub.private = False
    assert "is public" in refusal("push", folder, REPO, "--private")
    assert not hub.files


def test_what_would_not_load_is_not_pushed(hub, folder, tmp_path, refusal):
    assert "Repo id must" in refusal("push", folder, "a/b/c")
    assert "not an mhc-transformers model" in refusal("push", saved(stock("llama"), tmp_path / "stock"), REPO)
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])
    assert "cut short" in refusal("push", folder, REPO)
    assert hub.requests == 0


@pytest.mark.slow
def test_an_upgrade_takes_a_repo_id_and_its_card_names_it(hub, tmp_path, monkeypatch, capsys):
    source, ids = stock("llama"), random_ids()
    hub.files = {
        path.name: path.read_bytes() for path in saved(source, tmp_path / "stock", max_shard_size="50KB").iterdir()
    }
    monkeypatch.chdir(tmp_path)
    run(sys.executable, "-m", "mhc_cli", "upgrade", REPO, "--output-dir", "up", **hub.environment)
    assert_same(AutoModelForCausalLM.from_pretrained("up")(ids).logits, source(ids).logits)
    push("up", "--dry-run")
    assert f"base_model: {REPO}" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["LICENSE", "README.md", "chat_template.jinja"])
def test_a_link_out_of_the_folder_is_refused(hub, folder, tmp_path, refusal, name):
    (tmp_path / "secret").write_text("private")
    (folder / name).symlink_to(tmp_path / "secret")
    assert f"{name} is a link to {tmp_path / 'secret'}" in refusal("push", folder, REPO)
    assert hub.requests == 0


def test_links_within_the_hubs_cache_are_followed(hub, folder, tmp_path):
    (folder / "LICENSE").write_text("Free")
    (snapshot := tmp_path / "hub/models--a--b/snapshots/abc").mkdir(parents=True)
    for path in list(folder.rename(tmp_path / "hub/models--a--b/blobs").iterdir()):
        (snapshot / path.name).symlink_to(f"../../blobs/{path.name}")
    push(snapshot)
    assert hub.files["LICENSE"] == b"Free"


def test_on_the_hub_too_only_our_files_are_replaced_or_removed(hub, folder, refusal):
    hub.files = {"config.json": b"{}"}
    assert "holds config.json, which mhc push did not upload" in refusal("push", folder, REPO)
    hub.files = {"chat_template.jinja": b"Another model's"}
    assert "holds chat_template.jinja" in refusal("push", folder, REPO)
    hub.files = {"pytorch_model.bin": b"mine", "model-00001-of-00002.safetensors": b"mine"}
    push(folder)
    push(folder)
    assert hub.files["pytorch_model.bin"] == hub.files["model-00001-of-00002.safetensors"] == b"mine"


def test_a_dry_run_does_not_fetch_an_adapters_base(hub, tmp_path, refusal):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": REPO}))
    assert "not in the cache, and this run is offline" in refusal("push", tmp_path, "me/other", "--dry-run")
    assert hub.requests == 0


@pytest.mark.parametrize(("status", "cause"), [(401, "the token is not valid"), (429, "rate limit")])
def test_the_hubs_refusal_is_named(hub, folder, tmp_path, refusal, monkeypatch, status, cause):
    hub.fault = status
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    assert cause in refusal("eval", folder, "--tasks", "piqa", "--output-dir", tmp_path / "out")
    assert cause in refusal("generate", REPO, "--prompt", "We")


def test_a_branch_in_bf16_leaves_main_as_it_is(hub, folder):
    push(folder)
    on_main = dict(hub.files)
    for _ in range(2):  # On the second push, the branch already exists.
        push(folder, "--dtype", "bfloat16", "--revision", "bf16")
    assert hub.files == on_main
    card = hub.branches["bf16"]["README.md"].decode()
    assert f'"{REPO}", revision="bf16"' in card
    assert "converted to bfloat16" in card
    pushed = AutoModelForCausalLM.from_pretrained(REPO, revision="bf16", dtype="auto").state_dict()
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(pushed, expected, rtol=0, atol=0)
    assert len(hub.branches["bf16"]["model.safetensors"]) < 0.8 * len(on_main["model.safetensors"])


def test_a_bad_revision_or_dtype_is_refused_before_any_request(hub, folder, refusal):
    assert "--revision must be" in refusal("push", folder, REPO, "--revision", 'a"b')
    assert "rms_norm_eps" in refusal("push", folder, REPO, "--dtype", "float16")
    assert hub.requests == 0


def test_a_gguf_goes_along_only_while_it_is_of_these_weights(hub, tmp_path, capsys):
    file = export(folder := saved_model(tmp_path / "model"), "gguf", "--dtype", "q8_0", to=folder)
    push(folder)
    assert hub.files[file.name] == file.read_bytes()
    assert f"llama-server --model ./{file.name}" in hub.files["README.md"].decode()
    template = (folder / "chat_template.jinja").read_text()
    (folder / "chat_template.jinja").write_text(template + "<think>")
    push(folder)
    assert file.name not in hub.files
    capsys.readouterr()
    push(saved_model(folder))
    assert f"Leaving out {file}" in capsys.readouterr().err
    assert file.name not in hub.files
    assert b"llama-server" not in hub.files["README.md"]


def test_a_cast_keeps_a_head_that_the_config_calls_tied(hub, folder):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    push(folder, "--dtype", "bfloat16")
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).state_dict()
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(REPO).state_dict(), expected, rtol=0, atol=0)


def test_xing_is_pushed_in_our_layout(hub, tmp_path):
    push(xing := write_xing(tmp_path / "xing"))
    assert "remote.py" not in hub.files
    assert_same(AutoModelForCausalLM.from_pretrained(REPO)(ids := random_ids()).logits, float64_logits(xing, ids))
