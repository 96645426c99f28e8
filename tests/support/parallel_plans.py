"""Run under torchrun: FSDP2 on a CPU mesh, and Transformers' tensor and expert parallelism, against one process."""

import copy
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from mhc_training import ExpertBalancer, shard_model
from modeling_mhc.hf_compat import enable_checkpointing
from support.small_models import (
    BALANCED,
    assert_same,
    gradients,
    is_connection,
    random_ids,
    routing_biases,
    stirred_model,
)

torch.manual_seed(0)
alone, ids = stirred_model(hc_collapse="learned", **BALANCED).train(), random_ids(batch=4)
untouched, logits = copy.deepcopy(alone), alone(ids).logits
balancer = ExpertBalancer(alone, sequence_loss_weight=0.1)
expected = gradients(alone, ids)
balancer.step()

dist.init_process_group("gloo")
mesh, own_ids = init_device_mesh("cpu", (2,)), ids.chunk(2)[dist.get_rank()]


def check_sharded_step(checkpointing):
    model = copy.deepcopy(untouched)
    if checkpointing:
        enable_checkpointing(model)
    shard_model(model, mesh=mesh)
    balancer = ExpertBalancer(model, sequence_loss_weight=0.1)
    assert_same({name: shard.full_tensor() for name, shard in gradients(model, own_ids).items()}, expected)
    balancer.step()
    moved = [bias.full_tensor() for bias in routing_biases(model)]
    torch.testing.assert_close(moved, routing_biases(alone), rtol=0, atol=0)


def check_mixed_precision():
    model, in_use = copy.deepcopy(untouched), {}
    shard_model(model, torch.bfloat16, mesh=mesh)

    def note_dtypes(prefix):
        return lambda module, args: in_use.update({n: p.dtype for n, p in module.named_parameters(prefix, False)})

    for name, module in model.named_modules():
        module.register_forward_pre_hook(note_dtypes(name))
    with torch.autocast("cpu", torch.bfloat16):
        gradients(model, own_ids)
    full_precision = {name for name in expected if is_connection(name) or ".gate." in name}
    assert in_use == {name: torch.float32 if name in full_precision else torch.bfloat16 for name in expected}
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}


def check_plan(split_weight, **plan):
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=DistributedConfig(**plan))
    assert model.get_parameter(split_weight).to_local().numel() == alone.get_parameter(split_weight).numel() // 2
    output = model.train()(ids, labels=ids)
    assert_same(output.logits, logits)
    output.loss.backward()
    assert_same(model.model.layers[1].ffn_hc.fn.grad, gradients(untouched, ids)["model.layers.1.ffn_hc.fn"])


check_sharded_step(checkpointing=False)
check_sharded_step(checkpointing=True)
check_mixed_precision()
untouched.save_pretrained(sys.argv[1])
dist.barrier()
check_plan("model.layers.1.self_attn.q_proj.weight", tp_size=2)
check_plan("model.layers.1.mlp.experts.down_proj", tp_size=2, ep_size=2)
print("agreed")
dist.destroy_process_group()
