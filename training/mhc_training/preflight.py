"""Refusals that come before a run has spent any time or memory."""

from pathlib import Path

import psutil
import torch

from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM

from .trainer import METRICS_FILE

_BYTES_PER_PARAMETER = 16  # The weight, its gradient and AdamW's two moments, in float32.
_RUN_FILES = (METRICS_FILE, "config.json", "tokenizer.json", "*.safetensors")


def check_output_dir(output_dir: Path) -> None:
    if output_dir.exists() and not output_dir.is_dir():
        raise NotADirectoryError(f"{output_dir} is a file. Choose another --output-dir.")
    for pattern in _RUN_FILES:
        for path in output_dir.glob(pattern):
            raise FileExistsError(
                f"{output_dir} already holds a run or a model ({path.name}). Choose another --output-dir, or remove it."
            )


def check_memory(config: MHCDeepseekV3Config, device: torch.device) -> None:
    with torch.device("meta"):
        parameters = MHCDeepseekV3ForCausalLM(config).num_parameters()
    needed = parameters * _BYTES_PER_PARAMETER
    total = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total
    if needed > total:
        raise MemoryError(
            f"Training {parameters / 1e9:.2f}B parameters takes at least {needed / 2**30:.0f} GiB, "
            f"and {device} has {total / 2**30:.0f} GiB. Choose a smaller --preset."
        )
