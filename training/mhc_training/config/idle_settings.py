"""Finds the settings that a run would accept and then ignore."""

from collections.abc import Iterator

from mhc_configuration.mtp import STORED_COUNT

from .arguments import MUON, RunArguments
from .settings import Settings, lacks_option

# Maps a reason to the settings that are ignored for it. Each may still be set to the value listed here.
_ALWAYS_IGNORED: dict[str, Settings] = {
    "the model's layers do not read it": {"pretraining_tp": 1, "chunk_size_feed_forward": 0},
    "the model is a causal language model": {
        **dict.fromkeys(["id2label", "label2id", "problem_type", "label_names"]),
        "is_encoder_decoder": False,
        "return_dict": True,
    },
    "it is overwritten when the model is saved": dict.fromkeys(["architectures", "transformers_version"]),
    "evaluation sums the held-out loss as it goes, in the run's precision": {
        **dict.fromkeys(["bf16_full_eval", "fp16_full_eval", "batch_eval_metrics", "eval_use_gather_object"], False),
        **{"eval_accumulation_steps": None, "include_for_metrics": []},
        **dict.fromkeys(["prediction_loss_only", "eval_do_concat_batches"], True),
    },
    "the command always trains and never predicts, and eval_strategy controls evaluation": {
        "do_train": True,
        "do_eval": True,
        "do_predict": False,
    },
    "the seed alone decides the batches, which are all full": {
        "dataloader_drop_last": False,
        "dataloader_in_order": True,
        "length_column_name": "length",
    },
    "a run uploads nothing. Use mhc push": {
        **dict.fromkeys(["hub_model_id", "hub_private_repo", "hub_revision", "hub_strategy"]),
        "hub_always_push": False,
    },
}
_NEUTRAL = {"embedding_lr_scale": 1, "hc_lr_scale": 1}
_WITHOUT_MOMENTS = ("sgd", "adagrad", "adafactor", "rmsprop")


class IdleSettingError(ValueError):
    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key} would have no effect: {reason}.")


def idle_settings(settings: Settings, args: RunArguments, base: Settings) -> Iterator[tuple[str, str]]:
    """Yields each ignored setting with the reason. `base` has the config's fields before the settings change them."""
    for reason, values in _ALWAYS_IGNORED.items():
        yield from ((key, reason) for key in values if settings.get(key, values[key]) != values[key])
    for reason, keys in _in_this_run(settings, args, base).items():
        yield from ((key, reason) for key in keys if settings.get(key) and settings[key] != (_NEUTRAL | base).get(key))
    kind = settings.get("hc_kind") or base.get("hc_kind", "mhc")
    yield from ((key, f"the kind {kind} has no such option") for key in settings if lacks_option(kind, key))


def _in_this_run(settings: Settings, args: RunArguments, base: Settings) -> dict[str, list[str]]:
    optimizer, schedule = getattr(args.optim, "value", args.optim), settings.get("lr_scheduler_type")
    is_deepseek = base.get("model_type", "mhc_deepseek_v3") == "mhc_deepseek_v3"
    is_partial = bool(settings.get("lora") or settings.get("connections_only"))
    # Setting num_mtp_layers to 0 counts too, because one arm of a study may do that.
    has_mtp = "num_mtp_layers" in settings or base.get(STORED_COUNT)
    cases = [
        (not schedule, "the recipe's schedule takes no arguments. Set lr_scheduler_type", "lr_scheduler_kwargs"),
        (schedule in ("constant", "reduce_lr_on_plateau", "greedy"), f"{schedule} has no warm-up", "warmup_steps"),
        (bool(schedule), "lr_scheduler_type replaces the recipe's schedule", "decay_share"),
        (args.optimizer_groups_itself, f"{optimizer} makes its own groups", "embedding_lr_scale hc_lr_scale"),
        (is_partial or bool(settings.get("mtp_only")), "the embedding is frozen", "embedding_lr_scale"),
        (bool(settings.get("freeze_connections")), "the connections are frozen", "hc_lr_scale"),
        (
            optimizer.startswith(("adamw_torch", MUON)),
            f"{optimizer} does not read it",
            "optim_args optim_target_modules",
        ),
        (optimizer.startswith(_WITHOUT_MOMENTS), f"{optimizer} is not Adam", "adam_beta1 adam_beta2 adam_epsilon"),
        (not args.recomputes_layers, "activation checkpointing is off", "activation_checkpointing_kwargs"),
        (args.eval_strategy == "no", "eval_strategy is no", "eval_data"),
        (not args.use_liger_kernel, "it needs use_liger_kernel", "liger_kernel_config"),
        (not args.fsdp, "it needs fsdp", "fsdp_config"),
        (
            "trackio" not in (args.report_to or ()),
            "report_to lacks trackio",
            "project trackio_space_id trackio_bucket_id trackio_static_space_id",
        ),
        (bool(settings.get("model")), "the weights come from --model", "initializer_range hc_scale_init"),
        (
            bool(base.get("layer_types")) and "layer_types" not in settings,
            "the config's layer_types takes precedence",
            "use_sliding_window max_window_layers",
        ),
        (
            any(isinstance(each, dict) for each in ((base | settings).get("rope_parameters") or {}).values()),
            "each type of layer has its own RoPE settings. Set rope_parameters",
            "rope_theta",
        ),
        (not is_deepseek, "it is for DeepSeek-V3's routers", "bias_update_rate sequence_loss_weight"),
        (not has_mtp, "the model has no multi-token prediction. Set num_mtp_layers", "mtp_loss_weight mtp_form"),
        (is_partial, "the routers are frozen", "bias_update_rate"),
        (not (base | settings).get("output_router_logits"), "it needs output_router_logits", "router_aux_loss_coef"),
    ]
    return {reason: keys.split() for holds, reason, keys in cases if holds}
