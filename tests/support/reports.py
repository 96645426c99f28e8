"""Cheaper reports, for the tests that do not look at them."""


def make_reports_quick(patch):
    """Figures are still built, but not rendered, and a study inspects its models on little text."""
    patch.setattr("matplotlib.figure.Figure.savefig", lambda figure, file, **_: file.write(b"not rendered"))
    patch.setattr("mhc_eval.reports.comparison._INSPECTED_TOKENS", 64)
