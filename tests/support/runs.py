"""Whole runs of a very small model on a made-up corpus, in this process or in children."""

import json
import multiprocessing.connection
import os
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file

from mhc_cli.main import main
from mhc_training.data.tokenizer import bpe_tokenizer, train_bpe
from support.small_models import SIZES

_CHILDREN = multiprocessing.get_context("forkserver")
_CHILDREN.set_forkserver_preload(["support.warm_server", "support.runs"])


def byte_tokenizer():
    return bpe_tokenizer(train_bpe(["a"], characters=1, vocab_size=257), max_length=256)


def sentences(count, seed=0):
    pick = random.Random(seed).choice
    subjects, states = ("union", "nation", "economy", "people"), ("strong", "free", "at peace", "growing")
    return [f"In {1800 + index} the {pick(subjects)} is {pick(states)} and {pick(states)}." for index in range(count)]


def write_json_lines(path, documents):
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    return path


def train_command(folder, name="run", **settings):
    """The arguments of a run in `folder / name`. A setting of None is left out."""
    data = folder / "corpus.jsonl"
    if not data.exists():
        write_json_lines(data, sentences(100))
    defaults = {key: value for key, value in SIZES.items() if value is not None} | {
        "data": str(data),
        "vocab_size": 290,
        "sequence_length": 16,
        "global_batch_size": 4,
        "max_steps": 6,
        "warmup_steps": 2,
        "save_steps": 2,
        "learning_rate": 1e-2,
    }
    config = folder / f"{name}.yaml"
    config.write_text(yaml.safe_dump({k: v for k, v in (defaults | settings).items() if v is not None}))
    return ["train", "--config", str(config), "--output-dir", str(folder / name)]


def tuning_command(model, data, output_dir, **settings):
    """The arguments that fine-tune a model by its own recipe. A setting of None or False is left out."""
    settings = {"model": model, "data": data, "output_dir": output_dir, "logging_steps": 1} | settings
    return [
        "train",
        *(
            f"--{key.replace('_', '-')}={value}".removesuffix("=True")
            for key, value in settings.items()
            if value is not None and value is not False
        ),
    ]


def train(folder, name="run", *flags, **settings):
    assert main([*train_command(folder, name, **settings), *map(str, flags)]) == 0
    return folder / name


def rows(run):
    """Without speed and memory, which alone differ from one run to the next."""
    parsed = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if not key.endswith(("_per_second", "_bytes"))} for row in parsed]


def record(run):
    return json.loads((run / "run.json").read_text())


def weights(run):
    return {name: tensor for path in run.glob("*.safetensors") for name, tensor in load_file(path).items()}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _child(argv, prepare, environment, log):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    if prepare:
        prepare()
    sys.exit(main(argv))


def in_children(argv, *preparations, environments=({},)):
    """Runs a command in one child for each environment, and returns their exit statuses and what they printed."""
    with tempfile.NamedTemporaryFile() as log:
        children = [
            _CHILDREN.Process(target=_child, args=(argv, prepare, environment, log.name))
            for prepare, environment in zip(preparations or [None] * len(environments), environments, strict=True)
        ]
        for child in children:
            child.start()
        multiprocessing.connection.wait([child.sentinel for child in children], timeout=180)
        for child in children:
            child.join(timeout=20)  # Once one has ended, the others end too, or hang.
            child.kill()
        return [child.exitcode for child in children], Path(log.name).read_text()


@contextmanager
def serving_child(argv, prepare):
    """A command that runs until it is stopped. Gives the child, and the file of what it prints."""
    with tempfile.NamedTemporaryFile() as log:
        child = _CHILDREN.Process(target=_child, args=(argv, prepare, {}, log.name))
        child.start()
        try:
            yield child, Path(log.name)
        finally:
            child.terminate()
            child.join(timeout=20)
            child.kill()


def wait_until_listening(child, log):
    """Returns the addresses that a `serving_child` listens on."""
    deadline = time.monotonic() + 180
    while child.is_alive() and time.monotonic() < deadline:
        sockets = psutil.Process(child.pid).net_connections()
        if addresses := [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]:
            return addresses
        time.sleep(0.1)
    pytest.fail(log.read_text())


def assert_same_run(actual, expected, inert):
    found, wanted = weights(actual), weights(expected)
    assert wanted
    assert found.keys() == wanted.keys()
    for row, expected_row in zip(rows(actual), rows(expected), strict=True):
        if row["step"]:  # From then on, it measures those very matrices.
            row.pop("gain_backward", None), expected_row.pop("gain_backward", None)
        assert row == pytest.approx(expected_row, rel=1e-5), (row, expected_row)
    for name, tensor in wanted.items():
        if not any(part in name for part in inert):
            tolerance = 0 if name.endswith("correction_bias") else 1e-4
            torch.testing.assert_close(found[name], tensor, rtol=0, atol=tolerance, msg=name)
