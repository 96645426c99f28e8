"""The report on a study: its summary, in numbers and in words."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modeling_mhc.io.formats import SUMMARY
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.sources import ModelSource

from ..stability.gaps import Run, Spread
from ..stability.measuring import Stability
from ..stability.summary import summarize_study
from .comparison_figures import FIGURES, budgets_of, comparison_sections, has_ladder, held_out_mark, only_baseline
from .inspection import Sampler, measure
from .page import Table, report_folder, write_page

_INSPECTED_TOKENS = 2048
_METHOD = (
    "A gap is a kind's held-out loss minus its baseline's, in nats, so below 0 is better. It is taken within each "
    "seed, and given as the mean ± the standard deviation over seeds. It is within noise if its 95% interval includes "
    "0. Each kind is shown at the learning rate, of those tried, with its lowest mean loss."
)
_TUNED_APART = "The rates were chosen on other seeds than those that are reported."
_TIME_ON_A_LADDER = "At equal time, the loss of a run of that length is interpolated between the budgets' final losses."
_PLAIN_PYTORCH = "A kind that is marked as plain PyTorch ran with no fused kernel, which its times count against it."
_TIME_IN_A_RUN = "Equal time is when the faster of the two takes its last step before the schedule lowers the rate."


def comparison_folder(path: Path) -> OutputFolder:
    return report_folder(path, "compare", "summary.json", FIGURES)


def write_comparison(runs: list[Run], sample: Sampler, folder: OutputFolder) -> str:
    """Returns the table and the verdicts."""
    context = min(run["context"] for run in runs)

    def inspect(run: Run) -> Stability:
        source = ModelSource.find(str(run["folder"].absolute()), adapter=None)
        # In float32, as it was trained, since the gains of some kinds differ from 1 by very little.
        return measure(source, sample, _INSPECTED_TOKENS, dtype="float32", context=context)

    summary = summarize_study(runs, inspect)
    verdicts, table = [*_start(summary), *_verdicts(summary), *_arms(summary), *_cautions(summary)], _table(summary)
    title = f"{', '.join(summary['kinds'])}: {summary['seeds']} seed{'s' * (summary['seeds'] > 1)}"
    notes = [_METHOD, *[_TUNED_APART] * bool(summary["tuning_seeds"])]
    notes += [_TIME_ON_A_LADDER if has_ladder(summary) else _TIME_IN_A_RUN, _PLAIN_PYTORCH]
    with folder.locked():
        folder.write_json("summary.json", SUMMARY.stamped(summary))
        write_page(folder, title, [*verdicts, *notes], table, comparison_sections(summary))
    return "\n".join([*_as_markdown(table), "", *verdicts, f"Report: {folder.path / 'report.html'}"])


def _entries(summary: dict[str, Any]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each with its preset and kind."""
    for preset, results in summary["presets"].items():
        for budget in budgets_of(results):
            yield from ((preset, kind, entry) for kind, entry in budget["kinds"].items())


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


def _start(summary: dict[str, Any]) -> Iterator[str]:
    """Says where a study of a pretrained model began."""
    losses = [entry["first_eval_loss"]["mean"] for _, _, entry in _entries(summary) if entry["first_eval_loss"]]
    if summary["model"] and losses:
        low, high = f"{min(losses):.3f}", f"{max(losses):.3f}"
        yield f"Every arm fine-tunes {summary['model']}, from a held-out loss of {low}{f' to {high}' * (high != low)}."


def _verdicts(summary: dict[str, Any]) -> Iterator[str]:
    for preset, kind, entry in _entries(summary):
        name = preset + f" at {entry['tokens']:,} tokens" * has_ladder(summary) + f", {kind}"
        if (baseline := entry["baseline"]) is None:
            yield f"{name} has no gap, since no other arm differs from it in one thing, on the same tokens."
        elif baseline != kind:
            by_tokens, by_time = (_verdict(entry[f"gap_at_equal_{measure}"]) for measure in ("tokens", "time"))
            at_equal_time = "at equal time" + ", in plain PyTorch" * entry["is_plain_pytorch"]
            yield f"{name} against {baseline}: {by_tokens} at equal tokens, {by_time} {at_equal_time}."
        rate, trials = entry["learning_rate"], entry["by_learning_rate"]
        if entry["rate_at_edge"]:
            way = "other" if len(trials) == 1 else "lower" if rate == trials[0]["learning_rate"] else "higher"
            yield f"{name}: its best rate, {rate:g}, is at the edge of the grid. Add {way} ones to --learning-rates."
        for trial in trials:
            if trial["diverged"] and trial["learning_rate"] != rate:
                seeds = summary["tuning_seeds"] or summary["seeds"]
                yield f"{name}: {trial['diverged']} of {seeds} seeds diverged at {trial['learning_rate']:g}."
        for seed, cause in entry["diverged"].items():
            yield f"{name}, seed {seed} is in no final figure. {cause}"


def _arms(summary: dict[str, Any]) -> Iterator[str]:
    """Gives the settings of each arm whose name does not tell them all."""
    for name, settings in summary["arms"].items():
        shown = [f"{key}={value}" for key, value in settings.items() if value is not None]
        if set(shown) - set(f"hc_kind={name}".split("+")):
            yield f"{name} has {', '.join(shown)}."


def _cautions(summary: dict[str, Any]) -> Iterator[str]:
    if len(sets := summary["held_out_sets"]) > 1:
        described = "; ".join(f"{name} has {words}" for name, words in sets.items())
        yield f"Losses on different held-out sets cannot be compared, and no gap spans two: {described}."
    if untimed := summary["untimed_runs"]:
        yield f"Times are from {summary['hardware']}. They leave out {untimed} of the runs, which had other hardware."


def _table(summary: dict[str, Any]) -> Table:
    header = ["Preset", "Kind", "Tokens", "Rate", "Held-out loss", "Baseline", "Gap at equal tokens"]
    header += ["Gap at equal time", "Trainable parameters", "ms per step", "Peak gain, forward", "Peak gain, backward"]
    header += ["Parameters", "FLOPs"]
    table = [header]
    for preset, kind, entry in _entries(summary):
        gaps = [entry["gap_at_equal_tokens"], entry["gap_at_equal_time"]]
        table.append(
            [
                *(preset, kind, f"{entry['tokens']:,}"),
                f"{entry['learning_rate']:g}" + " (edge)" * entry["rate_at_edge"],
                _figure(entry["eval_loss"], ".3f") + held_out_mark(summary, entry),
                "" if kind == entry["baseline"] else entry["baseline"] or "none",
                *("baseline" if kind == entry["baseline"] else _gap_cell(gap) for gap in gaps),
                f"{entry['trainable_parameters']:,}",
                _figure(entry["seconds_per_step"], ".0f", factor=1000) + " (plain PyTorch)" * entry["is_plain_pytorch"],
                *(_gain(entry[key]) for key in ("gain_forward", "gain_backward")),
                *(f"{entry['parameters']:,}", f"{entry['flops']:.2e}"),
            ]
        )
    left_out = ["Baseline"] * bool(only_baseline(summary)) + ["Trainable parameters"] * (not summary["model"])
    return [[cell for name, cell in zip(header, row, strict=True) if name not in left_out] for row in table]


def _gap_cell(gap: Spread | None) -> str:
    return _figure(gap, "+.3f") + " (noise)" * bool(gap and gap["within_noise"])


def _as_markdown(table: Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    rows = [table[0], ["-" * width for width in widths], *table[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]
