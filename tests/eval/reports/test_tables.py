"""`results.csv` and `results.tex`."""

import csv
import io

import pytest

from mhc_eval.reports.tables import as_csv, as_latex, main_table
from support.made_up_study import made_up_run, made_up_runs, summary_of


def rows_of(runs):
    return list(csv.DictReader(io.StringIO(as_csv(summary_of(runs)), newline="")))


def test_the_csv_has_a_row_for_each_run_and_no_local_path():
    rows = {(row["arm"], row["learning_rate"], row["seed"]): row for row in rows_of(made_up_runs())}
    assert len(rows) == 8
    best, diverged = rows["hc", "0.01", "1"], rows["hc", "0.1", "1"]
    assert float(best["eval_loss"]) == pytest.approx(3 + 9 / 40**0.5 - 0.09)
    assert (float(best["gap"]), float(best["seconds_per_step"])) == pytest.approx((-0.1, 0.1))
    assert (diverged["eval_loss"], diverged["gap"], diverged["diverged"]) == ("", "", "It blew up.")
    assert (float(diverged["peak_gain_forward"]), float(diverged["peak_grad_norm"])) == pytest.approx((1e10, 50))
    assert diverged["folder"] == "runs/tiny-hc-steps40-lr0.1-seed1"


@pytest.mark.parametrize("text", ["=1+1", "+1+1", "-1+1", "@SUM(1)", "\t=1+1"])
def test_a_spreadsheet_gets_no_formula(text):
    settings = {"hc_kind": "mine", "hc_options.note": text, "hc_options.shift": -1.5, "hc_options.words": 'a,"b"\nc'}
    _, row = rows_of([made_up_run("residual"), made_up_run("mine", settings=settings)])
    assert [row[key] for key in settings] == ["mine", f"'{text}", "-1.5", 'a,"b"\nc']


def test_the_main_table_in_latex():
    lines = as_latex(main_table(summary_of(made_up_runs(("residual", "mhc+hc_mult=2"))))).splitlines()
    assert lines[1] == r"\begin{tabular}{llrrrrrrrr}"
    assert lines[6].startswith(
        r"tiny & mhc+hc\_mult=2 & 400 & 0.01 (edge) & 4.328 $\pm$ 0.007 & $-$0.100 $\pm$ 0.000 &"
    )
    assert {line.count(" & ") for line in (lines[3], *lines[5:7])} == {9}


def test_latex_gets_no_command():
    row = as_latex([["Kind"], ["[\\input{x}] 5% a_b & $c^~# <--\nd"]]).splitlines()[5]
    assert row == (
        r"{[}\textbackslash{}input\{x\}] 5\% a\_b \& \$c\textasciicircum{}\textasciitilde{}\# \textless{}-{}- d \\"
    )
