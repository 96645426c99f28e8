"""Two evaluations on one folder."""

import json

from mhc_cli.main import main
from mhc_eval.benchmarks import run as evaluation
from support.exports import saved_model
from support.runs import sentences, snapshot, write_json_lines


def test_a_result_that_another_job_stored_meanwhile_is_not_replaced(tmp_path, refusal, monkeypatch):
    model, text = saved_model(tmp_path / "model"), write_json_lines(tmp_path / "text.jsonl", sentences(3))
    command = ["eval", str(model), "--text", str(text), "--output-dir", str(out := tmp_path / "out")]
    pending, after_the_other = evaluation._pending, {}

    def decide_and_be_overtaken(*args):
        monkeypatch.setattr(evaluation, "_pending", pending)
        decided = pending(*args)
        assert main(command) == 0
        after_the_other.update(snapshot(out))
        return decided

    monkeypatch.setattr(evaluation, "_pending", decide_and_be_overtaken)
    assert "Another job wrote results of model" in refusal(*command, "--limit", 1)
    assert snapshot(out) == after_the_other
    assert json.loads((out / "results.json").read_text())["results"]["model"]["text"]["samples"] == 3
