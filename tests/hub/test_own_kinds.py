"""What a push holds of a user's own kind."""

import re
import shutil

import pytest
from huggingface_hub import HfApi
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from support.hub import REPO
from support.own_kinds import CODE, KEY, WITH_SOURCE, write
from support.processes import ROOT
from support.runs import byte_tokenizer, train
from support.small_models import assert_same, random_ids, stirred_model
from support.stock_models import saved

pytestmark = pytest.mark.usefixtures("only_built_in_kinds")


def holding_the_key(hub):
    return [name for name, content in hub.files.items() if KEY.encode() in content]


def test_by_default_nothing_of_the_users_file_is_pushed(hub, tmp_path):
    run = train(tmp_path, "run", "--plugin", write(tmp_path / "mine.py", CODE), hc_kind="mine", max_steps=1)
    shutil.copy(tmp_path / "mine.py", run / "mhc_connection.py")
    assert main(["push", str(run), REPO]) == 0
    assert holding_the_key(hub) == []
    assert b"import the file that registers the connection `mine` first" in hub.files["README.md"]


def test_the_code_in_an_earlier_releases_model_is_not_pushed(hub, tmp_path):
    sample = shutil.copytree(ROOT / "tests/data/own_kind_format_3", tmp_path / "sample")
    byte_tokenizer().save_pretrained(sample / "model")
    assert main(["push", str(sample / "model"), REPO, "--plugin", str(sample / "momentum.py")]) == 0
    assert "config.json" in hub.files
    assert holding_the_key(hub) == []


def test_included_source_is_listed_and_loads_from_the_hub(hub, tmp_path, capsys, refusal, only_built_in_kinds):
    run_plugins([write(tmp_path / "mine.py", WITH_SOURCE)])
    model, ids = stirred_model(hc_kind="mine", vocab_size=257), random_ids()
    push = ["push", str(saved(model, tmp_path / "model")), REPO]
    assert main([*push, "--dry-run"]) == 0
    assert re.search(rf" {len(WITH_SOURCE)}  mhc_connection.py\n", capsys.readouterr().out)
    assert main(push) == 0
    assert "The push includes mhc_connection.py, the whole file of your connection 'mine'" in capsys.readouterr().err
    assert holding_the_key(hub) == ["mhc_connection.py"]
    assert b"`mine` is defined in `mhc_connection.py`" in hub.files["README.md"]
    only_built_in_kinds()
    assert refusal("generate", REPO, "--prompt", "In").endswith("mhc_connection.py")
    assert_same(AutoModelForCausalLM.from_pretrained(REPO, trust_remote_code=True)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("first", ["mhc push", "push_to_hub"])
def test_a_later_push_removes_source_that_is_no_longer_asked_for(hub, tmp_path, monkeypatch, first):
    monkeypatch.setattr("transformers.utils.hub.hf_api", HfApi)
    run_plugins([write(tmp_path / "mine.py", WITH_SOURCE)])
    model = stirred_model(hc_kind="mine", vocab_size=257)
    push = ["push", str(saved(model, tmp_path / "model")), REPO]
    if first == "push_to_hub":
        model.push_to_hub(REPO)
    else:
        assert main(push) == 0
    assert holding_the_key(hub) == ["mhc_connection.py"]
    assert main([*push, "--plugin", write(tmp_path / "mine.py", CODE)]) == 0
    assert holding_the_key(hub) == []
