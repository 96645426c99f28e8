"""A CUDA graph cannot hold a wait for the GPU, or a copy from the host."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from mhc_kernels import backends
from mhc_training import ExpertBalancer
from support.small_models import BALANCED, assert_same, fresh_model, random_ids, small_config

KINDS = ["mhc", "residual", "hc", "lite", "identity"]


class HostTensors(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.with_host_data = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators.add(str(operator))
        if any(torch.is_tensor(arg) and arg.is_cpu and arg.ndim for arg in tree_leaves((args, kwargs))):
            self.with_host_data.add(str(operator))
        return operator(*args, **kwargs or {})


def training_step(model, ids):
    balancer = ExpertBalancer(model.train())

    def step():
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        balancer.step()
        return loss

    return step


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_reads_no_value_and_copies_nothing(monkeypatch, kind):
    """Meta tensors have no values, so a wait for one raises."""
    monkeypatch.setattr(backends, "_choose_for_step", lambda *_: "cpu")
    monkeypatch.setattr(backends, "_fault_in_write", lambda *_: None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(small_config(hc_kind=kind, num_mtp_layers=1), dtype=torch.bfloat16)
    step = training_step(model, random_ids().to("meta"))
    with HostTensors():
        step()
    with HostTensors() as seen:
        step()
    assert ("mhc.write.default" in seen.operators) == (kind != "residual")
    assert not seen.with_host_data


def test_a_replay_of_a_captured_step_balances_on_its_own_batch():
    """Like a CUDA graph, a traced graph replays the operators and runs none of our Python."""
    model = fresh_model(**BALANCED, num_hidden_layers=2, hc_kind="residual").train()
    model.set_experts_implementation("batched_mm")
    router, chosen = model.model.layers[1].mlp.gate, []
    router.register_forward_hook(lambda *call: chosen.append(call[-1][2]))
    captured, replayed, causal = random_ids(), random_ids(), torch.ones(2, 1, 12, 12, dtype=torch.bool).tril()

    def bias_gradient(ids):
        loss = model(ids, attention_mask=causal, labels=ids, use_cache=False).loss
        return torch.autograd.grad(loss, router.e_score_correction_bias)[0]

    replay = make_fx(bias_gradient)(captured)
    model(replayed)
    before, load = (each.flatten().bincount(minlength=4).float() for each in chosen)
    assert not torch.equal(before, load)
    assert_same(1e4 * replay(replayed), load / load.mean() - 1)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs a GPU")
@pytest.mark.parametrize("kind", KINDS)
def test_a_captured_step_gives_the_eager_gradients(kind):
    # Use dense layers only, since the experts' matmul syncs with the host on all but the newest GPUs.
    model = AutoModelForCausalLM.from_config(small_config(hc_kind=kind, first_k_dense_replace=3)).cuda()
    step, graph, side_stream = training_step(model, random_ids().cuda()), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side_stream):
        step()
    torch.cuda.synchronize()
    expected = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    with torch.cuda.graph(graph):
        step()
    graph.replay()
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], expected, rtol=1e-3, atol=1e-5)
