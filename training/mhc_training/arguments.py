"""`RunArguments`. It must keep this name and place: each checkpoint's `training_args.bin` is a pickle of one."""

import os

import torch
from transformers import TrainingArguments


class RunArguments(TrainingArguments):
    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)

    @property
    def n_gpu(self) -> int:
        """With no launcher, Trainer would spread a larger batch over all GPUs by `DataParallel`."""
        return min(1, int(super().n_gpu))

    @property
    def is_sharded(self) -> bool:
        launched_for_fsdp = os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
        return self.world_size > 1 and (bool(self.fsdp) or launched_for_fsdp)
