"""A user's own kind: its checks, how it is registered, and the commands."""

import json

import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from mhc_cli.main import main
from mhc_cli.plugins import run_plugins
from mhc_training import lora_config
from modeling_mhc import HyperConnection, MHCDeepseekV3ForCausalLM, add_hyper_connections, check_connection
from support.processes import ranks
from support.runs import assert_same_run, in_children, snapshot, train, train_command
from support.small_models import assert_same, fresh_model, random_ids, stirred_model
from support.stock_models import saved, stock

pytestmark = pytest.mark.usefixtures("only_built_in_kinds")

CODE = '''
import torch
import torch.nn.functional as F
from torch import nn

from modeling_mhc import Connection, register_connection

SHARES = (0.5, 2)


def squash(x):
    return F.silu(x) * SHARES[0]


@register_connection("mine")
class Mine(Connection):
    """Its state grows."""

    def __init__(self, config, index):
        super().__init__(config, index)
        self.gate = nn.Linear(config.hidden_size, 1, bias=False)
        nn.init.zeros_(self.gate.weight)
        self.offset = nn.Parameter(torch.tensor(0.0))

    def read(self, state):
        # A comment.
        return state[0] + squash(self.gate(state[-1]) + self.offset) * sum(state), state

    @staticmethod
    def write(carry, output):
        return carry[0] + output, *carry[1:], output
'''


@pytest.fixture
def plugin(tmp_path):
    def write(*edit, name="mine.py"):
        assert not edit or edit[0] in CODE
        (tmp_path / name).write_text(CODE.replace(*edit) if edit else CODE)
        return str(tmp_path / name)

    return write


def test_it_starts_as_its_constructor_leaves_it_and_keeps_the_other_weights(plugin):
    run_plugins([plugin()])
    check_connection("mine")
    models = [(torch.manual_seed(3), fresh_model(hc_kind=kind))[1] for kind in ("residual", "mine")]
    assert_same(models[1](ids := random_ids()).logits, models[0](ids).logits)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("* sum(state), state", "* sum(state)", r"Mine.read must return a pair, .* got Tensor, and that is no"),
        (
            "* sum(state), state",
            "* sum(state), state, state",
            r"got tuple\(Tensor, tuple, tuple\), and its length is 3",
        ),
        ("* sum(state), state", "* sum(state) is None, state", r"got tuple\(bool, tuple\), and its first item is no"),
        ("* sum(state), state", "* state[0][:, :, None].mean(), state", "later token"),
        ("* sum(state), state", "* sum(state).cumsum(1), state", "different logits with a cache"),
        ("self.gate(state[-1])", "self.gate(state[-1].detach())", "do not match finite differences"),
        (" + self.offset)", ")", "offset no gradient"),
        (
            "self.offset = nn.Parameter(torch.tensor(0.0))",
            "self.register_buffer('offset', torch.randn(1), persistent=False)",
            "different logits after a save and load",
        ),
        ("carry[0] + output, *carry[1:], output", "carry[0] + output", "Mine.write must return a tuple"),
        ("*carry[1:], output", "output.sum(1)", r"Mine.write must return tensors \[batch, seq"),
        (
            "    @staticmethod\n    def write(carry, output):\n",
            "    def write(self, carry, output):\n        output = output * (1 + self.offset)\n",
            "parameter in `write`",
        ),
    ],
)
def test_the_check_names_each_fault(plugin, old, new, message):
    run_plugins([plugin(old, new)])
    with pytest.raises(ValueError, match=message):
        check_connection("mine")


def test_a_wrong_shape_is_named_before_any_run_begins(plugin, refusal, tmp_path):
    wrong = plugin(
        "return state[0] + squash(self.gate(state[-1]) + self.offset) * sum(state)", "return state[0][..., :5]"
    )
    message = refusal("compare", "--plugin", wrong, "--kinds", "mhc,mine", "--output-dir", tmp_path / "study")
    assert "Mine.read must return an input [batch, seq, C], here [2, 3, 128]; got [2, 3, 5]" in message
    assert not (tmp_path / "study").exists()


@pytest.mark.usefixtures("quick_reports")
def test_commands_refuse_edited_maths_and_accept_an_edited_comment(plugin, tmp_path, refusal, only_built_in_kinds):
    run = train(tmp_path, "run", "--plugin", plugin(), hc_kind="mine", max_steps=2)
    inspect = ["inspect", str(run), "--max-tokens", "16", "--output-dir", str(tmp_path / "o")]
    for command in (inspect, ["train", "--output-dir", str(run), "--resume", "--max-steps", "3"]):
        only_built_in_kinds()
        before = snapshot(run)
        assert "pass that file to a command as --plugin" in refusal(*command)
        assert "gives other results in read." in refusal(*command, "--plugin", plugin("F.silu(x)", "F.gelu(x)"))
        assert snapshot(run) == before
        assert main([*command, "--plugin", plugin("A comment.", "Another.")]) == 0


def test_a_resume_with_another_setting_names_the_setting(plugin, tmp_path, refusal):
    run = train(tmp_path, "run", "--plugin", plugin(), hc_kind="mine", max_steps=1)
    message = refusal("train", "--output-dir", run, "--resume", "--num-hidden-layers", "2")
    assert "the run has num_hidden_layers = 3, not 2" in message


@pytest.mark.usefixtures("quick_reports")
def test_a_finished_study_takes_more_seeds_only_of_the_same_class(plugin, tmp_path, refusal):
    settings = train_command(tmp_path, max_steps=2, warmup_steps=1)[1:3]
    compare = ["compare", *settings, "--kinds", "residual,mine", "--output-dir", str(tmp_path / "study")]
    assert main([*compare, "--seeds", "1", "--plugin", plugin()]) == 0
    assert "other results in read." in refusal(*compare, "--seeds", "2", "--plugin", plugin("(0.5, 2)", "(0.6, 2)"))
    assert not list(tmp_path.glob("study/runs/*seed1"))
    assert main([*compare, "--seeds", "2", "--plugin", plugin("squash", "shrink")]) == 0


def test_a_model_loads_only_once_its_class_is_registered(plugin, tmp_path, only_built_in_kinds):
    run_plugins([plugin()])
    model, ids = stirred_model(hc_kind="mine"), random_ids()
    model.save_pretrained(folder := tmp_path / "model")
    only_built_in_kinds()
    for loader in (AutoConfig, AutoModelForCausalLM, MHCDeepseekV3ForCausalLM):
        for trust in (None, False, True):
            with pytest.raises(ValueError, match="connection, 'mine', whose class is not registered") as refused:
                loader.from_pretrained(folder, trust_remote_code=trust)
            assert "trust_remote_code" not in str(refused.value)
    run_plugins([plugin()])
    assert_same(AutoModelForCausalLM.from_pretrained(folder)(ids).logits, model(ids).logits)


def test_a_model_is_saved_with_the_class_that_built_it(plugin, tmp_path):
    """In a notebook, the cell that defines the class may have been edited and run again since."""
    run_plugins([plugin()])
    model, ids = stirred_model(hc_kind="mine"), random_ids()
    run_plugins([plugin("F.silu(x)", "F.gelu(x)")])
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="not the one that this model was saved with"):
        AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    run_plugins([plugin()])
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(ids).logits, model(ids).logits)


def test_a_connection_that_was_replaced_by_hand_is_not_saved(tmp_path):
    model = fresh_model(hc_kind="residual")
    model.model.layers[1].ffn_hc = HyperConnection(32, 3)
    with pytest.raises(ValueError, match=r"layers.1 has a HyperConnection.*@register_connection"):
        model.save_pretrained(tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_an_upgrade_to_it_with_lora(plugin, tmp_path):
    run_plugins([plugin()])
    model, ids = stock("llama"), random_ids()
    expected = model(ids).logits
    assert (
        main(["upgrade", str(saved(model, tmp_path / "a")), "--hc-kind", "mine", "--output-dir", str(tmp_path / "b")])
        == 0
    )
    assert_same(AutoModelForCausalLM.from_pretrained(tmp_path / "b")(ids).logits, expected)
    adapted = get_peft_model(model := add_hyper_connections(model, hc_kind="mine"), lora_config(model))
    assert_same(adapted(ids).logits, expected)
    adapted(ids, labels=ids).loss.backward()
    assert model.model.layers[1].attn_hc.modules_to_save["default"].gate.weight.grad.any()
    assert_same(adapted.eval()(ids, adapter_names=["default", "__base__"]).logits, expected)


@pytest.mark.slow
def test_in_a_pipeline_with_fsdp2_and_checkpointing(plugin, tmp_path):
    settings = {
        "hc_kind": "mine",
        "num_hidden_layers": 4,
        "global_batch_size": 16,
        "max_steps": 2,
        "adam_epsilon": 1e-6,
    }
    flags = ["--plugin", plugin(), "--activation-checkpointing"]
    split = [*train_command(tmp_path, **settings), *flags, "--fsdp", "--pipeline-parallel-size", "2"]
    statuses, log = in_children(split, environments=ranks(4))
    assert not any(statuses), log
    assert_same_run(tmp_path / "run", train(tmp_path, "alone", *flags, **settings), inert=[])
    assert json.loads((tmp_path / "run/config.json").read_text())["mhc_connection"].keys() == {"name", "probe"}


def test_fine_tuning_checks_the_class_of_its_model_and_so_does_the_adapter(plugin, tmp_path, refusal):
    base = train(tmp_path, "base", "--plugin", plugin(), hc_kind="mine", max_steps=1)
    adapter = train(tmp_path, "adapter", "--model", base, "--lora", max_steps=1)
    generate = ["generate", str(adapter), "--prompt", "In", "--max-new-tokens", "2"]
    assert main(generate) == 0
    for command in (generate, [*train_command(tmp_path, "tuned"), "--model", base]):
        assert "other results in read." in refusal(*command, "--plugin", plugin("F.silu(x)", "F.gelu(x)"))
