"""The eight tasks: their prompts, their subtasks and their scoring."""

import functools
import re
import shutil

import datasets
import pytest
from lm_eval.api.model import LM
from lm_eval.tasks.drop.utils import get_answers

from mhc_eval.benchmarks import drop
from mhc_eval.benchmarks.catalog import Catalog, resolve_names
from mhc_eval.benchmarks.paper import BENCHMARKS
from mhc_eval.benchmarks.scoring import score_task
from support.benchmark_rows import SCORED, drop_row, in_memory

# Shots, subtasks, and what starts each question of a prompt.
EXPECTED = {
    "bbh": (3, 27, r"^Q: "),
    "drop": (3, 1, r"^Passage: "),
    "gsm8k": (8, 1, r"^Question: "),
    "hellaswag": (10, 1, r"^Counting: "),
    "math": (4, 7, r"^Problem:$"),
    "mmlu": (5, 57, r"^Which is shelf"),
    "piqa": (0, 1, r"^Question: "),
    "triviaqa": (5, 1, r"^Question: "),
}
WRITTEN = {
    "bbh": lambda n: f"Quickly, the shelf is seen. So the answer is Quite {n}.\n\nQ: And the next?",
    "drop": lambda n: [f" {n}.5.", " red jam; St. Ives, Kent", f" {n}"][n % 3] + "\n\nPassage: Another.",
    "gsm8k": lambda n: f" One more.\n#### {n + 1}\n\nQuestion: And 7 + 1?",
    "math": lambda n: f" Halve it.\nFinal Answer: The final answer is ${n / 2}$. I hope it is correct.\n\nProblem:",
    "triviaqa": lambda n: f" firm {n}\nQuestion: Who else?",
}
CHOSEN = {
    "hellaswag": lambda n: f" says {n + 1}.",
    "mmlu": lambda n: " " + "ABCD"[n % 4],
    "piqa": lambda n: [" Use a stool.", " Use a long ladder."][n % 2],
}


class Oracle(LM):
    """Reads the number in the prompt's last question, and answers as if it were `shift` higher."""

    def __init__(self, name, shift):
        super().__init__()
        self.name, self.shift = name, shift

    def _number(self, prompt):
        return int(re.findall(r"\d{3}", prompt)[-1]) + self.shift

    def generate_until(self, requests):
        answers = []
        for prompt, options in (request.args for request in requests):
            answer = WRITTEN[self.name](self._number(prompt))
            answers.append(re.split("|".join(map(re.escape, options["until"])), answer)[0])
        return answers

    def loglikelihood(self, requests):
        pairs = (request.args for request in requests)
        is_right = [choice == CHOSEN[self.name](self._number(prompt)) for prompt, choice in pairs]
        if self.name == "hellaswag" and self.shift:  # No ending has the shifted number.
            is_right = ["hums" in request.args[1] for request in requests]
        return [(-1.0 if right else -50.0, right) for right in is_right]

    def loglikelihood_rolling(self, requests):
        raise NotImplementedError


@pytest.mark.parametrize("name", BENCHMARKS)
def test_shots_subtasks_and_the_scores_of_right_and_wrong_answers(name, monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", in_memory)
    shots, subtasks, question = EXPECTED[name]
    loaded = Catalog(None).load(name)

    entry, samples = score_task(Oracle(name, shift=0), name, loaded, limit=None)
    assert (entry["score"], entry["stderr"], entry["shots"]) == (100, 0, shots)
    assert len({sample["subtask"] for sample in samples}) == entry["subtasks"] == subtasks
    assert len(samples) == entry["samples"] == subtasks * len(SCORED)
    assert {len(re.findall(question, sample["prompt"], re.MULTILINE)) for sample in samples} == {shots + 1}

    entry, wrong = score_task(Oracle(name, shift=7), name, loaded, limit=1)
    assert (entry["score"], entry["samples"]) == (0, subtasks)
    assert wrong[0]["prompt"] == samples[0]["prompt"]


def test_drops_examples_show_their_own_answers(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", in_memory)
    _, samples = score_task(Oracle("drop", 0), "drop", Catalog(None).load("drop"), limit=None)
    examples = [pair for sample in samples for pair in re.findall(r"shelf (\d+)\?\nAnswer: (.*)", sample["prompt"])]
    assert len(examples) == 9
    for n, answer in examples:
        assert answer == [f"{n}.5", "St. Ives, Kent; red jam", n][int(n) % 3]


@pytest.mark.parametrize(
    ("gold", "answer", "f1"),
    [
        ({"number": "2.5"}, " 2.50", 1),
        ({"number": "2.5"}, " 2.5%.", 1),
        ({"number": "2.5"}, " 25", 0),
        ({"number": "25"}, " 2.5.", 0),
        ({"number": "2.5"}, " 2.5 yards", 0.67),
        ({"number": "1234.5"}, " $1,234.5", 1),
        ({"number": "1234"}, " 1,234.", 1),
        ({"spans": ["2.5%"]}, " 25", 0),
        ({"spans": ["2.5%", "3.5%"]}, " 3.5;2.5", 1),
        ({"spans": ["Ann Lee", "Bo"]}, " Ann Lee", 0.5),
        ({"spans": ["Ann Lee", "Bo"]}, " Bo; Ann Lee; Cy", 0.67),
        ({"spans": ["rain; then sun"]}, " rain; then sun", 1),
        ({"spans": ["Bo"]}, "", 0),
    ],
)
def test_drop_scores_by_hand(gold, answer, f1):
    assert drop.score({"answers": get_answers(drop_row(0, **gold))}, [answer]) == {"f1": f1, "em": f1 == 1}


def test_names():
    assert resolve_names(["mhc_paper"]) == list(BENCHMARKS)
    assert resolve_names(["PIQA", "gsm8k_cot", "piqa"]) == ["piqa", "gsm8k_cot"]
    assert len(resolve_names(["mmlu_stem_tasks"])) == 19


@pytest.mark.parametrize(
    ("name", "answer", "score"),
    [
        *(("bbh", f"So the answer is Quite {{}}{end}", 100) for end in (". ", "", ".", ".\nAnd so on.")),
        ("bbh", "So the answer is Quite {}0", 0),
        *(("triviaqa", answer, 100) for answer in (" The Maker {}", " maker-{}.", " Maker, {}\nQuestion:")),
        ("triviaqa", " Maker {}. Or not", 0),
    ],
)
def test_a_right_answer_counts_however_it_ends(monkeypatch, name, answer, score):
    monkeypatch.setattr("datasets.load_dataset", in_memory)
    monkeypatch.setitem(WRITTEN, name, answer.format)
    assert score_task(Oracle(name, 0), name, loaded_task(name), limit=1)[0]["score"] == score


@functools.cache
def loaded_task(name):
    return Catalog(None).load(name)


def test_a_dataset_loads_without_the_other_configs_that_its_card_lists(data_dir, tmp_path):
    card = shutil.copytree(data_dir, tmp_path / "data") / BENCHMARKS["triviaqa"].dataset / "README.md"
    absent = "configs:\n- config_name: rc\n  data_files:\n  - {split: train, path: rc/train-*}\n"
    card.write_text(card.read_text().replace("configs:\n", absent))
    [task] = Catalog(tmp_path / "data").load("triviaqa")["tasks"].values()
    assert len(task.eval_docs) == len(SCORED)


@pytest.mark.parametrize("name", ["math", "minerva_math_algebra"])
def test_math_compares_the_whole_answer(monkeypatch, name):
    golds = {"-3,5": 0, "-3": 0, "-3,1,6": 0, "-3,8": 1, "8,-3": 1}
    rows = [{"problem": "Solve 100.", "solution": f"So $\\boxed{{{gold}}}$."} for gold in golds]
    first = datasets.DatasetDict(dict.fromkeys(["train", "test"], datasets.Dataset.from_list(rows)))
    others = datasets.DatasetDict({split: each.select([0]) for split, each in first.items()})
    monkeypatch.setattr("datasets.load_dataset", lambda name, **_: first if name == "algebra" else others)
    monkeypatch.setitem(WRITTEN, "math", lambda n: "Final Answer: The final answer is $-3,8$. I hope it is correct.")
    entry, samples = score_task(Oracle("math", 0), name, Catalog(None).load(name), limit=None)
    assert [each["score"] for each in samples if each["subtask"] == "minerva_math_algebra"] == list(golds.values())
    assert entry["score"] == pytest.approx(100 * 2 / len(samples))
