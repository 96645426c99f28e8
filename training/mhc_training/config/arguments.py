"""`TrainingArguments`, with Muon and with the questions that a run asks of them."""

import os

import torch
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from modeling_mhc.hf_compat import CHECKPOINTING

MUON = "muon"


class RunArguments(TrainingArguments):
    optim: str

    def __post_init__(self) -> None:
        """Accepts `optim="muon"`, for which Trainer has no name."""
        if (name := self.optim) not in (names := [MUON, *(each.value for each in OptimizerNames)]):
            raise ValueError(f"optim must be one of {', '.join(names)}; got {name!r}.")
        self.optim = OptimizerNames.ADAMW_TORCH if name == MUON else name
        super().__post_init__()
        self.optim = name if name == MUON else self.optim

    @property
    def optimizer_groups_itself(self) -> bool:
        return any(name in self.optim for name in ("galore", "apollo", "lomo"))

    @property
    def optimizer_fits_any_layout(self) -> bool:
        """Whether the optimizer's state can be resharded: it has only counts, and tensors shaped like the weights."""
        return self.optim in (MUON, "adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")

    @property
    def recomputes_layers(self) -> bool:
        return bool(getattr(self, CHECKPOINTING))

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.mixed_precision)

    @property
    def n_gpu(self) -> int:
        """At most 1.

        With no launcher, Trainer would otherwise spread a larger batch over all GPUs by `DataParallel`.
        """
        return min(1, int(super().n_gpu))

    @property
    def asks_for_fsdp(self) -> bool:
        return bool(self.fsdp) or os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true"
