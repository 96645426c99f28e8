"""Under torchrun: with DDP and accumulation, a model alone must move its biases as the callback does."""

import copy
from tempfile import TemporaryDirectory

import torch
from transformers import Trainer, TrainingArguments

from mhc_training import ExpertBalancingCallback
from support.small_models import BALANCED, UNBALANCED, fresh_model, random_ids


def biases(model):
    return torch.stack([each for name, each in model.named_buffers() if name.endswith("correction_bias")])


def train_in_trainer(model, rows, callbacks=None, **settings):
    with TemporaryDirectory() as folder:
        args = TrainingArguments(folder, use_cpu=True, save_strategy="no", disable_tqdm=True, **settings)
        dataset = torch.utils.data.StackDataset(input_ids=rows, labels=rows)
        Trainer(model, args, train_dataset=dataset, callbacks=callbacks).train()


if __name__ == "__main__":
    torch.manual_seed(0)
    alone, rows = fresh_model(**BALANCED), random_ids(64)
    called_back, looped = copy.deepcopy(alone), copy.deepcopy(alone)
    called_back.config.update(UNBALANCED)  # So that all it does is the callback's.
    settings = {"max_steps": 5, "gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}
    train_in_trainer(alone, rows, **settings)
    train_in_trainer(called_back, rows, [ExpertBalancingCallback()], **settings)
    assert biases(alone).abs().max() > 0.002
    torch.testing.assert_close(alone.state_dict(), called_back.state_dict(), rtol=0, atol=0)

    by_hand = copy.deepcopy(looped)
    by_hand.config.update(UNBALANCED)
    (callback := ExpertBalancingCallback()).on_train_begin(TrainingArguments(use_cpu=True), model=by_hand)
    for model in (looped, by_hand):
        parallel = torch.nn.parallel.DistributedDataParallel(model.train())
        optimizer = torch.optim.AdamW(model.parameters())
        for step in rows.view(2, -1, 2, 2, rows.shape[1])[torch.distributed.get_rank()]:
            for batch in step:
                parallel(batch, labels=batch).loss.backward()
            optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(looped.state_dict(), by_hand.state_dict(), rtol=0, atol=0)
    assert biases(looped).abs().max() > 0.002
    print("agreed")
