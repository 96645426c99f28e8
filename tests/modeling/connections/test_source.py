"""A user's source is saved only on request, and is then run only on request."""

import importlib
import runpy
import shlex
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from modeling_mhc import MHCDeepseekV3ForCausalLM, register_connection
from support.own_kinds import CODE, KEY, WITH_SOURCE, files_holding, write
from support.processes import ROOT, run_python, without
from support.runs import train, train_command
from support.small_models import assert_same, random_ids, stirred_model
from support.stock_models import saved, stock

pytestmark = pytest.mark.usefixtures("only_built_in_kinds")


@pytest.fixture
def model_of(tmp_path):
    """Registers the text as a plugin, and builds a model of that kind."""

    def build(text, *edit, kind="mine"):
        run_plugins([write(tmp_path / "mine.py", text, *edit)])
        torch.manual_seed(0)
        return stirred_model(hc_kind=kind)

    return build


@pytest.fixture
def importing(tmp_path, monkeypatch):
    """Imports a module from `tmp_path`, and forgets it afterwards."""
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "neighbour", "project")]:
        del sys.modules[name]


@pytest.mark.usefixtures("quick_reports")
def test_nothing_of_the_users_file_is_in_what_the_commands_write(tmp_path):
    plugin, out = write(tmp_path / "mine.py", CODE), tmp_path / "out"
    out.mkdir()
    run = train(out, "run", "--plugin", plugin, hc_kind="mine", max_steps=2)
    settings = train_command(out, "settings", max_steps=2, warmup_steps=1)[1:3]
    for command in (
        ["compare", *settings, "--kinds", "residual,mine", "--seeds", 1, "--output-dir", out / "study"],
        ["upgrade", saved(stock("llama"), tmp_path / "stock"), "--hc-kind", "mine", "--output-dir", out / "upgraded"],
        ["inspect", run, "--max-tokens", 16, "--output-dir", out / "report"],
    ):
        assert main(list(map(str, command))) == 0
    assert {"config.json", "run.json", "study.json"} <= set(files_holding('"mine"', out))
    assert files_holding(KEY, out) == files_holding("class Mine", out) == []


@pytest.mark.parametrize("text", [CODE, WITH_SOURCE], ids=["registered", "trusted"])
def test_a_later_helper_and_a_later_constant_give_the_same_logits(model_of, tmp_path, only_built_in_kinds, text):
    ids = random_ids()
    # Earlier releases lost these definitions when they extracted the class from its file.
    for edit in (("GAIN = 3.0", ""), ("def abs(", "def unused(")):
        assert not torch.allclose(model_of(text, *edit)(ids).logits, model_of(text)(ids).logits, atol=0.1)
    model = model_of(text)
    model.save_pretrained(tmp_path / "model")
    only_built_in_kinds()
    if text is CODE:
        run_plugins([str(tmp_path / "mine.py")])
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    assert_same(loaded(ids).logits, model(ids).logits)


def test_a_constant_that_another_file_set_is_noticed(tmp_path, importing, only_built_in_kinds):
    write(tmp_path / "mine.py", WITH_SOURCE)
    importing("mine").GAIN = 2.0
    stirred_model(hc_kind="mine").save_pretrained(tmp_path / "model")
    only_built_in_kinds()
    with pytest.raises(ValueError, match="other results in read"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)


def test_the_file_is_saved_whole_and_as_it_was_imported(model_of, tmp_path):
    model = model_of(WITH_SOURCE)
    write(tmp_path / "mine.py", WITH_SOURCE, "GAIN = 3.0", "GAIN = 4.0")
    model.save_pretrained(tmp_path / "model")
    assert (tmp_path / "model/mhc_connection.py").read_text() == WITH_SOURCE
    assert files_holding(KEY, tmp_path / "model") == ["mhc_connection.py"]


def test_a_constraint_is_saved_with_its_source(model_of, tmp_path, only_built_in_kinds):
    example, ids = (ROOT / "examples/orthogonal.py").read_text(), random_ids()
    model = model_of(example, '("orthogonal")', '("orthogonal", include_source=True)', kind="orthogonal")
    model.save_pretrained(tmp_path / "model")
    only_built_in_kinds()
    loaded = MHCDeepseekV3ForCausalLM.from_pretrained(tmp_path / "model", trust_remote_code=True)
    assert_same(loaded(ids).logits, model(ids).logits)


def test_saved_source_is_never_run_unasked(model_of, tmp_path, refusal, only_built_in_kinds):
    folder = saved(model_of(WITH_SOURCE), tmp_path / "model")
    (folder / "mhc_connection.py").write_text("raise SystemExit('it ran')")
    assert AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).config.model_type == "mhc_deepseek_v3"
    only_built_in_kinds()
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False)
    with pytest.raises(ValueError, match="runs only on request"):
        MHCDeepseekV3ForCausalLM.from_pretrained(folder)
    assert "runs only on request" in refusal("generate", folder, "--prompt", "In")


def test_a_command_names_the_file_to_read_and_pass(tmp_path, refusal, only_built_in_kinds):
    run = train(tmp_path, "run", "--plugin", write(tmp_path / "mine.py", WITH_SOURCE), hc_kind="mine", max_steps=2)
    only_built_in_kinds()
    command = ["generate", str(run), "--prompt", "In", "--max-new-tokens", "2"]
    flags = shlex.split(refusal(*command).partition("and pass ")[2])
    assert flags == ["--plugin", str(run / "mhc_connection.py")]
    assert main([*command, *flags]) == 0
    resume = ["train", "--output-dir", str(run), "--resume", "--max-steps"]
    assert main([*resume, "3", *flags]) == 0
    assert (run / "mhc_connection.py").read_text() == WITH_SOURCE
    assert main([*resume, "4", "--plugin", write(tmp_path / "mine.py", CODE)]) == 0
    assert not (run / "mhc_connection.py").exists()


@pytest.mark.slow
def test_two_models_with_one_name_each_keep_their_source(model_of, tmp_path):
    ids, expected = random_ids(), []
    for name, edit in (("a", ()), ("b", ("GAIN = 3.0", "GAIN = -1.0"))):
        expected.append((model := model_of(WITH_SOURCE, *edit))(ids).logits)
        model.save_pretrained(tmp_path / name / "model")
    code = f"""
import torch
from transformers import AutoModelForCausalLM
models = [AutoModelForCausalLM.from_pretrained(each + "/model", trust_remote_code=True) for each in "aba"]
torch.save([model(torch.tensor({ids.tolist()})).logits for model in models], "logits.pt")
for name, model in zip("ab", models):
    model.save_pretrained(name + "/again")
"""
    run_python(code, cwd=tmp_path)
    assert not torch.allclose(*expected, atol=1e-3)
    assert_same(torch.load(tmp_path / "logits.pt"), [*expected, expected[0]])
    for first in tmp_path.glob("?/model/*"):
        assert (first.parents[1] / "again" / first.name).read_bytes() == first.read_bytes()


@pytest.mark.slow
def test_without_our_package_the_error_says_to_install_it(model_of, tmp_path):
    for name, text in (("plain", CODE), ("with_source", WITH_SOURCE)):
        model_of(text).save_pretrained(tmp_path / name)
    code = """
import transformers
for name in "plain", "with_source":
    try:
        transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True)
    except (ValueError, ImportError) as error:
        print(error)
"""
    plain, with_source = run_python(without("numba", "triton") + code, cwd=tmp_path).stdout.splitlines()
    assert "not registered. With mhc-transformers installed, import the file that registers it" in plain
    assert with_source == "This model has a custom connection, which needs mhc-transformers."


@pytest.mark.parametrize("kind", ["mine", "mhc"])
def test_a_later_save_removes_the_source_of_an_earlier_one(model_of, tmp_path, kind):
    model_of(WITH_SOURCE).save_pretrained(folder := tmp_path / "model")
    model_of(WITH_SOURCE, "GAIN = 3.0", "GAIN = 4.0").save_pretrained(folder)
    assert files_holding("GAIN = 4.0", folder) == ["mhc_connection.py"]
    model_of(CODE, kind=kind).save_pretrained(folder)
    assert files_holding(KEY, folder) == files_holding("from .mhc_connection import", folder) == []


def test_a_file_that_the_user_edited_is_neither_replaced_nor_removed(model_of, tmp_path):
    (model := model_of(WITH_SOURCE)).save_pretrained(folder := tmp_path / "model")
    (folder / "mhc_connection.py").write_text(edited := WITH_SOURCE + "# An idea.\n")
    with pytest.raises(FileExistsError, match="which you wrote or edited"):
        model.save_pretrained(folder)
    model_of(CODE).save_pretrained(folder)
    assert (folder / "mhc_connection.py").read_text() == edited


@pytest.mark.parametrize("way", ["script", "run_path", "notebook"])
def test_a_script_or_a_notebook_is_refused(tmp_path, way):
    def run(text):
        if way == "notebook":
            exec(compile(text, "<cell 1>", "exec"), {"__name__": "__main__"})
        else:
            runpy.run_path(write(tmp_path / "mine.py", text), run_name="__main__" if way == "script" else None)

    with pytest.raises(ValueError, match="cannot save Mine, which is defined in a script or a notebook"):
        run(WITH_SOURCE)
    run(CODE)
    stirred_model(hc_kind="mine").save_pretrained(tmp_path / "model")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model").config.hc_kind == "mine"


def test_a_class_that_its_own_file_does_not_register_is_refused(tmp_path, importing):
    write(tmp_path / "mine.py", CODE, '@register_connection("mine")\n', "")
    with pytest.raises(ValueError, match=r"importing .*mine\.py does not register it"):
        register_connection("mine", include_source=True)(importing("mine").Mine)


@pytest.mark.parametrize(
    ("module", "line", "named"),
    [
        ("mine", "import neighbour", "neighbour"),
        ("mine", "def later():\n    from project.tools import x", "project.tools"),
        ("project.mine", "from . import tools", ".tools"),
        ("project.mine", "from .tools import x", ".tools"),
        ("project.mine", "import json, neighbour", "neighbour"),
    ],
)
def test_a_file_that_needs_another_is_refused(tmp_path, importing, module, line, named):
    for name in ("neighbour.py", "project/__init__.py", "project/tools.py"):
        write(tmp_path / name, "x = 1\n")
    write(tmp_path / f"{module.replace('.', '/')}.py", f"{line}\n{WITH_SOURCE}")
    with pytest.raises(ValueError, match=f"imports {named}, and only the one file is saved"):
        importing(module)


def test_a_folder_that_is_only_named_like_a_package_is_no_obstacle(tmp_path, importing):
    write(tmp_path / "torch/notes.txt", "")
    write(tmp_path / "mine.py", WITH_SOURCE)
    importing("mine")
    stirred_model(hc_kind="mine").save_pretrained(tmp_path / "model")
    assert (tmp_path / "model/mhc_connection.py").read_text() == WITH_SOURCE
