"""`code_revision` decides which commit's code runs."""

import pytest
from transformers import AutoModelForCausalLM

from mhc_cli.plugins import run_plugins
from modeling_mhc import MHCDeepseekV3ForCausalLM
from support.hub import REPO
from support.own_kinds import WITH_SOURCE, write
from support.small_models import assert_same, random_ids, stirred_model


@pytest.mark.parametrize("loader", [MHCDeepseekV3ForCausalLM, AutoModelForCausalLM])
def test_the_code_at_main_does_not_run(hub, tmp_path, only_built_in_kinds, loader):
    run_plugins([write(tmp_path / "mine.py", WITH_SOURCE)])
    model, ids, folder = stirred_model(hc_kind="mine"), random_ids(), tmp_path / "model"
    model.save_pretrained(folder)
    hub.replace_files(folder)
    reviewed = hub.head("main")
    (folder / "mhc_connection.py").write_text("raise RuntimeError('The code at main has run.')")
    hub.replace_files(folder)
    only_built_in_kinds()
    loaded = loader.from_pretrained(REPO, trust_remote_code=True, code_revision=reviewed)
    assert_same(loaded(ids).logits, model(ids).logits)
