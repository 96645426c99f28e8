"""A deferred write and a fused norm change nothing that a hook or wrapper can see."""

from unittest import mock

import pytest
import torch
from accelerate import dispatch_model
from peft import LoraConfig, get_peft_model

from mhc_configuration.kinds import KINDS, Kind
from mhc_kernels.cpu import launch
from modeling_mhc import add_hyper_connections
from modeling_mhc.connections import Connection
from modeling_mhc.hf_compat import enable_checkpointing
from support.kernel_cases import TOLERANCE, relative_error
from support.small_models import assert_same, gradients, random_ids, stirred_model
from support.stock_models import stir, stock

BUILT_IN = ["mhc", "hc", "lite", "identity", "residual", "single_pass", "kronecker", "gated", "depth_attention"]
BUILT_IN += ["embedding_skip"]
MODELS = {
    "deepseek_v3": stirred_model,
    **{name: lambda name=name: stir(add_hyper_connections(stock(name))) for name in ("llama", "gemma3_text")},
}


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]().train()


def unfused(model):
    """Each sublayer on its own, as a hook on every module makes it, in plain PyTorch."""
    model.set_hc_backend("reference")
    return torch.nn.modules.module.register_module_forward_hook(lambda *_: None)


def assert_as_unfused(model, run=None):
    ids, run = random_ids(), run or (lambda ids: gradients(model, ids))
    actual = run(ids)
    with unfused(model):
        assert_same(actual, run(ids))


def steps_of(model):
    """For each step of a forward pass: whether it took in a write, and a norm."""
    with mock.patch.object(launch, "step", wraps=launch.step) as step:
        model(random_ids())
    launched = [inputs for (inputs, _), _ in step.call_args_list]
    return [(inputs.branch_output is not None, inputs.norm_weight is not None) for inputs in launched]


def test_by_default_all_between_two_branches_is_one_step(model):
    assert steps_of(model) == [(False, True)] + [(True, True)] * (2 * len(model.model.layers) - 1)
    assert_as_unfused(model)


@pytest.mark.parametrize("kind", BUILT_IN)
def test_every_kind_matches_float64(kind):
    model, ids = stirred_model(hc_kind=kind, first_k_dense_replace=3).train(), random_ids()
    actual = gradients(model, ids)
    with unfused(model):
        expected = gradients(model.double(), ids)
    for part in ("_hc.", "norm.", "proj.")[kind == "residual" :]:
        got, wanted = (torch.cat([v.flatten() for k, v in each.items() if part in k]) for each in (actual, expected))
        assert relative_error(got, wanted) < TOLERANCE[torch.float32], part


def test_only_what_is_watched_is_left_unfused():
    model = stirred_model()
    hooks = [
        model.model.layers[0].register_forward_hook(lambda *_: None),
        model.model.layers[2].post_attention_layernorm.register_forward_pre_hook(lambda *_: None),
    ]
    assert steps_of(model) == [(False, True), (True, True), (False, True), (True, True), (True, True), (True, False)]
    for hook in hooks:
        hook.remove()
    model(random_ids(), output_hidden_states=True)  # Transformers leaves its hooks on.
    assert steps_of(model) == [(False, True)] + [(True, True)] * 5


@pytest.mark.parametrize("part", ["", "input_layernorm"], ids=["layer", "norm"])
@pytest.mark.parametrize("when", ["before", "after", "backward"])
def test_a_hook_sees_and_edits_what_it_would_unfused(model, part, when):
    module, seen = model.model.layers[1].get_submodule(part), []

    def edit(tensor):
        seen.append(tensor.detach())
        return tensor.flip(-1)

    if when == "before":
        module.register_forward_pre_hook(lambda _, args: (edit(args[0]),))
    elif when == "after":
        module.register_forward_hook(lambda _, args, output: edit(output))
    else:
        module.register_full_backward_pre_hook(lambda _, grads: (edit(grads[0]),))
    assert_as_unfused(model)
    assert seen[0].ndim == (3 if part else 4)
    assert_same(*seen)


def test_a_norm_with_a_forward_of_its_own_is_called(model):
    norm = model.model.layers[1].input_layernorm
    norm.__class__ = type("HalvingRMSNorm", (type(norm),), {"forward": lambda self, x: self.weight * x / 2})
    model.model.layers[0].input_layernorm.forward = lambda x: x * model.model.layers[0].input_layernorm.weight
    assert_as_unfused(model)


@pytest.mark.parametrize("order", [(0, 1), (0, 2, 0), (2, 2, 1)], ids=str)
def test_a_rearranged_list_of_layers(order):
    model = stirred_model()
    model.model.layers = torch.nn.ModuleList(model.model.layers[index] for index in order)
    assert_as_unfused(model, lambda ids: model(ids, use_cache=False).logits)


def test_a_layer_inside_a_wrapper_gets_and_gives_streams():
    class Steering(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, streams, **kwargs):
            return self.layer(2 * streams, **kwargs) + 1

    model = stirred_model()
    model.model.layers[1] = Steering(model.model.layers[1])
    assert_as_unfused(model)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(model, reentrant):
    expected = gradients(model, ids := random_ids())
    enable_checkpointing(model, {"use_reentrant": reentrant})
    assert_same(gradients(model, ids), expected)
    model.model.layers[0].gradient_checkpointing = False
    assert_same(gradients(model, ids), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", BUILT_IN)
def test_one_compiled_graph_serves_every_length(kind):
    torch.compiler.reset()
    model = stirred_model(hc_kind=kind, num_hidden_layers=2, first_k_dense_replace=2).train()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        ids = random_ids(length=length)
        with torch.compiler.set_stance(stance):
            actual = gradients(compiled, ids)
        assert_same(list(actual.values()), list(gradients(model, ids).values()))


def test_lora_with_saved_norms_and_connections(model):
    saved = ["input_layernorm", "attn_hc"]
    adapted = get_peft_model(
        model, LoraConfig(target_modules=["o_proj"], modules_to_save=saved, init_lora_weights=False)
    )
    trained = [weight for weight in adapted.parameters() if weight.requires_grad]
    assert_as_unfused(model, lambda ids: torch.autograd.grad(adapted(ids, labels=ids).loss, trained))


def test_a_device_map_with_layers_on_disk(model, tmp_path):
    expected = model.eval()(ids := random_ids()).logits
    places = {f"model.{name}": "cpu" for name, _ in model.model.named_children() if name != "layers"}
    places |= {f"model.layers.{index}": "disk" if index == 1 else "cpu" for index in range(len(model.model.layers))}
    dispatch_model(model, places | {"lm_head": "cpu"}, offload_dir=tmp_path)
    assert model.model.layers[1].input_layernorm.weight.is_meta
    assert_same(model(ids).logits, expected)


class Momentum(Connection):
    """Its state is two tensors."""

    def __init__(self, config, index):
        super().__init__(config, index)
        self.share = torch.nn.Parameter(torch.zeros(()))

    @staticmethod
    def start(embeddings, config):
        return embeddings, embeddings / 2

    def read(self, state):
        return state[0], (state[0], self.share * state[1])

    @staticmethod
    def write(carry, output):
        return carry[0] + carry[1] + output, carry[1] + output


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_state_of_several_tensors(reentrant):
    with mock.patch.dict(KINDS, momentum=Kind(build=Momentum)):
        model, ids = stirred_model(hc_kind="momentum", first_k_dense_replace=3).train(), random_ids()
    decoder = model.model
    x = decoder.embed_tokens(ids)
    velocity, positions = x / 2, decoder.rotary_emb(x, torch.arange(ids.shape[1])[None])
    for layer in decoder.layers:
        attended = layer.self_attn(layer.input_layernorm(x), position_embeddings=positions, attention_mask=None)[0]
        x = x + (velocity := layer.attn_hc.share * velocity + attended)
        x = x + (velocity := layer.ffn_hc.share * velocity + layer.mlp(layer.post_attention_layernorm(x)))
    loss = model.loss_function(model.lm_head(decoder.norm(x)), ids, model.config.vocab_size)
    expected = torch.autograd.grad(loss, list(model.parameters()))
    if reentrant is not None:
        enable_checkpointing(model, {"use_reentrant": reentrant})
    assert_same(tuple(gradients(model, ids).values()), expected)
