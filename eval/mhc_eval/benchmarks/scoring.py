"""Runs one task through lm-eval, and keeps its score and its samples."""

import math
import random
import statistics
from typing import Any

import numpy as np
import torch
from lm_eval.evaluator import evaluate

from .catalog import LoadedTask, lm_eval_name
from .paper import BENCHMARKS

Entry = dict[str, Any]  # One model's result on one task.
Sample = dict[str, Any]

SEEDS = {"python": 0, "numpy": 1234, "torch": 1234, "fewshot": 1234}  # These are the `lm_eval` command's defaults.
# This version is stored with each result. Raise it, with a migration, if a change here would alter a model's score.
PROTOCOL = 2
# These metrics are shown in percent, also for tasks that are not the paper's.
_PERCENT_METRICS = ("acc", "acc_norm", "exact_match", "math_verify")


def score_task(
    harness: Any, name: str, loaded: LoadedTask, limit: int | None, is_chat: bool = False
) -> tuple[Entry, list[Sample]]:
    random.seed(SEEDS["python"])
    np.random.seed(SEEDS["numpy"])
    torch.manual_seed(SEEDS["torch"])
    for task in loaded["tasks"].values():
        task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
        task.set_fewshot_seed(SEEDS["fewshot"])
    harness.cut_prompts, harness.answer_limit, harness.is_chat = set(), None, is_chat
    report = evaluate(harness, loaded, limit=limit, apply_chat_template=is_chat, fewshot_as_multiturn=is_chat)

    metrics = {key: _number(value) for key, value in report["results"][lm_eval_name(name)].items() if "," in key}
    key = BENCHMARKS[name].metric if name in BENCHMARKS else _main_metric(list(metrics))
    metric, _, answer_filter = key.partition(",")
    samples = [
        _sample(subtask, row, metric, was_cut=(subtask, row["doc_id"]) in harness.cut_prompts)
        for subtask, rows in report["samples"].items()
        for row in rows
        if row["filter"] == answer_filter
    ]
    score, stderr = metrics[key], metrics.get(f"{metric}_stderr,{answer_filter}")
    in_percent = name in BENCHMARKS or (metric in _PERCENT_METRICS and score is not None and score <= 1)
    if stderr is None and name in BENCHMARKS and len(samples) > 1:
        # lm-eval gives no pooled standard error when a subtask has a single sample.
        stderr = statistics.stdev(sample["score"] for sample in samples) / math.sqrt(len(samples))
    shots = {task.get_config("num_fewshot") for task in loaded["tasks"].values()}
    entry = {
        "score": 100 * score if in_percent and score is not None else score,
        "stderr": 100 * stderr if in_percent and stderr is not None else stderr,
        "in_percent": in_percent,
        "metric": metric,
        "shots": shots.pop() if len(shots) == 1 else None,
        "samples": len(samples),
        "available_samples": sum(counts["original"] for counts in report["n-samples"].values()),
        "subtasks": len(loaded["tasks"]),
        "truncated_prompts": len(harness.cut_prompts),
        "chat": is_chat,
        "answer_limit": harness.answer_limit,
        "lm_eval": {
            task: {
                "version": report["versions"].get(task),
                **{key: _number(value) for key, value in results.items() if "," in key},
            }
            for task, results in report["results"].items()
        },
    }
    return entry, samples


def _main_metric(keys: list[str]) -> str:
    """Returns a task's first metric, or `math_verify` if it has that. MATH's `exact_match` takes "-3,8" for "-3"."""
    return next((key for key in keys if key.startswith("math_verify,")), keys[0])


def _number(value: Any) -> float | None:
    """Turns lm-eval's "N/A" and NaN into None, which JSON can hold."""
    return float(value) if isinstance(value, int | float | np.number) and math.isfinite(value) else None


def _sample(subtask: str, row: dict[str, Any], metric: str, was_cut: bool) -> Sample:
    prompt, *rest = row["arguments"][0]
    sample = {"subtask": subtask, "id": row["doc_id"], "prompt": prompt, "truncated": was_cut}
    responses = row["filtered_resps"]
    if rest and isinstance(rest[0], str):
        likelihoods = [response[0] for response in responses]
        if any(map(math.isnan, likelihoods)):
            raise FloatingPointError(f"The model's likelihoods on {subtask} are NaN. Try --dtype float32.")
        choices = [choice for _, choice in row["arguments"]]
        # Like lm-eval, this divides by the choice's length in characters, without its leading space.
        lengths = [max(1, len(choice.removeprefix(" "))) if metric == "acc_norm" else 1 for choice in choices]
        chosen = max(range(len(choices)), key=lambda index: likelihoods[index] / lengths[index])
        sample |= {"choices": choices, "loglikelihoods": likelihoods, "answer": chosen}
    else:
        sample |= {"response": row["resps"][0][0], "answer": responses[0]}
    return sample | {"target": row["target"], "score": _number(row.get(metric))}
