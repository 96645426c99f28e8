"""The figures of a study."""

from mhc_eval.reports.comparison_figures import _rates
from mhc_eval.stability.gaps import spread


def test_every_rate_that_any_kind_tried_is_on_the_axis():
    grids = {"residual": [1, 2, 4], "hc": [2, 4, 8]}
    kinds = {
        kind: {"by_learning_rate": [{"learning_rate": rate, "eval_loss": spread({0: 5.0})} for rate in rates]}
        | {"held_out_set": "set 1"}
        for kind, rates in grids.items()
    }
    figure = _rates(
        {"held_out_sets": {"set 1": ""}, "presets": {"tiny": {"smaller_budgets": [], "tokens": 10, "kinds": kinds}}}
    )
    (axes,), (legend,) = figure.axes, figure.legends
    assert list(axes.get_xticks()) == [1, 2, 4, 8]
    assert axes.get_xlim()[0] < 1 < 8 < axes.get_xlim()[1]
    assert [text.get_text() for text in legend.get_texts()] == list(grids)
