"""Run under torchrun: two DDP ranks, with recomputation, must match one process that takes the whole batch."""

import copy

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mhc_training import ExpertBalancer
from support.small_models import BALANCED, assert_same, gradients, random_ids, stirred_model

torch.manual_seed(0)
model, ids = stirred_model(**BALANCED).train(), random_ids(batch=4)
alone = copy.deepcopy(model)
balancer = ExpertBalancer(alone, rate=0.001)
expected = gradients(alone, ids)
balancer.step()

dist.init_process_group("gloo")
model.enable_stream_recompute(3)
balancer, parallel = ExpertBalancer(model, rate=0.001), DistributedDataParallel(model)
for _ in range(2):  # DDP reports an unused parameter only in the following step.
    actual = gradients(parallel, ids.chunk(2)[dist.get_rank()])
balancer.step()

assert_same(list(actual.values()), list(expected.values()))
assert_same(model.state_dict(), alone.state_dict())
print("agreed")
dist.destroy_process_group()
