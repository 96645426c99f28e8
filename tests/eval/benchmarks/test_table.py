"""The table of several models, from made-up results."""

import pytest

from mhc_eval.benchmarks.table import differences, render


def entry(score, inputs=(), **changes):
    given = {"data": "a", "limit": None, "dtype": "auto", "max_length": None, "lm_eval": "0.4.9", "chat_template": None}
    facts = {"stderr": None, "in_percent": True, "metric": "acc", "shots": 0, "samples": 10, "adapter": None}
    facts |= {"limited": False, "local": False, "chat": False, "context": 256, "dtype": "float32"}
    facts |= {"truncated_prompts": 0, "answer_limit": None}
    return facts | changes | {"score": score, "inputs": given | dict(inputs)}


@pytest.mark.parametrize(
    ("cause", "other"),
    [
        ("data", entry(70, {"data": "b"})),
        ("number of samples", entry(70, {"limit": 5}, samples=5)),
        ("metric", entry(70, metric="acc_norm")),
        ("shots", entry(70, shots=5)),
        ("use of a chat template", entry(70, {"chat_template": "x"}, chat=True)),
        ("version of lm-eval", entry(70, {"lm_eval": "0.5"})),
        ("dtype", entry(70, {"dtype": "bfloat16"}, dtype="bfloat16")),
        ("context", entry(70, {"max_length": 8}, context=8)),
    ],
)
def test_a_score_with_other_settings_has_its_own_column_and_no_difference(cause, other):
    entries = {"a": {"quiz": entry(50)}, "b": {"quiz": other}, "c": {"quiz": entry(60)}}
    assert differences(entries) == {"b": {}, "c": {"quiz": 10}}
    table = render(entries, {})
    for row in (
        "| Model | quiz | quiz (2) |",
        "| a | 50.0 |  |",
        "| b |  | 70.0",
        "| Difference from the first | +10.0 |  |",
    ):
        assert row in table
    assert f"quiz (2) cannot be compared with quiz. They differ in: {cause}." in table


def test_what_belongs_to_a_model_is_compared():
    entries = {
        "a": {"quiz": entry(50, {"chat_template": "x"}, chat=True)},
        "b": {"quiz": entry(70, {"chat_template": "y"}, chat=True, context=4096, dtype="bfloat16")},
    }
    assert differences(entries) == {"b": {"quiz": 20}}


def test_perplexities_of_different_tokenizers_are_not_offered_for_comparison():
    entries = {name: {"text": entry(1.0, perplexity=9.0, tokens=tokens)} for name, tokens in (("a", 100), ("b", 25))}
    assert "perplexities cannot" in render(entries, {})
