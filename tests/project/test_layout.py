"""The rules of CONTRIBUTING.md that import-linter cannot see."""

import ast
import re

from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel, Trainer, TrainingArguments

from support.processes import ROOT

PACKAGES = [path.parent for path in ROOT.glob("[!.]*/**/py.typed")]
SOURCES = [path for package in PACKAGES for path in package.rglob("*.py")]


def names_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute | ast.FunctionDef):
            yield node.attr if isinstance(node, ast.Attribute) else node.name
        elif isinstance(node, ast.ImportFrom):
            yield from (alias.name for alias in node.names)


def test_transformers_private_names_are_in_one_file():
    theirs = {
        name
        for cls in (PreTrainedModel, PreTrainedConfig, Trainer, TrainingArguments, Accelerator)
        for name in dir(cls)
    }
    private = {name for name in theirs - set(dir(nn.Module)) if re.match("_[a-zA-Z]", name)} | {"_old_forward"}
    assert [path.name for path in SOURCES if private.intersection(names_in(path))] == ["hf_compat.py"]


def test_nothing_changes_the_working_directory():
    assert [path for path in SOURCES if "chdir" in names_in(path)] == []


def test_the_docs_map_has_every_folder_and_nothing_that_is_gone():
    text = (ROOT / "CONTRIBUTING.md").read_text().partition("## The map")[2].split("```")[1].removeprefix("text")
    named, parents = set(), {-4: ROOT}
    for indent, names in re.findall(r"^( *)(\S+(?: \S+)*)", text, re.MULTILINE):
        paths = [parents[len(indent) - 4] / name for name in names.split()]
        parents[len(indent)] = paths[0]
        named.update(paths)
    assert [path for path in named if not path.exists()] == []
    assert {path.parent for path in SOURCES} <= named
