"""Refuses values that would otherwise fail deep inside a forward pass, or not at all."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from transformers.activations import ACT2CLS

from .kinds import MAX_STREAMS, kind_of
from .mtp import MTP_COPIES, MTP_FORMS

FORMAT_VERSION = 4
MAP_FIELDS = ("hc_pre", "hc_post", "hc_res")
BALANCING_FIELDS = ("bias_update_rate", "sequence_loss_weight")
HC_COLLAPSES = ("mean", "learned")
MAX_SINKHORN_ITERS = 100
# These limits are far beyond any real model. They catch a typo that would take hours to build, even in a dry run.
_LIMITS = {"num_hidden_layers": 1024, "num_mtp_layers": 1024, "hidden_size": 2**20}

_POSITIVE_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "moe_intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "n_routed_experts",
    "num_experts_per_tok",
    "n_group",
    "topk_group",
    "kv_lora_rank",
    "qk_rope_head_dim",
    "v_head_dim",
    "max_position_embeddings",
)


def check_format_version(version: object) -> None:
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise ValueError(
            f"This checkpoint has mhc_format_version {version}, but this release of mhc-transformers reads formats "
            f"up to {FORMAT_VERSION}. Upgrade mhc-transformers to load it."
        )


def _require(config: Any, field: str, rule: str, holds: Callable[[Any], bool]) -> None:
    value = getattr(config, field)
    if value is None or not holds(value):
        raise ValueError(f"{field} must be {rule}; got {value!r}.")


def check_limits(config: Any) -> None:
    for field, limit in _LIMITS.items():
        if getattr(config, field, 0) > limit:
            raise ValueError(f"{field} must be at most {limit}; got {getattr(config, field)}.")


def check_common_fields(config: Any) -> None:
    """Raises a `ValueError` that names the first impossible field. Types are checked when a field is set."""
    require = partial(_require, config)
    check_format_version(config.mhc_format_version)
    require("mhc_format_version", "at least 1", lambda version: version >= 1)
    check_limits(config)
    kind = kind_of(config)
    require("hc_collapse", f"one of {', '.join(HC_COLLAPSES)}", lambda collapse: collapse in HC_COLLAPSES)
    require("hc_mult", f"from 1 to {MAX_STREAMS}", lambda n: 1 <= n <= MAX_STREAMS)
    fewer = f"one of {', '.join(map(str, kind.streams))} for {config.hc_kind}, since {kind.why_fewer}"
    require("hc_mult", fewer, lambda n: n in kind.streams)
    for field in MAP_FIELDS:
        require(field, "dynamic, static or fixed", lambda mode: mode in ("dynamic", "static", "fixed"))
        if not kind.has_three_maps:
            require(field, f"dynamic for {config.hc_kind}, which has no such map", lambda mode: mode == "dynamic")
    if not kind.has_three_maps or config.hc_kind == "single_pass":
        require(
            "hc_collapse",
            f"mean for {config.hc_kind}, which supports no other way to collapse its state",
            lambda way: way == "mean",
        )
    require("hc_sinkhorn_iters", f"from 1 to {MAX_SINKHORN_ITERS}", lambda iters: 1 <= iters <= MAX_SINKHORN_ITERS)
    require("hc_eps", "above 0 and below 1", lambda eps: 0 < eps < 1)
    require("hc_sinkhorn_order", "columns_first or rows_first", lambda order: order in ("columns_first", "rows_first"))
    require("hc_eps_placement", "everywhere or divisors", lambda place: place in ("everywhere", "divisors"))
    bounds = [field for field in ("hc_clamp_min", "hc_clamp_max") if getattr(config, field) is not None]
    for field in bounds:
        require(field, "None or finite", math.isfinite)
    if len(bounds) == 2:
        require("hc_clamp_min", f"below hc_clamp_max ({config.hc_clamp_max})", lambda low: low < config.hc_clamp_max)
    require("hc_scale_init", "finite and at least 0", lambda scale: 0 <= scale < math.inf)
    activation = "hidden_act" if hasattr(config, "hidden_act") else "hidden_activation"
    require(activation, "an activation that Transformers knows", lambda name: name in ACT2CLS)


def check_deepseek_fields(config: Any) -> None:
    require = partial(_require, config)
    for field in ("rms_norm_eps", "initializer_range", "routed_scaling_factor"):
        require(field, "finite and above 0", lambda value: 0 < value < math.inf)
    for field in (*BALANCING_FIELDS, "mtp_loss_weight"):
        require(field, "finite and at least 0", lambda value: 0 <= value < math.inf)
    for field in _POSITIVE_SIZES:
        require(field, "at least 1", lambda size: size >= 1)
    for field in ("first_k_dense_replace", "n_shared_experts", "qk_nope_head_dim", "num_mtp_layers"):
        require(field, "at least 0", lambda size: size >= 0)
    if config.mtp_form is not None:
        require("mtp_form", " or ".join(MTP_FORMS), lambda form: form in MTP_FORMS)
    if config.mtp_copies and config.num_mtp_layers:
        rule = f"a subset of {', '.join(MTP_COPIES)}, and set only if mtp_form is plain"
        require("mtp_copies", rule, lambda parts: config.mtp_form == "plain" and set(parts) <= set(MTP_COPIES))
    if config.q_lora_rank is not None:
        require("q_lora_rank", "None or at least 1", lambda rank: rank >= 1)
    if config.pad_token_id is not None:
        vocabulary = config.vocab_size
        require("pad_token_id", f"None or below vocab_size ({vocabulary})", lambda id_: -vocabulary <= id_ < vocabulary)
    require("attention_dropout", "from 0 to 1", lambda rate: 0 <= rate <= 1)
    require("qk_rope_head_dim", "even", lambda size: size % 2 == 0)

    heads, experts, groups = config.num_attention_heads, config.n_routed_experts, config.n_group
    require("num_key_value_heads", f"equal to num_attention_heads ({heads})", lambda count: count == heads)
    require(
        "n_group",
        f"a number that splits n_routed_experts ({experts}) into equal groups of two or more",
        lambda count: experts % count == 0 and experts // count >= 2,
    )
    require("topk_group", f"at most n_group ({groups})", lambda count: count <= groups)
    eligible = experts // groups * config.topk_group
    require(
        "num_experts_per_tok",
        f"at most {eligible}, the number of n_routed_experts in topk_group groups",
        lambda count: count <= eligible,
    )
