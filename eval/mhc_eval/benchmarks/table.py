"""The results as one Markdown table, with what a reader must know beside it."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from . import paper
from .scoring import Entry
from .text import TEXT

Entries = dict[str, dict[str, Entry]]  # By model, then by task.


class _Column(NamedTuple):
    task: str
    title: str
    entries: dict[str, Entry]  # Each model's result. All of them were scored with the same settings.

    @property
    def first(self) -> Entry:
        return next(iter(self.entries.values()))


def caveat(entry: Entry) -> str:
    """Returns why this score is not the official benchmark's, or "" if it is."""
    return ", ".join(mark for mark in ("limited", "local", "chat") if entry.get(mark))


def describe(entry: Entry) -> str:
    digits = _digits(entry)
    score = "n/a" if entry["score"] is None else f"{entry['score']:.{digits}f}"
    stderr = "" if entry["stderr"] is None else f" ± {entry['stderr']:.{digits}f}"
    return _marked(score + stderr, entry)


def _digits(entry: Entry) -> int:
    return 1 if entry["in_percent"] else 3


def _marked(text: str, entry: Entry) -> str:
    return f"{text} ({caveat(entry)})" if caveat(entry) else text


def _what_differs(entry: Entry, other: Entry) -> list[str]:
    """Lists what keeps two scores of one task from being compared. A model's own dtype or context is no such thing."""
    given, others = entry["inputs"], other["inputs"]
    checks = {
        "data": given["data"] != others["data"],
        "number of samples": entry["samples"] != other["samples"],
        "metric": entry["metric"] != other["metric"],
        "shots": entry["shots"] != other["shots"],
        "use of a chat template": bool(entry.get("chat")) != bool(other.get("chat")),
        "version of lm-eval": given["lm_eval"] != others["lm_eval"],
        "dtype": given["dtype"] != others["dtype"] and entry["dtype"] != other["dtype"],
        "context": given["max_length"] != others["max_length"] and entry["context"] != other["context"],
    }
    return [name for name, differs in checks.items() if differs]


def _columns(entries: Entries) -> list[_Column]:
    """Returns the table's columns. A task gets another one for scores that cannot be compared with its first."""
    tasks = dict.fromkeys(task for own in entries.values() for task in own)
    order = [
        *(task for task in paper.BENCHMARKS if task in tasks),
        *(task for task in tasks if task not in paper.BENCHMARKS),
    ]
    columns: list[_Column] = []
    for task in order:
        groups: list[dict[str, Entry]] = []
        for model, entry in ((model, own[task]) for model, own in entries.items() if task in own):
            alike = (group for group in groups if not any(_what_differs(entry, each) for each in group.values()))
            if (group := next(alike, None)) is None:
                groups.append(group := {})
            group[model] = entry
        titles = (_title(task) + f" ({number})" * (number > 1) for number in itertools.count(1))
        columns += (_Column(task, title, group) for title, group in zip(titles, groups, strict=False))
    return columns


def differences(entries: Entries) -> dict[str, dict[str, float]]:
    """Returns each later model's score minus the first one's, where both were scored in the same way."""
    first, *later = entries or [""]
    gaps: dict[str, dict[str, float]] = {model: {} for model in later}
    for column in _columns(entries):
        scores = {model: entry["score"] for model, entry in column.entries.items() if entry["score"] is not None}
        for model in scores.keys() - {first} if first in scores else ():
            gaps[model][column.task] = scores[model] - scores[first]
    return gaps


def render(entries: Entries, not_comparable: Entries) -> str:
    columns = _columns(entries)
    rows = [
        ["Model", *(column.title for column in columns)],
        ["---", *["---:"] * len(columns)],
        ["Metric", *(_escape(column.first["metric"].replace("_", " ")) for column in columns)],
        ["Shots", *("mixed" if column.first["shots"] is None else str(column.first["shots"]) for column in columns)],
    ]
    gaps = differences(entries)
    for model, tasks in entries.items():
        own = [column.task if model in column.entries else None for column in columns]
        rows.append([_label(model, tasks), *(describe(tasks[task]) if task else "" for task in own)])
        if gap := gaps.get(model):
            cells = {task: _marked(f"{gap[task]:+.{_digits(tasks[task])}f}", tasks[task]) for task in gap}
            rows.append(["Difference from the first", *(cells.get(task or "", "") for task in own)])
    has_benchmarks = any(column.task in paper.BENCHMARKS for column in columns)
    for model, scores in paper.SCORES.items() if has_benchmarks else ():
        rows.append([f"The paper's {model}", *(str(scores.get(column.task, "")) for column in columns)])

    notes = ["± is one standard error.", *_notes_on_columns(columns)]
    if has_benchmarks:
        notes.append("The paper's rows are its Table 4, from DeepSeek's own harness, and are not strictly comparable.")
    every = [entry for tasks in entries.values() for entry in tasks.values()]
    if any(entry["limited"] for entry in every):
        notes.append("Limited: only the first samples of each subtask were scored, so this is no benchmark result.")
    if any(entry["local"] for entry in every):
        notes.append("Local: the rows came from a folder, and may not be the whole benchmark.")
    if any(entry.get("chat") for entry in every):
        notes.append("Chat: the prompts went through the model's chat template.")
    for model, tasks in not_comparable.items():
        kept = f"{_label(model, tasks)}, {'; '.join(map(_title, tasks))}"
        notes.append(f"Scored in another way, and not comparable with the table: {kept}. They are in results.json.")
    notes += [f"{_label(model, tasks)}: {_details(tasks)}." for model, tasks in entries.items()]
    table = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([*table, "", *(f"- {note}" for note in notes)]) + "\n"


def _notes_on_columns(columns: list[_Column]) -> Iterator[str]:
    for column in columns:
        if (main := next(each for each in columns if each.task == column.task)) is not column:
            causes = dict.fromkeys(name for each in main.entries.values() for name in _what_differs(column.first, each))
            yield f"{column.title} cannot be compared with {main.title}. They differ in: {', '.join(causes)}."
        if column.task == TEXT and len({entry["tokens"] for entry in column.entries.values()}) > 1:
            yield f"{column.title}: the tokenizers differ, so bits per byte can be compared, and perplexities cannot."


def _details(tasks: dict[str, Entry]) -> str:
    parts = []
    for task, entry in tasks.items():
        if task == TEXT:
            perplexity = _marked(f"{entry['perplexity']:,.2f}", entry)
            parts.append(f"perplexity {perplexity} on the text's {entry['tokens']:,} tokens")
            continue
        part = f"{_title(task)} {entry['truncated_prompts']:,} of {entry['samples']:,} prompts cut"
        parts.append(part + (f" and answers held to {entry['answer_limit']} tokens" if entry["answer_limit"] else ""))
    contexts = " or ".join(sorted({f"{entry['context']:,}" for entry in tasks.values()}))
    return f"with a context of {contexts} tokens, {'; '.join(parts)}"


def _title(task: str) -> str:
    return paper.BENCHMARKS[task].title if task in paper.BENCHMARKS else "Text" if task == TEXT else _escape(task)


def _label(model: str, tasks: dict[str, Entry]) -> str:
    adapters = dict.fromkeys(entry["adapter"] for entry in tasks.values() if entry["adapter"] not in (None, model))
    return _escape(" + ".join([model, *adapters]))


def _escape(text: str) -> str:
    """Escapes Markdown. An underscore between letters is plain text already."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(text.split()))
