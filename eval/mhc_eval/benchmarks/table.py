"""The results as one Markdown table, with what a reader must know beside it."""

import re

from . import paper
from .scoring import Entry
from .text import TEXT

Entries = dict[str, dict[str, Entry]]  # By model, then by task.


def caveat(entry: Entry) -> str:
    """Why this score is not the benchmark's, or "" if it is."""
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


def differences(entries: Entries) -> dict[str, dict[str, float]]:
    """Each later model's score minus the first one's, where both answered the same questions."""
    first, *_ = *entries.values(), {}
    return {
        model: {
            task: entry["score"] - first[task]["score"]
            for task, entry in tasks.items()
            if _alike(entry, first.get(task))
        }
        for model, tasks in list(entries.items())[1:]
    }


def _alike(entry: Entry, other: Entry | None) -> bool:
    if other is None or None in (entry["score"], other["score"]):
        return False
    return bool(entry["samples"] == other["samples"] and entry["inputs"]["data"] == other["inputs"]["data"])


def render(entries: Entries, not_comparable: Entries) -> str:
    columns = {task: entry for tasks in entries.values() for task, entry in tasks.items()}
    order = [
        *(task for task in paper.BENCHMARKS if task in columns),
        *(task for task in columns if task not in paper.BENCHMARKS),
    ]
    rows = [
        ["Model", *map(_title, order)],
        ["---", *["---:"] * len(order)],
        ["Metric", *(_escape(columns[task]["metric"].replace("_", " ")) for task in order)],
        ["Shots", *(str(columns[task]["shots"]) if columns[task]["shots"] is not None else "mixed" for task in order)],
    ]
    gaps = differences(entries)
    for model, tasks in entries.items():
        rows.append([_label(model, tasks), *(describe(tasks[task]) if task in tasks else "" for task in order)])
        if gap := gaps.get(model):
            cells = {task: _marked(f"{gap[task]:+.{_digits(tasks[task])}f}", tasks[task]) for task in gap}
            rows.append(["Difference from the first", *(cells.get(task, "") for task in order)])
    has_benchmarks = any(task in paper.BENCHMARKS for task in order)
    for model, scores in paper.SCORES.items() if has_benchmarks else ():
        rows.append([f"The paper's {model}", *(str(scores.get(task, "")) for task in order)])

    notes = ["± is one standard error."]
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
        kept = "; ".join(f"{_title(task)} {describe(entry)}" for task, entry in tasks.items())
        notes.append(f"Scored in another way, and not comparable with the table: {_label(model, tasks)}, {kept}.")
    notes += [f"{_label(model, tasks)}: {_details(tasks)}." for model, tasks in entries.items()]
    table = ["| " + " | ".join(row) + " |" for row in rows]
    return "\n".join([*table, "", *(f"- {note}" for note in notes)]) + "\n"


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
    """An underscore between letters is plain text already."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(text.split()))
