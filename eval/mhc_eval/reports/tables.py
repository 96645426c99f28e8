"""A study's main table, as Markdown and as LaTeX, and its runs as CSV. A user's names stay text in each."""

import csv
import io
import re
from typing import Any

from ..stability.entries import Summary, entries_of, has_step_times
from ..stability.gaps import Spread
from .page import Table
from .study_drawing import held_out_mark, only_baseline

_ONLY_IN_THE_CSV = ("Parameters", "FLOPs")  # A page is too narrow for them.
_TEXT_COLUMNS = ("Preset", "Kind", "Baseline")
_TEX = {
    **{character: "\\" + character for character in "#$%&_{}"},
    **{"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "±": r"$\pm$"},
}


def with_deviation(spread: Spread | None, form: str, factor: float = 1) -> str:
    if spread is None:
        return "none"
    deviation = "" if spread["std"] is None else f" ± {factor * spread['std']:{form.lstrip('+')}}"
    return f"{factor * spread['mean']:{form}}{deviation}"


def _gain(spread: Spread | None) -> str:
    size = spread["mean"] if spread else 0
    return with_deviation(spread, ".1e" if size >= 1e5 else ",.0f" if size >= 100 else ".2f")


def _gap(gap: Spread | None) -> str:
    return with_deviation(gap, "+.3f") + " (noise)" * bool(gap and gap["within_noise"])


def main_table(summary: Summary) -> Table:
    rows = [_row(summary, *each) for each in entries_of(summary)]
    left_out = ["Baseline"] * bool(only_baseline(summary)) + ["Trainable parameters"] * (not summary["model"])
    left_out += ["Gap at equal time", "ms per step"] * (not has_step_times(summary))
    header = [name for name in rows[0] if name not in left_out]
    return [header, *([row[name] for name in header] for row in rows)]


def _row(summary: Summary, preset: str, kind: str, entry: dict[str, Any]) -> dict[str, str]:
    is_baseline, time = kind == entry["baseline"], with_deviation(entry["seconds_per_step"], ".0f", factor=1000)
    return {
        "Preset": preset,
        "Kind": kind,
        "Tokens": f"{entry['tokens']:,}",
        "Learning rate": f"{entry['learning_rate']:g}" + " (edge)" * entry["rate_at_edge"],
        "Held-out loss": with_deviation(entry["eval_loss"], ".3f") + held_out_mark(summary, entry),
        "Baseline": "" if is_baseline else entry["baseline"] or "none",
        "Gap at equal tokens": "baseline" if is_baseline else _gap(entry["gap_at_equal_tokens"]),
        "Gap at equal time": "baseline" if is_baseline else _gap(entry["gap_at_equal_time"]),
        "Trainable parameters": f"{entry['trainable_parameters']:,}",
        "ms per step": time + " (plain PyTorch)" * entry["is_plain_pytorch"],
        "Final gain, forward": _gain(entry["gain_forward"]),
        "Final gain, backward": _gain(entry["gain_backward"]),
        "Parameters": f"{entry['parameters']:,}",
        "FLOPs": f"{entry['flops']:.2e}",
    }


def as_markdown(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]


def as_latex(table: Table) -> str:
    """Returns a `tabular` for `\\input`. It needs the booktabs package."""
    columns = [column for column in zip(*table, strict=True) if column[0] not in _ONLY_IN_THE_CSV]
    is_text = [column[0] in _TEXT_COLUMNS for column in columns]
    header, *rows = (" & ".join(map(_tex, row, is_text)) + r" \\" for row in zip(*columns, strict=True))
    alignment = "".join("l" if each else "r" for each in is_text)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    return "\n".join([r"% Needs \usepackage{booktabs}.", *lines, r"\end{tabular}", ""])


def _tex(cell: str, is_text: bool) -> str:
    escaped = "".join(_TEX.get(character, character) for character in " ".join(cell.split()))
    if is_text:
        return re.sub("-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.
    return re.sub(r"^[-+]", r"$\g<0>$", escaped)


def as_csv(summary: Summary) -> str:
    """Returns a row for each run. The settings that differ between the arms are the last columns."""
    rows = [
        run | {key: value for key, value in summary["arms"][run["arm"]].items() if key not in run}
        for run in summary["runs"]
    ]
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts with one of these as a formula, unless an apostrophe comes first."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
