"""`inspect_model` and `mhc inspect`, on connections whose matrices are known."""

import json
import re

import pytest
import torch

from mhc_cli.main import main
from mhc_eval import inspect_model
from modeling_mhc import add_hyper_connections
from support.runs import sentences, write_json_lines
from support.small_models import fresh_model, random_ids, stirred_model, stock_model
from support.stock_models import saved, stock

A, B, C = [[1.0, 2], [0, 1]], [[3.0, 0], [-1, 2]], [[0.0, -4], [1, -1]]
IDENTITY = [[1.0, 0], [0, 1]]


@torch.no_grad()
def model_with(*matrices):
    """Two layers of `hc`, in which H_res is the bias alone."""
    model = fresh_model(hc_kind="hc", hc_mult=2, num_hidden_layers=2)
    connections = [each for layer in model.model.layers for each in (layer.attn_hc, layer.ffn_hc)]
    for connection, res in zip(connections, matrices, strict=True):
        connection.base.copy_(torch.cat([torch.tensor([3.0, -1, 1, 4]), torch.tensor(res).T.flatten()]))
    return model


def test_a_model_of_matrices_that_do_not_commute():
    report = inspect_model(model_with(A, B, C, IDENTITY), random_ids())
    assert report["composite_gain_forward"] == [3, 9, 10, 10]
    assert report["composite_gain_backward"] == [8, 10, 5, 1]
    assert report["sinkhorn_error"] == report["worst_sinkhorn_error"] == [2, 2, 6, 0]
    matrices = [entry["matrix"] for entry in report["heat_maps"]]
    assert matrices == [A, C, IDENTITY, [[3, 6], [-1, 0]], C, [[4, 0], [4, 6]]]
    assert (report["heat_maps"][-1]["row_sums"], report["heat_maps"][-1]["column_sums"]) == ([4, 10], [8, 6])
    assert report["read_share"][0] + report["write_share"][0] == pytest.approx([0.75, 0.25, 0.2, 0.8])


def test_how_far_the_maps_have_moved():
    report = inspect_model(model_with(A, B, C, IDENTITY), random_ids())
    assert report["res_moved"] == [2, 2, 4, 0]
    assert report["post_moved"] == [3] * 4  # From (1, 1) to (1, 4).
    assert report["pre_moved"] == [0.25, 1.25] * 2  # From one stream and then the other, to shares of (0.75, -0.25).
    assert {value for name in ("pre", "post", "res") for value in report[f"{name}_variation"]} == {0}


def test_how_much_the_maps_vary_by_token():
    model, ids = stirred_model(), random_ids()
    report, maps = inspect_model(model, ids), model(ids, output_hc_maps=True).hc_maps[3]
    for name, values in maps._replace(pre=maps.pre / maps.pre.sum(-1, keepdim=True))._asdict().items():
        expected = float(values.detach().flatten(0, 1).std(0, correction=0).max())
        assert report[f"{name}_variation"][3] == pytest.approx(expected, rel=1e-3)
        assert expected > 0


@pytest.mark.parametrize("kind", ["mhc", "hc", "lite", "identity", "upgraded"])
def test_new_connections_have_not_moved(kind):
    model = add_hyper_connections(stock("llama")) if kind == "upgraded" else fresh_model(hc_kind=kind)
    report = inspect_model(model, random_ids())
    assert max(max(values) for key, values in report.items() if key.endswith(("_moved", "_variation"))) < 1e-4
    assert " ".join(report["findings"]).count("learned next to nothing") == (2 if kind == "identity" else 3)


def test_streams_and_experts_match_the_models_own_outputs():
    model, ids = stirred_model().train(), random_ids()
    report = inspect_model(model, ids)
    assert model.training
    output = model.eval()(ids, output_hc_streams=True, output_router_logits=True)
    x = output.hc_streams[1].detach().flatten(0, 1)
    cosines = [torch.cosine_similarity(x[:, i], x[:, j]).mean() for i in range(4) for j in range(i)]
    assert report["stream_cosine"][2] == pytest.approx(float(sum(cosines) / 6), abs=1e-5)
    spreads = (x.var(1, correction=0).sum(-1) / x.square().mean(1).sum(-1)).sqrt()
    assert report["stream_spread"][2] == pytest.approx(float(spreads.mean()), abs=1e-5)
    counts = output.router_logits[0].topk(2).indices.flatten().bincount(minlength=4)
    assert report["expert_load"]["model.layers.1.mlp"] == pytest.approx((counts / 12).tolist())


@torch.no_grad()
def scaled_copies():
    """Stream 1 is always twice stream 0."""
    model = model_with([[1.0, 0], [0, 2]], IDENTITY, IDENTITY, IDENTITY)
    for name, parameter in model.named_parameters():
        if name.endswith("_hc.base"):
            parameter[2:4] = torch.tensor([1, 2])
    return model


@pytest.mark.parametrize(
    ("make", "said", "not_said"),
    [
        (fresh_model, "collapsed into one", "running away"),
        (scaled_copies, "collapsed into one", "differ"),
        (lambda: model_with(A, B, B, A), "running away", "collapsed"),
        (lambda: model_with(*[[[0.1, 0], [0, 0.1]]] * 4), "fades", "Sinkhorn"),
        (lambda: stirred_model(hc_sinkhorn_iters=1), "Sinkhorn has not converged", "collapsed"),
        (lambda: fresh_model(hc_kind="residual"), "one stream", "collapsed"),
    ],
)
def test_trouble_is_said_in_words(make, said, not_said):
    findings = " ".join(inspect_model(make(), random_ids())["findings"])
    assert said in findings
    assert not_said not in findings


def test_an_overflow_names_its_sublayer():
    with pytest.raises(FloatingPointError, match="not finite at sublayer 2"):
        inspect_model(model_with(*[[[1e30, 0], [0, 1e30]]] * 4), random_ids())


def test_the_command_writes_a_page_in_which_names_stay_text(tmp_path, capsys):
    model = saved(stirred_model(vocab_size=257), tmp_path / "<script>$\\x{{7*7}}$")
    data, out = write_json_lines(tmp_path / "<b>.jsonl", ["", *sentences(20)]), tmp_path / "out"
    assert main(["inspect", str(model), "--data", str(data), "--max-tokens", "100", "--output-dir", str(out)]) == 0
    report, page = json.loads((out / "stability.json").read_text()), (out / "report.html").read_text()
    assert (report["tokens"], len(report["composite_gain_forward"])) == (100, 6)
    assert report["findings"][0] in capsys.readouterr().out
    assert "&lt;script&gt;$\\x{{7*7}}$" in page
    assert not re.search("<script|<b>|href=", page)
    assert {"gains.png", "heat_maps.png"} <= (figures := {path.name for path in out.glob("*.png")})
    assert re.findall('src="(.{10})', page) == ["data:image"] * len(figures)


def test_refusals(tmp_path, refusal):
    plain = saved(stock_model(fresh_model(vocab_size=257).config), tmp_path / "stock")
    data = write_json_lines(tmp_path / "empty.jsonl", [" "])
    command = "inspect", "--data", data, "--output-dir", tmp_path / "out"
    assert "no hyper-connections" in refusal(*command, plain)
    assert "no text" in refusal(*command, saved(fresh_model(vocab_size=257), tmp_path / "ours"))
    assert not (tmp_path / "out").exists()
    (tmp_path / "report.html").write_text("mine")
    assert "holds report.html, which this command did not write" in refusal("inspect", plain, "--output-dir", tmp_path)


def test_a_kind_with_no_maps_shows_what_it_has():
    report = inspect_model(fresh_model(hc_kind="depth_attention"), random_ids())
    (shares,) = report["weights"].values()  # At first each sublayer attends evenly, to one more value with each layer.
    assert shares == [pytest.approx([1 / count] * count) for count in (1, 2, 2, 3, 3, 4)]
    assert "heat_maps" not in report
    assert "no H_res" in report["findings"][0]
