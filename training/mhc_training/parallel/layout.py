"""Describes how a run is spread over its processes.

                       pipeline_size rows, each with two of the stages
    processes  =   x
                       data_size columns, each with its own sequences. Each `expert_size` of them share out the experts

What a row's processes hold alike is sharded among them with FSDP2, or else each has a copy.
"""

from dataclasses import dataclass
from typing import Any

from mhc_configuration import MHCDeepseekV3Config
from mhc_configuration.hc_fields import ModelConfig
from modeling_mhc.io.sizes import count_parameters
from modeling_mhc.upgrade.fused.families import is_released

# This limit is per process. The schedule keeps stream buffers for every micro-batch of a round.
_MAX_MICRO_BATCHES_PER_ROUND = 8


@dataclass(frozen=True)
class Layout:
    processes: int
    uses_fsdp: bool = False
    expert_size: int = 1
    pipeline_size: int = 1

    def __post_init__(self) -> None:
        sizes = {"expert_parallel_size": self.expert_size, "pipeline_parallel_size": self.pipeline_size}
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1; got {size}.")
        if self.processes % (self.expert_size * self.pipeline_size):
            product = " x ".join(f"{name} ({size})" for name, size in sizes.items() if size > 1)
            raise ValueError(
                f"{product} must divide the number of processes ({self.processes}). "
                "Start more with torchrun or accelerate launch, or pass a lower size."
            )

    @property
    def data_size(self) -> int:
        return self.processes // self.pipeline_size

    @property
    def min_accumulation(self) -> int:
        """The fewest micro-batches in a step. DualPipeV needs as many as there are stages."""
        return 2 if self.pipeline_size > 1 else 1

    @property
    def is_model_parallel(self) -> bool:
        return self.expert_size > 1 or self.pipeline_size > 1

    @property
    def is_split(self) -> bool:
        """Whether no process holds the whole model."""
        return self.uses_fsdp or self.is_model_parallel

    def __str__(self) -> str:
        if self.processes == 1:
            return "1 process"
        parts = {
            f"a pipeline of {self.pipeline_size}": self.pipeline_size > 1,
            f"experts over {self.expert_size}": self.expert_size > 1,
            "FSDP2": self.uses_fsdp,
        }
        return f"{self.processes} processes ({', '.join(part for part in parts if parts[part]) or 'DDP'})"

    def check_model(self, config: ModelConfig) -> None:
        if self.is_model_parallel and is_released(config.model_type):
            raise ValueError(f"A {config.model_type} has no expert or pipeline parallelism here. Shard it with FSDP2.")
        if self.expert_size > 1:
            experts = getattr(config, "num_local_experts", 0)
            if not experts or getattr(config, "first_k_dense_replace", 0) >= config.num_hidden_layers:
                raise ValueError("expert_parallel_size needs a model with experts.")
            if experts % self.expert_size:
                raise ValueError(f"expert_parallel_size ({self.expert_size}) must divide the {experts} experts.")
        if self.pipeline_size > 1:
            if config.model_type != MHCDeepseekV3Config.model_type:
                raise ValueError(f"pipeline_parallel_size is for DeepSeek-V3. Shard a {config.model_type} with FSDP2.")
            if config.tie_word_embeddings:
                raise ValueError(
                    "pipeline_parallel_size cannot tie the embedding to the head, which is in another stage."
                )
            if config.num_hidden_layers < 2 * self.pipeline_size:
                raise ValueError(
                    f"pipeline_parallel_size ({self.pipeline_size}) makes {2 * self.pipeline_size} stages, which is "
                    f"more than the {config.num_hidden_layers} layers."
                )

    def stages_of(self, row: int) -> tuple[int, int]:
        """Returns a row's stages. The pipeline is a V, so the first row has both the embedding and the head."""
        return row, 2 * self.pipeline_size - 1 - row

    def stage_layers(self, model: Any) -> list[range]:
        """Splits the layers into stages of about equal work, counting the head and MTP. Each has at least one layer."""
        layers, stages = model.config.num_hidden_layers, 2 * self.pipeline_size
        sizes = count_parameters(model)
        # The total work is measured in units of one average layer.
        work = layers * (sizes.active + sizes.active_in_mtp) / (sizes.active - model.lm_head.weight.numel())
        ends = [min(round(work * stage / stages), layers - stages + stage) for stage in range(stages + 1)]
        return list(map(range, ends, ends[1:]))


def round_size(accumulation: int) -> int:
    """Returns the number of micro-batches that each process puts into one round of the pipeline."""
    sizes = [size for size in range(2, accumulation + 1) if accumulation % size == 0]
    return max((size for size in sizes if size <= _MAX_MICRO_BATCHES_PER_ROUND), default=sizes[0])
