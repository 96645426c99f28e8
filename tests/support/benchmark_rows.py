"""Made-up rows in the schemas of the eight benchmarks' datasets. Row i is about the number 100 + i, and says so."""

import json

import datasets
import yaml

from mhc_eval.benchmarks.paper import BENCHMARKS

_NO_DATE = {"day": "", "month": "", "year": ""}


def drop_row(n, number="", spans=(), date=_NO_DATE):
    answer = {"number": number, "spans": list(spans), "date": date}
    return {
        "query_id": str(n),
        "passage": f"Shelf {n} is in St. Ives.",
        "question": f"What is on shelf {n}?",
        "answer": answer,
        "validated_answers": {key: [value] for key, value in answer.items()},
    }


def _drop(n):
    kinds = [{"number": f"{n}.5"}, {"spans": ["St. Ives, Kent", "red jam"]}, {"date": _NO_DATE | {"year": str(n)}}]
    return drop_row(n, **kinds[n % 3])


ROWS = {
    "bbh": lambda n: {"input": f"Is shelf {n} full?", "target": f"Quite {n}"},
    "drop": _drop,
    "gsm8k": lambda n: {"question": f"What is {n} + 1?", "answer": f"Add one.\n#### {n + 1}"},
    "hellaswag": lambda n: {
        "activity_label": "Counting",
        "ctx_a": f"She counts to {n}.",
        "ctx_b": "she",
        "endings": [f"says {n + 1}." if index == n % 4 else f"hums tune {index}." for index in range(4)],
        "label": str(n % 4),
    },
    "math": lambda n: {"problem": f"Halve ${n}$.", "solution": f"It is $\\boxed{{\\frac{{{n}}}{{2}}}}$."},
    "mmlu": lambda n: {"question": f"Which is shelf {n}?", "choices": list("wxyz"), "answer": n % 4},
    "piqa": lambda n: {
        "goal": f"Reach shelf {n}.",
        "sol1": "Use a stool.",
        "sol2": "Use a long ladder.",
        "label": n % 2,
    },
    "triviaqa": lambda n: {"question": f"Who built shelf {n}", "answer": {"aliases": [f"Maker {n}", f"Firm {n}"]}},
}
SCORED = range(100, 103)
EXAMPLES = range(200, 212)


def splits(name):
    scored = {"bbh": "test", "gsm8k": "test", "math": "test", "mmlu": "test"}.get(name, "validation")
    return {
        scored: list(map(ROWS[name], SCORED)),
        "dev" if name == "mmlu" else "train": list(map(ROWS[name], EXAMPLES)),
    }


def in_memory(path, name=None, **_):
    """In place of `datasets.load_dataset`, which takes a quarter of a second for each of 96 subtasks."""
    [benchmark] = [key for key, each in BENCHMARKS.items() if each.dataset == path]
    return datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits(benchmark).items()})


def write_data_dir(folder):
    """The five benchmarks that have no subtasks."""
    configs = {
        "drop": "default",
        "gsm8k": "main",
        "hellaswag": "default",
        "piqa": "default",
        "triviaqa": "rc.nocontext",
    }
    for name, config in configs.items():
        (root := folder / BENCHMARKS[name].dataset).mkdir(parents=True)
        for split, rows in splits(name).items():
            (root / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        files = [{"split": split, "path": f"{split}.jsonl"} for split in splits(name)]
        card = yaml.safe_dump({"configs": [{"config_name": config, "data_files": files}]})
        (root / "README.md").write_text(f"---\n{card}---\n")
    return folder
