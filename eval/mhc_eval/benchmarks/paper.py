"""The benchmarks of the mHC paper's Table 4, and its scores (arXiv 2512.24880)."""

from typing import NamedTuple


class Benchmark(NamedTuple):
    title: str
    metric: str  # lm-eval's key: the metric, and the filter that extracts the answer.
    dataset: str
    stock_folder: str  # The task's folder under lm_eval/tasks.
    # The size of the whole benchmark, from lm-eval's task table. TriviaQA's is from a copy of its dataset card, and
    # those of BBH, GSM8K and MMLU agree with published runs.
    samples: int


BENCHMARKS = {
    "bbh": Benchmark("BBH", "exact_match,get-answer", "SaylorTwift/bbh", "bbh/cot_fewshot", 6511),
    "drop": Benchmark("DROP", "f1,none", "EleutherAI/drop", "drop", 9536),
    "gsm8k": Benchmark("GSM8K", "exact_match,strict-match", "openai/gsm8k", "gsm8k", 1319),
    "hellaswag": Benchmark("HellaSwag", "acc_norm,none", "Rowan/hellaswag", "hellaswag", 10042),
    "math": Benchmark("MATH", "math_verify,none", "EleutherAI/hendrycks_math", "minerva_math", 5000),
    "mmlu": Benchmark("MMLU", "acc,none", "cais/mmlu", "mmlu/default", 14042),
    "piqa": Benchmark("PIQA", "acc_norm,none", "baber/piqa", "piqa", 1838),
    "triviaqa": Benchmark("TriviaQA", "exact_match,remove_whitespace", "mandarjoshi/trivia_qa", "triviaqa", 17944),
}

SCORES = {
    model: dict(zip(BENCHMARKS, scores, strict=True))
    for model, scores in {
        "27B baseline": (43.8, 47.0, 46.7, 73.7, 22.0, 59.0, 78.5, 54.3),
        "27B HC": (48.9, 51.6, 53.2, 74.3, 26.4, 63.0, 79.9, 56.3),
        "27B mHC": (51.0, 53.9, 53.8, 74.7, 26.0, 63.4, 80.5, 57.6),
    }.items()
}
