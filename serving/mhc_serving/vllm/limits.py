"""Refuses what vLLM would fail at or get wrong, before a worker starts, and names the alternative."""

import logging

from mhc_configuration.hc_fields import ModelConfig
from mhc_configuration.upgraded import expert_width_field

_MERGE = (
    "Merge the adapter into its base with PEFT's merge_and_unload() and serve the saved result, or use `mhc serve`."
)


def check_role(is_drafter: bool) -> None:
    """Refuses to be a draft model. vLLM drafts with a model's MTP layers by loading that same model again."""
    if is_drafter:
        raise ValueError(
            "vLLM cannot draft with an mHC model or with its MTP layers, since its drafters pass on one hidden state "
            'and not streams. Use `mhc serve --use-mtp`, or the speculative method "ngram".'
        )


def check_architecture(config: ModelConfig) -> None:
    if expert_width_field(config) and config.hidden_act not in ("silu", "swish"):
        raise ValueError(
            f"vLLM's experts would use SiLU in place of hidden_act {config.hidden_act!r}. Use `mhc serve`."
        )
    if hasattr(config, "kv_lora_rank") and config.v_head_dim > config.qk_nope_head_dim + config.qk_rope_head_dim:
        raise ValueError(
            f"vLLM's attention cannot take values wider than the keys, and v_head_dim is {config.v_head_dim}. "
            "Use `mhc serve`."
        )


def check_context(config: ModelConfig, max_model_len: int) -> None:
    """Refuses a context in which RoPE would rescale, since one user's long request would change the others' answers."""
    by_layer_type = [each for each in config.rope_parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [config.rope_parameters]:
        kind = rope["rope_type"]
        limit = rope["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
        # A sequence's last token is never an input.
        if kind in ("dynamic", "longrope") and max_model_len > limit + 1:
            raise ValueError(
                f"Past {limit} tokens, {kind} RoPE changes with the length, so one request would change the answers "
                f"to the others in its batch. Pass --max-model-len {limit}, or use `mhc serve`."
            )


def check_engine(config: ModelConfig, pipeline_stages: int, has_adapters: bool) -> None:
    if pipeline_stages > 1:
        raise ValueError(
            "vLLM's pipeline passes one hidden state between its stages, but an mHC model has several streams. "
            f"Use --tensor-parallel-size {pipeline_stages} in place of --pipeline-parallel-size."
        )
    if has_adapters and expert_width_field(config):
        raise ValueError(f"vLLM cannot apply LoRA to the experts or the latent attention of an mHC model. {_MERGE}")
    if has_adapters:
        logging.getLogger("mhc_serving").warning(
            "vLLM refuses an adapter that holds connections (modules_to_save), as those of `mhc train --lora` do "
            f"without --freeze-connections. {_MERGE}"
        )


def refuse_inner_states() -> None:
    raise ValueError(
        "This speculative method reads the hidden states between layers, but an mHC model has several streams there. "
        'Use the method "ngram".'
    )
