"""A card has only what was measured with the model's present config and chat template."""

import json

from mhc_eval.benchmarks.scoring import PROTOCOL
from mhc_hub.evidence import gather_evidence
from modeling_mhc.io.formats import RESULTS
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.io.storage import fingerprint
from support.runs import rows, train


def test_an_edit_takes_away_the_figures_that_it_may_change(tmp_path):
    run = train(tmp_path, max_steps=1, num_hidden_layers=1)
    stamp = ModelSource(str(run), None).fingerprint()

    def evidence():
        return gather_evidence(run, ModelSource(str(run), None).fingerprint(), None, None)

    entry = {
        "score": 50.0,
        "metric": "acc_norm,none",
        "protocol": PROTOCOL,
        "samples": 2,
        "chat": True,
        "inputs": {"model": stamp, "chat_template": fingerprint([], "A")},
    }
    (run / "results.json").write_text(json.dumps(RESULTS.stamped({"results": {"run": {"piqa": entry}}})))
    for template, tasks in (("A", ["piqa"]), ("B", [])):
        (run / "chat_template.jinja").write_text(template)
        assert list(evidence().results) == tasks

    assert evidence().run["outcome"] == {"step": 1, "eval_loss": rows(run)[-1]["eval_loss"]}
    config = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(config | {"hc_sinkhorn_iters": 1}))
    assert evidence().run["outcome"] == {"step": 1}
