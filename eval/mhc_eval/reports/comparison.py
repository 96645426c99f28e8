"""Writes the report on a study, in numbers and in words."""

from collections.abc import Iterator
from pathlib import Path

from modeling_mhc.io.formats import SUMMARY
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.sources import ModelSource

from ..stability.entries import Summary, entries_of, has_several_budgets, has_step_times
from ..stability.gaps import Run, Spread
from ..stability.measuring import Stability
from ..stability.runs import peak_gain
from ..stability.summary import summarize_study
from .comparison_figures import FIGURES, comparison_sections
from .drawing import LARGE_GAIN
from .inspection import Sampler, measure
from .page import report_folder, write_page
from .tables import as_csv, as_latex, as_markdown, main_table, with_deviation

_INSPECTED_TOKENS = 2048
_METHOD = (
    "A gap is a kind's held-out loss minus its baseline's, in nats, so below 0 is better. It is taken within each "
    "seed, and given as the mean ± the standard deviation over seeds. It is within noise if its 95% interval includes "
    "0. Each kind is shown at the learning rate, of those tried, with its lowest mean loss."
)
_TUNED_APART = "The learning rates were chosen on other seeds than those that are reported."
_TIME_ACROSS_BUDGETS = "The loss at equal time is interpolated between the final losses of runs of different lengths."
_PLAIN_PYTORCH = "A kind that is marked as plain PyTorch ran with no fused kernel, so its times overstate its cost."
_TIME_IN_A_RUN = "Equal time is the moment at which the faster of the two runs begins its learning-rate decay."


def comparison_folder(path: Path) -> OutputFolder:
    return report_folder(path, "compare", ["summary.json", "results.csv", "results.tex"], FIGURES)


def write_comparison(runs: list[Run], sample: Sampler, folder: OutputFolder) -> str:
    """Writes the report's files, and returns its table and verdicts as text."""
    context = min(run["context"] for run in runs)

    def inspect(run: Run) -> Stability:
        source = ModelSource.find(str(run["folder"].absolute()), adapter=None)
        # The model is inspected in float32, since the gains of some kinds differ from 1 by very little.
        return measure(source, sample, _INSPECTED_TOKENS, dtype="float32", context=context)

    summary = summarize_study(runs, inspect)
    parts = _start, _verdicts, _multipliers, _instabilities, _arms, _cautions
    verdicts, table = [line for part in parts for line in part(summary)], main_table(summary)
    title = f"{', '.join(summary['kinds'])}: {summary['seeds']} seed{'s' * (summary['seeds'] > 1)}"
    notes = [_METHOD, *[_TUNED_APART] * bool(summary["tuning_seeds"])]
    if has_step_times(summary):
        notes += [_TIME_ACROSS_BUDGETS if has_several_budgets(summary) else _TIME_IN_A_RUN, _PLAIN_PYTORCH]
    with folder.locked():
        folder.write_json("summary.json", SUMMARY.stamped(summary))
        folder.write("results.csv", as_csv(summary).encode(errors="replace"))
        folder.write("results.tex", as_latex(table))
        write_page(folder, title, [*verdicts, *notes], table, comparison_sections(summary))
    return "\n".join([*as_markdown(table), "", *verdicts, f"Report: {folder.path / 'report.html'}"])


def _verdict(gap: Spread | None) -> str:
    if gap is None:
        return "not available"
    if gap["std"] is None:
        return f"{with_deviation(gap, '+.3f')} (one seed gives no estimate of the noise)"
    word = "within noise" if gap["within_noise"] else "better" if gap["mean"] < 0 else "worse"
    return f"{with_deviation(gap, '+.3f')} ({word})"


def _start(summary: Summary) -> Iterator[str]:
    """Says where a study of a pretrained model began."""
    losses = [entry["first_eval_loss"]["mean"] for _, _, entry in entries_of(summary) if entry["first_eval_loss"]]
    if summary["model"] and losses:
        low, high = f"{min(losses):.3f}", f"{max(losses):.3f}"
        yield f"Every arm fine-tunes {summary['model']}, from a held-out loss of {low}{f' to {high}' * (high != low)}."


def _verdicts(summary: Summary) -> Iterator[str]:
    for preset, kind, entry in entries_of(summary):
        name = preset + f" at {entry['tokens']:,} tokens" * has_several_budgets(summary) + f", {kind}"
        if (baseline := entry["baseline"]) is None:
            yield f"{name} has no gap, since no other arm differs from it in one thing, on the same tokens."
        elif baseline != kind:
            by_tokens, by_time = (_verdict(entry[f"gap_at_equal_{measure}"]) for measure in ("tokens", "time"))
            at_equal_time = "at equal time" + ", in plain PyTorch" * entry["is_plain_pytorch"]
            timed = f", {by_time} {at_equal_time}" if entry["seconds_per_step"] else ""
            yield f"{name} against {baseline}: {by_tokens} at equal tokens{timed}."
        rate, trials = entry["learning_rate"], entry["by_learning_rate"]
        if entry["rate_at_edge"]:
            way = "other" if len(trials) == 1 else "lower" if rate == trials[0]["learning_rate"] else "higher"
            advice = f"Add {way} ones to --learning-rates."
            yield f"{name}: its best learning rate, {rate:g}, is at the edge of the grid. {advice}"
        for trial in trials:
            if trial["diverged"] and trial["learning_rate"] != rate:
                seeds = summary["tuning_seeds"] or summary["seeds"]
                yield f"{name}: {trial['diverged']} of {seeds} seeds diverged at {trial['learning_rate']:g}."
        for seed, cause in entry["diverged"].items():
            yield f"{name}, seed {seed} is left out of the final results. {cause}"


def _arms(summary: Summary) -> Iterator[str]:
    """Returns the settings of each arm whose name does not tell them all."""
    for name, settings in summary["arms"].items():
        shown = [f"{key}={value}" for key, value in settings.items() if value is not None]
        if set(shown) - set(f"hc_kind={name}".split("+")):
            yield f"{name} has {', '.join(shown)}."


def _cautions(summary: Summary) -> Iterator[str]:
    if len(sets := summary["held_out_sets"]) > 1:
        described = "; ".join(f"{name} has {words}" for name, words in sets.items())
        yield f"Losses on different held-out sets cannot be compared, and no gap spans two: {described}."
    if untimed := summary["untimed_runs"]:
        yield f"Times are from {summary['hardware']}. They leave out {untimed} of the runs, which had other hardware."
    if shared := summary["runs_on_shared_hardware"]:
        yield f"{shared} of the runs shared their hardware with others, so they give no time and no gap at equal time."


def _multipliers(summary: Summary) -> Iterator[str]:
    for fit in summary["scaling"]:
        for name, line in fit["kinds"].items():
            if line["baseline"]:
                yield f"{fit['title']}, {name} against {line['baseline']}: {_multiplier(line['compute_multiplier'])}."


def _multiplier(found: Spread | None) -> str:
    if found is None:
        return "no compute multiplier, since their losses do not both fall with compute over a common range"
    words = f"a compute multiplier of {found['mean']:.2f} at a loss of {found['at_loss']:.3f}"
    if not found["interval_95"]:
        return f"{words} (one seed gives no estimate of the noise)"
    low, high = found["interval_95"]
    return f"{words} (95% interval {low:.2f} to {high:.2f}{', within noise' * found['within_noise']})"


def _instabilities(summary: Summary) -> Iterator[str]:
    """Names each arm's largest gain in any run, which the table hides if that run had not the best learning rate."""
    for arm in summary["kinds"]:
        runs = [run for run in summary["runs"] if run["arm"] == arm and peak_gain(run)]
        worst = max(runs, key=lambda run: peak_gain(run) or 0, default=None)
        if worst and (gain := peak_gain(worst) or 0) > LARGE_GAIN:
            yield f"{arm}: its composite gain reached {gain:.3g}, at a learning rate of {worst['learning_rate']:g}."
