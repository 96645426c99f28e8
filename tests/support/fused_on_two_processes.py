"""Run under torchrun: each design, fused and sharded by FSDP2 over two ranks, must match its stock model on one."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import CONFIG_MAPPING

from support.fused_models import assert_same_step, connections_in, stock_and_fused
from support.small_models import random_ids

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
for model_type in filter(CONFIG_MAPPING.__contains__, ["deepseek_v4", "hy_v4", "qwen4_exp", "inkling2_loop"]):
    for shards_connections in (False, True):
        torch.manual_seed(0)
        (original, fused), ids = stock_and_fused(model_type), random_ids(length=20)
        connections = connections_in(fused).values() if shards_connections else ()
        for module in (*connections, *fused.get_decoder().layers, fused):
            fully_shard(module, mesh=mesh)
        assert_same_step(original, fused, ids)
print("agreed")
dist.destroy_process_group()
