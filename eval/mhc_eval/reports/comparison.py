"""The report on a study: its summary, in numbers and in words."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.sources import ModelSource

from ..stability.gaps import Run, Spread, summarize_kind
from .comparison_figures import FIGURES, comparison_sections
from .inspection import measure
from .page import Table, report_folder, write_page

FORMAT_VERSION = 1
_INSPECTED_TOKENS = 2048
_METHOD = (
    "A gap is a kind's held-out loss minus the baseline's, in nats, so below 0 is better. It is taken within each "
    "seed, and given as the mean ± the standard deviation over seeds. It is within noise if its 95% interval includes "
    "0. Equal time is when the faster of the two has done 80% of its steps, before the schedule lowers the rate."
)


def comparison_folder(path: Path) -> OutputFolder:
    return report_folder(path, "compare", "summary.json", FIGURES)


def write_comparison(runs: list[Run], documents: Callable[[], Iterable[str]], folder: OutputFolder) -> str:
    """Returns the verdicts."""
    summary = _summarize(runs, documents)
    verdicts = list(_verdicts(summary))
    title = f"{', '.join(summary['kinds'])}: {summary['seeds']} seed{'s' * (summary['seeds'] > 1)}"
    with folder.locked():
        folder.write_json("summary.json", summary)
        write_page(folder, title, [*verdicts, _METHOD], _table(summary), comparison_sections(summary))
    return "\n".join([*verdicts, f"Report: {folder.path / 'report.html'}"])


def _summarize(runs: list[Run], documents: Callable[[], Iterable[str]]) -> dict[str, Any]:
    grid: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        grid.setdefault(run["preset"], {}).setdefault(run["kind"], []).append(run)
    kinds = list(grid[runs[0]["preset"]])
    baseline, presets = "residual" if "residual" in kinds else kinds[0], {}
    for preset, by_kind in grid.items():
        entries = {kind: summarize_kind(own, by_kind[baseline]) for kind, own in by_kind.items()}
        for kind, entry in entries.items():
            entry["stability"] = None
            if run := next((run for run in by_kind[kind] if not run["diverged"]), {}):
                source = ModelSource(str(run["folder"]), adapter=None)
                entry["stability"] = {"seed": run["seed"]} | measure(source, documents(), _INSPECTED_TOKENS)
        presets[preset] = {key: by_kind[baseline][0][key] for key in ("steps", "tokens")} | {"kinds": entries}
    seeds = len({run["seed"] for run in runs})
    return {"format_version": FORMAT_VERSION, "baseline": baseline, "kinds": kinds, "seeds": seeds, "presets": presets}


def _figure(spread: Spread | None, form: str, factor: float = 1) -> str:
    if spread is None:
        return "none"
    deviation = "" if spread["std"] is None else f" ± {factor * spread['std']:{form.lstrip('+')}}"
    return f"{factor * spread['mean']:{form}}{deviation}"


def _gain(spread: Spread | None) -> str:
    return _figure(spread, ",.0f" if spread and spread["mean"] >= 100 else ".2f")


def _verdict(gap: Spread | None) -> str:
    if gap is None:
        return "no figure"
    if gap["std"] is None:
        return f"{_figure(gap, '+.3f')} (one seed cannot be told from noise)"
    word = "within noise" if gap["within_noise"] else "better" if gap["mean"] < 0 else "worse"
    return f"{_figure(gap, '+.3f')} ({word})"


def _verdicts(summary: dict[str, Any]) -> Iterator[str]:
    for preset, results in summary["presets"].items():
        for kind, entry in results["kinds"].items():
            if kind != summary["baseline"]:
                tokens, time = (_verdict(entry[f"gap_at_equal_{measure}"]) for measure in ("tokens", "time"))
                yield f"{preset}, {kind} against {summary['baseline']}: {tokens} at equal tokens, {time} at equal time."
            for seed, cause in entry["diverged"].items():
                yield f"{preset}, {kind}, seed {seed} is in no final figure. {cause}"


def _table(summary: dict[str, Any]) -> Table:
    header = ["Preset", "Kind", "Tokens", "Held-out loss", "Gap at equal tokens", "Gap at equal time", "ms per step"]
    table = [[*header, "Peak gain, forward", "Peak gain, backward"]]
    for preset, results in summary["presets"].items():
        for kind, entry in results["kinds"].items():
            gaps = [entry["gap_at_equal_tokens"], entry["gap_at_equal_time"]]
            table.append(
                [
                    *(preset, kind, f"{results['tokens']:,}", _figure(entry["eval_loss"], ".3f")),
                    *("baseline" if kind == summary["baseline"] else _figure(gap, "+.3f") for gap in gaps),
                    _figure(entry["seconds_per_step"], ".0f", factor=1000),
                    *(_gain(entry[key]) for key in ("gain_forward", "gain_backward")),
                ]
            )
    return table
