"""Helpers for the tests of expert balancing. Under torchrun, it checks that on two processes."""

import copy
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import Trainer, TrainingArguments

from mhc_training import ExpertBalancer, ExpertBalancingCallback
from support.small_models import BALANCED, assert_same, fresh_model, random_ids, routing_biases


def biases(model):
    return torch.stack(routing_biases(model)).detach()


def train_in_trainer(model, rows, callbacks=None, resume=None, **settings):
    with TemporaryDirectory() as folder:
        args = TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
        dataset = torch.utils.data.StackDataset(input_ids=rows, labels=rows)
        Trainer(model, args, train_dataset=dataset, callbacks=callbacks).train(resume)


def seeded(**fields):
    torch.manual_seed(0)
    return fresh_model(**fields).train()


def check_trainer_with_ddp_and_accumulation(rows):
    """One step of SGD shows the gradient's size, which Adam would hide."""
    expected, model = (seeded(**BALANCED | {"sequence_loss_weight": 1.0}) for _ in range(2))
    expected(rows, labels=rows).loss.backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()
    settings = {"max_steps": 1, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    train_in_trainer(model, rows, optim="sgd", learning_rate=1, max_grad_norm=0, **settings)
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(1e4 * biases(model), 1e4 * biases(expected))

    stepped = 0.25 * biases(expected).mul(1e4).round(decimals=4).sign()
    for fields in (BALANCED, {}):  # With a rate of 0, the biases become parameters only after DDP has the model.
        train_in_trainer(model := seeded(**fields), rows, [ExpertBalancingCallback(0.25)], **settings)
        assert torch.equal(biases(model), stepped)
    return stepped


def check_a_late_step_with_ddp(rows, expected):
    model, own = seeded(**BALANCED), rows.chunk(2)[dist.get_rank()]
    balancer, optimizer = ExpertBalancer(model, 0.25), torch.optim.AdamW(model.parameters())
    parallel = DistributedDataParallel(model, gradient_as_bucket_view=True)
    parallel(own, labels=own).loss.backward()
    optimizer.step(), optimizer.zero_grad(), balancer.step()
    assert torch.equal(biases(model), expected)


def check_ddp_where_the_biases_stay(rows):
    frozen = seeded(**BALANCED)
    for layer in frozen.model.layers[1:]:
        layer.mlp.gate.weight.requires_grad_(False)
    for model in (frozen, seeded(**BALANCED).eval()):
        parallel, optimizer = DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
        for _ in range(2):  # DDP reports an unused parameter only in the following step.
            parallel(rows, labels=rows).loss.backward()
            optimizer.step()
        assert not biases(model).any()


def check_one_rank_alone(rows):
    """A collective in here would meet the other rank's barrier, and fail or hang."""
    if dist.get_rank() == 0:
        model = seeded(**BALANCED)
        with_balancer = copy.deepcopy(model)
        balancer = ExpertBalancer(with_balancer)
        for each in (model, with_balancer):
            each(rows, labels=rows).loss.backward()
            balancer.step()
            torch.optim.AdamW(each.parameters()).step()
            assert biases(each).any()
    dist.monitored_barrier()


if __name__ == "__main__":
    torch.manual_seed(1)
    batch = random_ids(8)
    check_a_late_step_with_ddp(batch, check_trainer_with_ddp_and_accumulation(batch))
    check_ddp_where_the_biases_stay(batch)
    check_one_rank_alone(batch)
    print("agreed")
