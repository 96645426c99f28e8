"""vLLM runs the checkpoint that it is given: its code at the commit that is asked for, and all its weights."""

import json

from mhc_cli.plugins import run_plugins
from support.hub import REPO, hub_with_client
from support.own_kinds import WITH_SOURCE, write
from support.stock_models import saved
from support.vllm_engines import ask, engine_for, largest_error, random_prompts, small_model


def test_the_code_at_main_does_not_run(tmp_path, monkeypatch, only_built_in_kinds):
    run_plugins([write(tmp_path / "mine.py", WITH_SOURCE)])
    folder = saved(model := small_model("llama", hc_kind="mine"), tmp_path / "model")
    only_built_in_kinds()
    with hub_with_client(monkeypatch, tmp_path) as hub:
        hub.replace_files(folder)
        reviewed = hub.head("main")
        (folder / "mhc_connection.py").write_text("raise RuntimeError('The code at main has run.')")
        hub.replace_files(folder)
        with engine_for(REPO, trust_remote_code=True, code_revision=reviewed, skip_tokenizer_init=True) as engine:
            assert largest_error(model, ask(engine, random_prompts(7))) < 1e-4


def test_a_head_that_the_config_calls_tied_is_kept(tmp_path):
    config = saved(model := small_model("qwen3"), tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": True}))
    with engine_for(tmp_path) as engine:
        assert largest_error(model, ask(engine, random_prompts(7))) < 1e-4
