"""The figures of a study."""

import pytest

from mhc_configuration.kinds import KINDS
from mhc_eval.reports.comparison_figures import FIGURES, comparison_sections
from mhc_eval.reports.stability_figure import stability_figure
from mhc_eval.reports.study_drawing import looks_of
from support.made_up_study import made_up_run, made_up_runs, summary_of


def figures_of(runs):
    return {section.name: section.figure for section in comparison_sections(summary_of(runs))}


def points(axes, marker):
    return sorted(float(y) for line in axes.lines if line.get_marker() == marker for y in line.get_ydata())


def test_every_learning_rate_that_any_kind_tried_is_on_the_axis():
    runs = [*made_up_runs(), made_up_run("residual", rate=0.001), made_up_run("hc", rate=0.3)]
    figure = stability_figure(summary_of(runs))
    for axes in figure.axes:
        assert list(axes.get_xticks()) == [0.001, 0.01, 0.1, 0.3]
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["residual", "hc"]


def test_every_run_is_a_point_whether_it_diverged_or_not():
    loss, gain, norm = stability_figure(summary_of(made_up_runs())).axes
    assert (len(points(loss, ".")), len(points(loss, "o"))) == (7, 1)
    assert (points(gain, "."), points(gain, "o")) == (pytest.approx([1] * 4 + [10, 10, 1e10]), [pytest.approx(1e10)])
    assert (points(norm, "."), points(norm, "o")) == ([5] * 4 + [50] * 3, [50])
    assert gain.get_yscale() == "log"


def test_the_loss_curve_has_the_range_over_seeds():
    training, _ = figures_of(made_up_runs(seeds=(0, 1, 2)))["loss"].axes
    assert training.lines[0].get_ydata()[3] == pytest.approx(3 + 9 / 20**0.5 + 0.01)
    at_step_20 = {y for x, y in training.collections[0].get_paths()[0].vertices if x == 20}
    assert sorted(at_step_20) == pytest.approx([3 + 9 / 20**0.5, 3 + 9 / 20**0.5 + 0.02])


def test_the_curve_of_gradient_norms_shows_a_spike_between_two_logged_steps():
    _, norms = figures_of(made_up_runs())["training"].axes
    assert list(norms.lines[0].get_ydata()[:3]) == [1, 5, 1]


def test_a_kind_has_one_colour_in_every_figure_of_every_study():
    colours = {}
    for arms in (("residual", "hc", "mine"), ("mine", "mhc", "residual", "hc")):
        figures = figures_of(made_up_runs(arms, budgets=(10, 20, 40)))
        assert {"loss", "cost", "ladder", "scaling", "rates"} <= figures.keys() <= set(FIGURES)
        for axes in (axes for figure in figures.values() for axes in figure.axes):
            for handle, name in zip(*axes.get_legend_handles_labels(), strict=True):
                colours.setdefault(name, set()).add((handle[0] if isinstance(handle, tuple) else handle).get_color())
    assert [len(each) for each in colours.values()] == [1] * 4
    assert len(set.union(*colours.values())) == 4


def test_no_two_arms_look_alike():
    looks = looks_of([*KINDS, *(f"arm{number}" for number in range(30))])
    assert len({looks[kind]["color"] for kind in KINDS}) == len(KINDS)
    assert len({(look["color"], look["linestyle"], look["marker"]) for look in looks.values()}) == len(looks)


def test_runs_that_shared_hardware_give_no_figure_of_time():
    summary = summary_of(made_up_runs(shared_hardware=True))
    entry = summary["presets"]["tiny"]["kinds"]["hc"]
    assert (entry["gap_at_equal_time"], entry["seconds_per_step"], summary["runs_on_shared_hardware"]) == (
        None,
        None,
        8,
    )
    assert entry["gap_at_equal_tokens"]["mean"] == pytest.approx(-0.1)
    assert "cost" not in figures_of(made_up_runs(shared_hardware=True))
