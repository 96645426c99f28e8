"""`mhc eval` with real models, on made-up rows."""

import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import datasets
import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig, LlamaConfig

from mhc_cli.main import main
from mhc_eval import TASKS_PATH
from mhc_eval.benchmarks import catalog
from mhc_eval.benchmarks import run as evaluation
from support.benchmark_rows import in_memory
from support.processes import ROOT, run, two_ranks
from support.runs import byte_tokenizer, in_children, snapshot

TASKS = "drop,hellaswag,piqa"


@pytest.fixture
def evaluate(tmp_path, data_dir):
    def command(*arguments, tasks=TASKS, name="out"):
        fixed = "--tasks", tasks, "--data-dir", data_dir, "--output-dir", tmp_path / name
        return ["eval", *map(str, (*arguments, *fixed))]

    def results(*arguments, name="out", **options):
        assert main(command(*arguments, name=name, **options)) == 0
        return json.loads((tmp_path / name / "results.json").read_text())

    results.command = command
    return results


def samples(folder, model=None):
    results = json.loads((folder / "results.json").read_text())["results"]
    tasks = results[Path(model).name] if model else next(iter(results.values()))
    lines = (line for entry in tasks.values() for line in (folder / entry["samples_file"]).read_text().splitlines())
    return list(map(json.loads, lines))


def approximately(rows):
    return [row | {key: pytest.approx(row[key], rel=1e-5) for key in row if key == "loglikelihoods"} for row in rows]


def test_several_models_give_one_marked_table(evaluate, checkpoints, tmp_path, capsys):
    llama = tmp_path / "a|b <c>"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=257, **sizes)).save_pretrained(llama)
    byte_tokenizer().save_pretrained(llama)
    saved = evaluate(checkpoints[0], llama, "--limit", 2, tasks="piqa,hellaswag")

    ours, theirs = saved["results"][Path(checkpoints[0]).name], saved["results"][llama.name]
    for task, shots in (("piqa", 0), ("hellaswag", 10)):
        rows = [row for row in samples(tmp_path / "out", checkpoints[0]) if row["subtask"] == task]
        assert [row["score"] for row in rows] == [row["answer"] == int(row["target"]) for row in rows]
        assert ours[task]["score"] == 50 * sum(row["score"] for row in rows)
        assert [ours[task][key] for key in ("metric", "shots", "samples")] == ["acc_norm", shots, 2]
        assert saved["differences_from_first"][llama.name][task] == theirs[task]["score"] - ours[task]["score"]
    assert [entry["truncated_prompts"] for entry in (*ours.values(), *theirs.values())] == [0, 2, 0, 0]
    assert saved["seeds"]["fewshot"] == 1234
    assert "lm-eval" in saved["versions"]

    table = (tmp_path / "out/results.md").read_text()
    assert capsys.readouterr().out == table
    assert table.count("(limited, local)") == 6
    assert r"a\|b \<c\> |" in table
    assert "| The paper's 27B mHC | 74.7 | 80.5 |" in table
    assert "HellaSwag 2 of 2 prompts cut" in table


@pytest.mark.slow
def test_answers_depend_on_neither_batch_size_nor_backend_nor_processes(evaluate, checkpoints, tmp_path, monkeypatch):
    flags = checkpoints[0], "--max-length", 400  # So that prompts of different lengths are padded, and not all cut.
    evaluate(*flags, "--limit", 3, name="one")
    expected = approximately(samples(tmp_path / "one"))
    evaluate(*flags, "--batch-size", "auto", name="auto")
    statuses, log = in_children(evaluate.command(*flags, "--batch-size", 2, name="two"), environments=two_ranks())
    assert statuses == [0, 0], log
    monkeypatch.setenv("MHC_BACKEND", "reference")
    evaluate(*flags, "--batch-size", 5, name="reference")
    for name in ("auto", "two", "reference"):
        assert samples(tmp_path / name) == expected, name


def test_a_context_shorter_than_a_choice_or_an_answer(evaluate, checkpoints):
    [results] = evaluate(checkpoints[0], "--max-length", 8, tasks="piqa,gsm8k")["results"].values()
    assert [(entry["truncated_prompts"], entry["answer_limit"]) for entry in results.values()] == [(3, None), (3, 4)]
    assert not results["piqa"]["limited"]


def test_an_interrupted_evaluation_goes_on_from_its_finished_tasks(evaluate, checkpoints, tmp_path, monkeypatch):
    score_task, started = evaluation.score_task, []

    def interrupted_once(harness, name, *args):
        started.append(name)
        if len(started) == 2:
            raise KeyboardInterrupt
        return score_task(harness, name, *args)

    expected = evaluate(checkpoints[0], name="unbroken")
    monkeypatch.setattr(evaluation, "score_task", interrupted_once)
    assert main(evaluate.command(checkpoints[0])) == 130
    assert "DROP" in (tmp_path / "out/results.md").read_text()
    assert evaluate(checkpoints[0]) == expected
    assert started == ["drop", "hellaswag", "hellaswag", "piqa"]


def test_a_result_from_other_inputs_is_neither_reused_nor_lost(evaluate, checkpoints, tmp_path, refusal):
    model = shutil.copytree(checkpoints[0], tmp_path / "model")
    evaluate(model, tasks="piqa")
    before, first = snapshot(tmp_path / "out"), samples(tmp_path / "out")
    assert "with another limit. Pass --overwrite" in refusal(*evaluate.command(model, "--limit", 1))
    shutil.copytree(checkpoints[1], model, dirs_exist_ok=True)
    assert "with another model" in refusal(*evaluate.command(model))
    assert snapshot(tmp_path / "out") == before

    evaluate(model, "--overwrite", tasks="piqa")
    assert samples(tmp_path / "out") != first
    assert list(evaluate(checkpoints[0], tasks="piqa")["results"]) == [Path(checkpoints[0]).name, "model"]


def test_an_adapter_scores_as_its_merged_model(evaluate, checkpoints, tmp_path):
    lora = LoraConfig(target_modules=["o_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(checkpoints[0]), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(checkpoints[0], tmp_path / "merged"))
    runs = {
        "by_flag": (checkpoints[0], "--peft", tmp_path / "adapter"),
        "by_name": (tmp_path / "adapter",),
        "merged_out": (tmp_path / "merged",),
        "base": (checkpoints[0],),
    }
    for name, arguments in runs.items():
        evaluate(*arguments, tasks="piqa", name=name)
    expected = approximately(samples(tmp_path / "merged_out"))
    assert samples(tmp_path / "by_flag") == samples(tmp_path / "by_name") == expected != samples(tmp_path / "base")


def test_another_lm_eval_task_and_another_dtype(evaluate, checkpoints):
    [results] = evaluate(checkpoints[0], "--dtype", "bfloat16", "--limit", 1, tasks="gsm8k_cot")["results"].values()
    assert [results["gsm8k_cot"][key] for key in ("metric", "shots", "dtype")] == ["exact_match", 8, "bfloat16"]


def test_refusals(evaluate, checkpoints, tmp_path, refusal):
    model = checkpoints[0]
    assert "The Hub cannot be reached" in (message := refusal("eval", model, "--output-dir", tmp_path / "out"))
    assert "--data-dir" in message
    assert "it lacks the folder cais/mmlu" in refusal(*evaluate.command(model, tasks="piqa,mmlu"))
    assert "it lacks the folder cais/mmlu" in refusal(*evaluate.command(model, tasks="mmlu_anatomy"))
    assert "is not a model folder" in refusal(*evaluate.command(model, tmp_path / "missing"))
    assert "is not an adapter's folder" in refusal(*evaluate.command(model, "--peft", model))
    assert "is not on this machine" in refusal(*evaluate.command(model, "--device", "cuda:99"))
    assert "--batch-size: must be" in refusal(*evaluate.command(model, "--batch-size", 0))
    assert not (tmp_path / "out").exists()
    (tmp_path / "out").mkdir()
    for content, cause in (("{}", "not from mhc"), ('{"format_version": 4}', "Upgrade mhc-transformers")):
        (tmp_path / "out/results.json").write_text(content)
        assert cause in refusal(*evaluate.command(model))


@pytest.mark.slow
def test_the_stock_command_runs_our_checkpoint_and_group_and_agrees(evaluate, checkpoints, data_dir, tmp_path):
    model_args = f"pretrained={checkpoints[0]},trust_remote_code=True,dtype=float32,max_length=400"
    run(
        *(sys.executable, "-m", "lm_eval", "--model", "hf", "--model_args", model_args, "--device", "cpu"),
        *("--include_path", TASKS_PATH, "--tasks", "mhc_drop,mhc_hellaswag,piqa"),
        *("--log_samples", "--output_path", tmp_path / "stock"),
        cwd=data_dir,
    )
    [ours] = evaluate(checkpoints[0], "--max-length", 400)["results"].values()
    [stock] = (json.loads(path.read_text())["results"] for path in (tmp_path / "stock").rglob("results*.json"))
    for task, entry in ours.items():
        assert entry["score"] == pytest.approx(100 * stock[task][f"{entry['metric']},none"])
        [path] = (tmp_path / "stock").rglob(f"samples_{task}*.jsonl")
        own = [row for row in samples(tmp_path / "out") if row["subtask"] == task]
        for row, theirs in zip(own, map(json.loads, path.read_text().splitlines()), strict=True):
            assert row["prompt"] == theirs["arguments"]["gen_args_0"]["arg_0"]
            if "response" in row:
                assert row["response"] == theirs["resps"][0][0]
            else:
                assert row["loglikelihoods"] == pytest.approx([float(each[0][0]) for each in theirs["resps"]], rel=1e-5)


def test_results_of_format_1_are_kept_beside_new_ones(evaluate, checkpoints, tmp_path):
    shutil.copytree(ROOT / "tests/data/results_format_1", tmp_path / "out")
    earlier = json.loads((tmp_path / "out/results.json").read_text())["results"]
    assert evaluate(checkpoints[0], tasks="piqa")["results"]["model"] == earlier["model"]
    assert f"| model | {earlier['model']['piqa']['score']:.1f} ±" in (tmp_path / "out/results.md").read_text()


def test_a_saved_generation_config_changes_no_answer(evaluate, checkpoints, tmp_path, capsys):
    model = shutil.copytree(checkpoints[0], tmp_path / "model")
    GenerationConfig(repetition_penalty=9.0, max_new_tokens=2, do_sample=True, top_k=1).save_pretrained(model)
    texts = []
    for name, folder in {"plain": checkpoints[0], "saved": model}.items():
        evaluate(folder, "--limit", 1, tasks="drop", name=name)
        capsys.readouterr()
        assert main(["generate", str(folder), "--prompt", "We", "--max-new-tokens", "9", "--seed", "0"]) == 0
        texts.append(capsys.readouterr().out)
    assert samples(tmp_path / "saved") == samples(tmp_path / "plain")
    assert texts[0] == texts[1]


def test_a_score_of_the_first_scorer_is_kept_apart_with_its_samples(evaluate, checkpoints, tmp_path):
    stored = evaluate(checkpoints[0], "--limit", 1, tasks="triviaqa,piqa") | {"format_version": 1}
    first, second = (Path(each).name for each in checkpoints)
    (old_samples := tmp_path / "out" / stored["results"][first]["triviaqa"]["samples_file"]).write_text("old")
    (tmp_path / "out/results.json").write_text(json.dumps(stored))
    (tmp_path / "out/.mhc-files.json").unlink()
    both = evaluate(*checkpoints, "--limit", 1, tasks="triviaqa,piqa")
    assert both["results"][first]["piqa"] == stored["results"][first]["piqa"]
    assert both["not_comparable"] == {first: {"triviaqa": stored["results"][first]["triviaqa"]}}
    assert set(both["differences_from_first"][second]) == {"piqa", "triviaqa"}  # It has been scored anew.
    assert old_samples.read_text() == "old"
    assert f"not comparable with the table: {first}, TriviaQA" in (tmp_path / "out/results.md").read_text()
    assert evaluate(*checkpoints, "--limit", 1, tasks="triviaqa,piqa") == both


def test_a_chat_model_is_scored_through_its_template(evaluate, checkpoints, tmp_path, refusal):
    model = shutil.copytree(checkpoints[0], tmp_path / "model")
    assert "has no chat template" in refusal(*evaluate.command(model, "--apply-chat-template"))
    (model / "chat_template.jinja").write_text(
        "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}"
    )
    evaluate(model, "--apply-chat-template", "--limit", 1, tasks="piqa,gsm8k")
    assert [row["prompt"].count("<user>") for row in samples(tmp_path / "out")] == [1, 9]
    assert "(limited, local, chat)" in (tmp_path / "out/results.md").read_text()
    assert "another chat template" in refusal(*evaluate.command(model, "--limit", 1, tasks="piqa"))


def test_math_is_refused_where_its_scorer_would_fail_in_silence(checkpoints, tmp_path, refusal, monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", in_memory)
    monkeypatch.delattr("signal.SIGALRM")
    message = refusal("eval", checkpoints[0], "--tasks", "drop,math", "--output-dir", tmp_path)
    assert "math's scorer needs SIGALRM" in message


def test_a_score_is_not_kept_for_other_rows_from_the_hub(checkpoints, data_dir, tmp_path, refusal, monkeypatch):
    load_dataset, rows = datasets.load_dataset, [0, 1]

    def from_the_hub(path, name=None, **options):
        splits = load_dataset(str(data_dir / path), name, **options)
        return datasets.DatasetDict({key: split.select(rows) for key, split in splits.items()})

    monkeypatch.setattr(datasets, "load_dataset", from_the_hub)
    monkeypatch.setattr(catalog.HfApi, "dataset_info", probe := mock.Mock(side_effect=OSError))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 77)
    command = ["eval", checkpoints[0], "--tasks", "piqa", "--output-dir", str(tmp_path)]
    assert main(command) == main(command) == 0
    assert probe.call_args.kwargs["timeout"] == 77
    rows[1] = 2
    assert "with another data" in refusal(*command)
