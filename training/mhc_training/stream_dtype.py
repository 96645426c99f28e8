"""The dtype of a run's streams."""

from typing import Any

import torch

from .arguments import RunArguments
from .settings import Settings

_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def recorded_stream_dtype(record: dict[str, Any], args: RunArguments) -> str:
    """In a run that recorded none, the streams followed the embeddings, which only FSDP2 lowers."""
    return record.get("hc_stream_dtype") or dtype_name((record["sharded"] and args.autocast_dtype) or torch.float32)


def choose_stream_dtype(settings: Settings, args: RunArguments, earlier: dict[str, Any] | None) -> torch.dtype:
    # Not float16 by default, which a trained model's largest activations can overflow.
    default = "bfloat16" if args.mixed_precision == "bf16" else "float32"
    name = settings.get("hc_stream_dtype") or (recorded_stream_dtype(earlier, args) if earlier else default)
    if name not in _DTYPES:
        raise ValueError(f"hc_stream_dtype must be one of {', '.join(_DTYPES)}; got {name!r}.")
    if name == "float16" and args.mixed_precision != "fp16":
        raise ValueError("hc_stream_dtype float16 needs --fp16, without whose loss scaling the gradients underflow.")
    return _DTYPES[name]
