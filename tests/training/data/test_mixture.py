"""`--data-weights`, `--eval-data` and `--document-masking`."""

import itertools
from collections import Counter
from functools import partial
from signal import SIGTERM

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_training.config.plan import make_plan
from mhc_training.data.sequences import collate_documents
from mhc_training.loop.preparation import prepare_data
from mhc_training.loop.trainer import RecipeTrainer
from modeling_mhc import add_hyper_connections
from support.faults import signal_at
from support.processes import two_ranks
from support.runs import byte_tokenizer, in_children, rows, sentences, train, train_command, write_json_lines
from support.small_models import assert_same, stirred_model
from support.stock_models import saved, stock


@pytest.fixture
def two_sources(tmp_path):
    """The first is in small letters, and the second, a quarter of its size and in shards, in capitals."""
    byte_tokenizer().save_pretrained(tmp_path / "bytes")
    small = write_json_lines(tmp_path / "small.jsonl", [each.lower() for each in sentences(400)])
    large = write_json_lines(tmp_path / "capitals.jsonl", [each.upper() for each in sentences(100)])
    flags = "--tokenizer", tmp_path / "bytes", "--output-dir", tmp_path / "shards"
    assert main(["tokenize", *map(str, (large, *flags))]) == 0
    return [str(small), str(tmp_path / "shards")]


def data_of(tmp_path, **settings):
    return prepare_data(make_plan({"sequence_length": 16} | settings, tmp_path / "run"), None)


def share_in_capitals(items):
    texts = [byte_tokenizer().decode(item["input_ids"], skip_special_tokens=True) for item in items]
    return Counter(map(str.isupper, texts))[True] / len(texts)


@pytest.mark.parametrize(("weights", "share"), [("1,3", 0.75), ([0.5, 0.5], 0.5), (None, 0.2)])
def test_training_and_held_out_text_are_in_the_mixtures_proportions(tmp_path, two_sources, weights, share):
    data = data_of(tmp_path, data=two_sources, data_weights=weights)
    assert share_in_capitals(data.for_training(40, seed=0)) == pytest.approx(share, abs=1 / 40)
    assert share_in_capitals(data.held_out()) == pytest.approx(share, abs=1 / len(data.held_out()))


def test_a_few_held_out_sequences_span_them_all(tmp_path, two_sources):
    data = data_of(tmp_path, data=two_sources[1])
    every = [tokens.tolist() for tokens in data.held_out().sequences]
    assert [tokens.tolist() for tokens in data.held_out(2).sequences] == [every[0], every[len(every) // 2]]


def test_a_mixture_is_the_same_on_two_processes_and_across_a_stop(tmp_path, two_sources, refusal, capsys):
    torch.manual_seed(2)
    start = saved(stirred_model(vocab_size=290), tmp_path / "start")
    settings = {"data": two_sources, "data_weights": [3, 1], "model": str(start), "logging_steps": 1}
    alone = train(tmp_path, "alone", "--document-masking", **settings)
    count = len(data_of(tmp_path, data=two_sources[1]).parts[0].rows)
    assert (
        f"25.0% from {two_sources[1]}: {16 * count:,} to train on ({6 / count:.3g} passes)" in capsys.readouterr().err
    )

    command = [*train_command(tmp_path, **settings), "--resume", "--document-masking"]
    # Each optimizer step calls training_step twice.
    terminate = partial(signal_at, SIGTERM, "transformers.Trainer.training_step", call=3)
    for _ in range(2):
        statuses, log = in_children(command, None, terminate, environments=two_ranks())
        assert statuses == [128 + SIGTERM] * 2, log
    assert "data_weights is not what the run began with" in refusal(*command, "--data-weights", "1,1")
    assert main([*command, "--data-weights", "6,2"]) == 0
    losses = [[row["loss"] for row in rows(run)] for run in (tmp_path / "run", alone)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_the_users_held_out_set_is_scored_and_all_their_data_is_trained_on(tmp_path, two_sources, refusal):
    own = write_json_lines(tmp_path / "own.jsonl", ["z" * 35])
    data = data_of(tmp_path, data=two_sources[1], eval_data=str(own))
    assert data.rows == sum(len(each) + 1 for each in sentences(100)) // 16

    run = train(tmp_path, data=two_sources[1], eval_data=str(write_json_lines(own, ["z" * 16])), max_steps=2)
    ids = data.held_out()[0]["input_ids"][None]
    assert byte_tokenizer().decode(ids[0]) == "z" * 16
    loss = AutoModelForCausalLM.from_pretrained(run)(ids, labels=ids).loss
    assert rows(run)[-1]["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    write_json_lines(own, ["y" * 40])
    assert "eval_data is not what the run began with" in refusal("train", "--output-dir", run, "--resume")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-weights 1", "has 1 weights, for 2 different --data"),
        ("--data-weights 1,0", "numbers above 0"),
        ("--data-weights 1,nan", "numbers above 0"),
        ("--data-weights=1,-2", "numbers above 0"),
        ("--eval-data {folder}/capitals.jsonl", "is identical to the training data"),
        ("--eval-data {folder}/none.jsonl", "none.jsonl does not exist"),
        ("--eval-data {folder}/small.jsonl --eval-strategy no", "eval_data would have no effect"),
        ("--sequence-length 256", "shards is too short to hold a whole sequence out"),
        ("--document-masking --use-cache", "needs use_cache to be false"),
        ("--document-masking --attn-implementation flash_attention_2", "per-device batches of 1"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, two_sources, refusal, flags, message):
    assert message in refusal(*train_command(tmp_path, data=two_sources), *flags.format(folder=tmp_path).split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("opening", [[], [1], [0]], ids=["no BOS", "BOS", "BOS is EOS"])
@pytest.mark.parametrize("family", ["ours", "llama", "qwen3_moe"])
def test_a_packed_document_gets_the_logits_that_it_gets_alone(family, opening):
    model = stirred_model() if family == "ours" else add_hyper_connections(stock(family))
    packed = [[[5, 6, 0], [*opening, 7, 0], [*opening, 8, 9]], [[0], [*opening, 3, 4, 5, 6, 0], [*opening, 2]]]
    examples = [{"input_ids": torch.tensor([*itertools.chain(*documents)])} for documents in packed]
    together = model.eval()(**collate_documents(examples, end=0, opening=opening), use_cache=False).logits
    for logits, documents in zip(together, packed, strict=True):
        assert_same(logits, torch.cat([model(torch.tensor([ids])).logits[0] for ids in documents]))


def test_a_masked_run_trains_and_evaluates_on_documents_alone(tmp_path, monkeypatch, refusal):
    start, batches, step = saved(stirred_model(vocab_size=290), tmp_path / "start"), [], RecipeTrainer.training_step
    monkeypatch.setattr(RecipeTrainer, "training_step", lambda *args: batches.append(args[2]) or step(*args))
    settings = {"model": str(start), "sequence_length": 64, "global_batch_size": 1, "max_steps": 1}
    run = train(tmp_path, "run", "--document-masking", "--eval-on-start", **settings)
    model = AutoModelForCausalLM.from_pretrained(start)

    def loss_alone(ids):
        ends = [int(place) + 1 for place in (ids[:-1] == 0).nonzero()]
        assert ends
        logits = torch.cat([model(part[None]).logits[0] for part in ids.tensor_split(ends)])
        return torch.nn.functional.cross_entropy(logits[:-1], ids[1:]).item()

    held_out = data_of(tmp_path, data=str(tmp_path / "corpus.jsonl"), **settings).held_out()
    expected = sum(loss_alone(item["input_ids"]) for item in held_out) / len(held_out)
    assert rows(run)[0]["eval_loss"] == pytest.approx(expected, rel=1e-6)
    assert rows(run)[1]["loss"] == pytest.approx(loss_alone(batches[0]["input_ids"][0]), rel=1e-6)
    assert "document_masking" in refusal("train", "--output-dir", run, "--resume", "--document_masking", "false")
