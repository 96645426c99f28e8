"""Turns a recipe and the user's settings into `TrainingArguments` for the processes that were launched."""

import dataclasses
import json
import math
import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import parse_flag_from_env
from packaging.version import Version
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK, get_available_reporting_integrations

from modeling_mhc.hf_compat import CHECKPOINTING
from modeling_mhc.processes import join_processes

from ..parallel.layout import Layout
from ..recipe import Recipe
from .arguments import RunArguments
from .settings import TRAINER, RunOptions, Settings, among

_EVALUATIONS = 4
_BATCH_SIZES = ("per_device_train_batch_size", "gradient_accumulation_steps")


def build_arguments(settings: Settings, output_dir: Path) -> RunArguments:
    """Joins the other processes. What depends on their number or on the data is left to `apply_recipe`."""
    use_cpu = settings.get("use_cpu", parse_flag_from_env("ACCELERATE_USE_CPU") or not torch.accelerator.is_available())
    on_cuda = torch.cuda.is_available() and not use_cpu
    precision_is_chosen = "fp16" in settings or "ACCELERATE_MIXED_PRECISION" in os.environ
    defaults: Settings = {
        "seed": 0,
        "use_cpu": use_cpu,
        "bf16": on_cuda and not precision_is_chosen and torch.cuda.is_bf16_supported(including_emulation=False),
        "dataloader_pin_memory": on_cuda,
        "ddp_find_unused_parameters": False,
        "train_sampling_strategy": "sequential",  # The dataset shuffles itself.
        "logging_steps": 10,
        "logging_first_step": True,
        "logging_nan_inf_filter": False,
        "eval_strategy": "steps",
        "eval_steps": settings.get("save_steps", 1) if settings.get("load_best_model_at_end") else 1,
        "save_total_limit": 2,
        "disable_tqdm": False,
        "report_to": "none",
    }
    for key in (
        *_BATCH_SIZES,
        "per_device_eval_batch_size",
        "save_total_limit",
        "num_train_epochs",
        "max_eval_sequences",
    ):
        if settings.get(key) is not None and not settings[key] > 0:
            raise ValueError(f"{key} must be above 0; got {settings[key]}.")
    for key in ("seed", "data_seed"):
        if not 0 <= (settings.get(key) or 0) < 2**32:
            raise ValueError(f"{key} must be from 0 to {2**32 - 1}; got {settings[key]}.")
    for key in ("logging_strategy", "eval_strategy", "save_strategy"):
        if settings.get(key) == "epoch":
            raise ValueError(f"{key} cannot be 'epoch': batches cross epoch boundaries, so use 'steps'.")
    if settings.get("stream") and settings.get("dataloader_num_workers", 0) > 1:
        raise ValueError("dataloader_num_workers must be 0 or 1 with --stream, or each would read the same text.")

    if settings.get("metric_for_best_model") not in (None, "loss", "eval_loss"):
        raise ValueError(f"metric_for_best_model must be eval_loss; got {settings['metric_for_best_model']!r}.")

    fields: Settings = defaults | {"output_dir": str(output_dir)}
    fields |= {
        key.replace("activation_checkpointing", CHECKPOINTING): settings[key]
        for key in among(settings, TRAINER)
        if key != "output_dir"
    }
    # Liger's fused loss would drop the connection maps that evaluation needs, and our models have their own.
    if fields.get("use_liger_kernel"):
        fields["liger_kernel_config"] = (fields.get("liger_kernel_config") or {}) | {
            "fused_linear_cross_entropy": False
        }
    if "WORLD_SIZE" in os.environ:
        backend = "cuda:nccl,cpu:gloo" if on_cuda and _shards_on_the_host(settings) else settings.get("ddp_backend")
        timeout = timedelta(seconds=settings.get("ddp_timeout", RunArguments.ddp_timeout))
        join_processes(use_cpu, timeout, "--use-cpu", backend)
    try:
        args = RunArguments(**fields)
    except (TypeError, ImportError) as error:  # A nested setting is invalid, or a setting needs a missing package.
        raise ValueError(str(error)) from error
    _check_trackers(list(args.report_to or ()))
    return args


def _shards_on_the_host(settings: Settings) -> bool:
    """Returns whether FSDP puts shards on the CPU, which needs gloo.

    Accelerate adds that only under its own launcher.
    """
    given = settings.get("fsdp_config") or {}
    given = json.loads(Path(given).read_bytes()) if isinstance(given, str) else given
    config = {key.removeprefix("fsdp_"): value for key, value in given.items()}
    gathers = config.get("state_dict_type") == "FULL_STATE_DICT"
    return bool(config.get("cpu_offload") or gathers or "offload" in str(settings.get("fsdp")))


def build_layout(options: RunOptions, args: RunArguments, processes: int) -> Layout:
    if args.fsdp and processes < 2:
        raise ValueError(
            "--fsdp shards a model over processes, and this is the only one. Use torchrun or accelerate launch, "
            "or pass --fsdp false."
        )
    uses_fsdp = args.asks_for_fsdp and processes > 1
    layout = Layout(processes, uses_fsdp, options.expert_parallel_size, options.pipeline_parallel_size)
    if conflict := find_conflict(layout, options, args):
        raise ValueError(conflict)
    if uses_fsdp:
        # Otherwise each process would hold the whole gradient between the steps of an accumulation.
        accelerator_config: Any = args.accelerator_config
        given = accelerator_config.gradient_accumulation_kwargs or {}
        accelerator_config.gradient_accumulation_kwargs = {"sync_each_batch": True} | given
    return layout


def find_conflict(layout: Layout, options: RunOptions, args: RunArguments) -> str | None:
    """Names a setting that expert or pipeline parallelism cannot take."""
    with_either = {
        "--lora. Use FSDP2": options.lora,
        "fp16, because each process would choose its own loss scale. Use bf16": args.mixed_precision == "fp16",
        "this optim. Use AdamW or muon": not args.optimizer_fits_any_layout,
        "use_liger_kernel": args.use_liger_kernel,
        "torch_compile": args.torch_compile or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower() != "no",
    }
    if layout.expert_size > 1 and Version(transformers.__version__) < Version("5.27"):
        return f"expert_parallel_size needs Transformers 5.27 or later; this is {transformers.__version__}."
    with_stages = {name: getattr(args, name) for name in ("label_smoothing_factor", "neftune_noise_alpha", "use_cache")}
    with_stages["--mtp-only. Use FSDP2"] = options.mtp_only
    for name, size, others in (
        ("expert_parallel_size", layout.expert_size, with_either),
        ("pipeline_parallel_size", layout.pipeline_size, with_either | with_stages),
    ):
        for other in filter(others.get, others if size > 1 else ()):
            return f"{name} cannot be used with {other}."
    return None


def _check_trackers(names: list[str]) -> None:
    for name in names:
        if name not in INTEGRATION_TO_CALLBACK:
            raise ValueError(f"report_to must be among {', '.join(INTEGRATION_TO_CALLBACK)}; got {name!r}.")
        if name not in get_available_reporting_integrations():
            raise ValueError(f"report_to names {name}, which is not installed or not set up.")


def batch_multiple(settings: Settings, layout: Layout) -> int:
    """Returns the number of which the global batch must be a multiple, given the processes and any batch settings."""
    return int(layout.processes * math.prod(map(settings.get, _BATCH_SIZES, (1, layout.min_accumulation))))


def implied_global_batch(settings: Settings, layout: Layout) -> Settings:
    """Returns the global batch if the user has set both of its factors, as in any `Trainer`."""
    if "global_batch_size" in settings or not all(key in settings for key in _BATCH_SIZES):
        return {}
    return {"global_batch_size": batch_multiple(settings, layout)}


def apply_recipe(args: RunArguments, recipe: Recipe, settings: Settings, layout: Layout) -> None:
    for key, value in among(dataclasses.asdict(recipe), TRAINER).items():
        setattr(args, key, value)
    if args.save_steps >= 1:
        args.save_steps = int(args.save_steps)
    micro_batch, accumulation = map(settings.get, _BATCH_SIZES)
    micro_batch, accumulation = recipe.split_batch(layout.processes, micro_batch, accumulation, layout.min_accumulation)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = micro_batch, accumulation
    args.per_device_eval_batch_size = settings.get("per_device_eval_batch_size", micro_batch) * layout.min_accumulation
    if "eval_steps" not in settings:
        spaced = max(200, recipe.max_steps // _EVALUATIONS)
        args.eval_steps = args.save_steps if args.load_best_model_at_end else spaced
