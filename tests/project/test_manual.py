"""Follows the README and the walk-through block by block, as a reader would. Training is cut to two steps."""

import re
import shlex
from contextlib import ExitStack

import pytest

from mhc_cli.main import main
from support.processes import ROOT, free_port, run
from support.runs import serving_child, wait_until_listening
from support.stock_models import saved, stock

pytestmark = pytest.mark.slow
SHORTER = {"train": ["--max-steps", "2", "--max-eval-sequences", "4"]}
SHORTER["compare"] = [*SHORTER["train"], "--seeds", "1"]


def commands_in(script):
    """Each `mhc` command's arguments. `make` only says what it would run, so that `make test` does not run itself."""
    for line in script.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "make":
            recipe = run("make", "--dry-run", "--old-file=install", *arguments, cwd=ROOT).stdout
            yield from commands_in("\n".join(re.findall(r"^\.venv/bin/(mhc (?:.*\\\n)*.*)", recipe, re.MULTILINE)))
        else:
            assert program == "mhc", line
            yield arguments


def follow(page, capsys):
    """Gives each block of sample output, with what the code before it really printed."""
    text, printed = (ROOT / page).read_text().replace("8000", str(free_port())), ""
    with ExitStack() as servers:
        for language, block in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL):
            if language == "text":
                yield block, printed
                continue
            printed = ""
            if language == "python":
                exec(block, {})
            else:
                for arguments in commands_in(block):
                    if arguments[0] == "serve":
                        child, log = servers.enter_context(serving_child(arguments, None))
                        wait_until_listening(child, log)
                        printed += log.read_text()
                    else:
                        assert main(arguments + SHORTER.get(arguments[0], [])) == 0, arguments
            printed += "".join(capsys.readouterr())


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.mark.usefixtures("only_built_in_kinds", "quick_reports")
def test_the_readme(tmp_path, capsys):
    saved(stock("llama"), tmp_path / "HuggingFaceTB/SmolLM2-135M")
    saved(stock("deepseek_v4"), tmp_path / "path/to/deepseek-v4")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    list(follow("README.md", capsys))
    assert (tmp_path / "runs/tiny/model.safetensors").is_file()
    assert (tmp_path / "runs/idea/results.csv").is_file()


def test_the_walkthrough(capsys):
    def without_numbers(text):
        return re.sub(r"\d[\d.,e+-]*", "0", text)

    outputs = list(follow("docs/walkthrough.md", capsys))
    assert len(outputs) == 8
    for shown, printed in outputs:
        if start := re.match("The state of our Union|The model says:", shown):  # The rest is the model's own.
            assert len(printed.partition(start[0])[2].strip()) > 20
        else:
            # What two steps have taught a model is not what the page's 200 have.
            for line in (each for each in shown.splitlines() if not each.startswith(("The streams", "H_"))):
                assert without_numbers(line) in without_numbers(printed)
