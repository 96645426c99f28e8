"""`inspect_model` on Transformers' own designs, against what their own modules compute."""

import copy

import pytest
import torch
from accelerate import cpu_offload

from mhc_eval import inspect_model
from mhc_eval.reports.inspection_figures import inspection_sections
from modeling_mhc import use_fused_kernels
from support.fused_models import connections_in, every_design, for_types, stock_and_fused
from support.small_models import fresh_model, random_ids


def calls_of_connections(model, ids):
    """Gives each call's module, arguments and result, in order."""
    calls = []
    hooks = [each.register_forward_hook(lambda *call: calls.append(call)) for each in connections_in(model).values()]
    with torch.no_grad():
        model(input_ids=ids, use_cache=False)
    for hook in hooks:
        hook.remove()
    return calls


def numbers(report):
    return {key: value for key, value in report.items() if key not in ("findings", "heat_maps")}


@every_design
def test_fused_and_offloaded_models_give_the_stock_ones_numbers(model_type):
    (original, fused), ids = stock_and_fused(model_type), random_ids()
    expected = numbers(inspect_model(original, ids))
    offloaded = cpu_offload(use_fused_kernels(copy.deepcopy(original)), torch.device("cpu"))
    for model in (fused, offloaded):
        report = numbers(inspect_model(model, ids))
        assert [key for key in report if report[key] is None] == [key for key in expected if expected[key] is None]
        known = [key for key in expected if expected[key] is not None]
        torch.testing.assert_close(
            {key: report[key] for key in known}, {key: expected[key] for key in known}, rtol=1e-4, atol=1e-5
        )
    assert expected["expert_load"]


@for_types("hy_v4")
def test_hy_has_gates_and_no_mixing(model_type):
    (original, _), ids = stock_and_fused(model_type), random_ids()
    report, posts = inspect_model(original, ids), [result[0] for *_, result in calls_of_connections(original, ids)[:-1]]
    shares = torch.stack([(post / post.sum(-1, keepdim=True)).mean((0, 1)) for post in posts])
    torch.testing.assert_close(torch.tensor(report["write_share"]), shares)
    assert not report["mixes_streams"]


@for_types("qwen4_exp")
def test_qwens_writing_gates(model_type):
    (original, _), ids = stock_and_fused(model_type), random_ids()
    gates = torch.stack([result[2].mean((0, 1)) for *_, result in calls_of_connections(original, ids)[:-1]])
    torch.testing.assert_close(torch.tensor(inspect_model(original, ids)["weights"]["Writing gate, by stream"]), gates)


@for_types("inkling2")
def test_inklings_weights_are_those_that_give_its_mixture(model_type):
    (original, _), ids = stock_and_fused(model_type), random_ids()[:1, :1]
    report = inspect_model(original, ids)
    (shares,) = report["weights"].values()
    for weights, (module, (blocks, running), mixtures) in zip(shares, calls_of_connections(original, ids), strict=True):
        sources = module.norm(torch.cat([blocks, running.unsqueeze(-2)], -2))[0, 0]
        torch.testing.assert_close(torch.tensor(weights) @ sources, torch.stack(mixtures).mean(0)[0, 0])
    assert report["first_sublayer"] + len(shares) - 1 == 2 * original.config.num_hidden_layers  # The final read.


FIGURES = {
    "deepseek_v4": "gains heat_maps streams maps",
    "hy_v4": "streams maps",
    "identity": "streams maps",
    **dict.fromkeys(["qwen4_exp", "inkling2_loop", "residual", "gated"], "depth"),
}


def assert_figures(name, model):
    *sections, experts = inspection_sections(inspect_model(model, random_ids()))
    assert [each.name for each in (*sections, experts)] == [*FIGURES[name].split(), "experts"]
    panels = [axes for each in sections for axes in each.figure.axes if axes.get_label() != "<colorbar>"]
    assert all(axes.lines or axes.images for axes in panels)


@every_design
def test_a_design_gets_the_figures_that_apply_and_no_empty_panel(model_type):
    assert_figures(model_type, stock_and_fused(model_type)[0])


@pytest.mark.parametrize("kind", ["identity", "residual", "gated"])
def test_so_do_our_kinds(kind):
    assert_figures(kind, fresh_model(hc_kind=kind))
