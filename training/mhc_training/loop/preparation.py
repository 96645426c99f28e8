"""Makes a plan's data and model, and says what they are."""

import logging
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed

from mhc_kernels.backends import choose_backend
from modeling_mhc.connections.base import StreamConnection
from modeling_mhc.io.loading import load_model
from modeling_mhc.precision import dtype_name

from ..config.estimates import describe_batch
from ..config.plan import Plan, Record
from ..data.corpus import Corpus, Sequences
from ..run_dir.record import check_same_corpus

_logger = logging.getLogger("mhc_training")


def prepare_data(plan: Plan, earlier: Record | None) -> Sequences:
    config, corpus = plan.config, Corpus(plan.source)
    _logger.info("\n  ".join([f"Data: {plan.source.name}", *corpus.survey.describe()]))
    if earlier:
        check_same_corpus(earlier, corpus)
    tokenizer = plan.tokenizer or corpus.train_tokenizer(config.vocab_size, config.max_position_embeddings)
    sequences = corpus.tokenise(tokenizer, plan.recipe.sequence_length, opens=plan.options.began_in_format > 1)
    plan.fit_to_epochs(len(sequences.rows))
    if limit := plan.options.max_eval_sequences:
        sequences.held_out = sequences.held_out.thinned_to(limit)

    held_out = f"{sum(map(len, sequences.held_out.sequences)):,} held out"
    if plan.source.is_streamed:
        _logger.info(f"  Tokens: streamed, {held_out}")
    else:
        passes = plan.recipe.max_steps * plan.recipe.global_batch_size / len(sequences.rows)
        _logger.info(
            f"  Tokens: {len(sequences.rows) * sequences.length:,} to train on ({passes:.3g} passes), {held_out}"
        )
    return sequences


def build_model(plan: Plan, tokenizer: PreTrainedTokenizerBase, resuming: bool) -> Any:
    config, start = plan.config, plan.options.model
    if not start or plan.options.tokenizer:
        for key in ("bos_token_id", "eos_token_id"):
            if not plan.is_given(key):
                setattr(config, key, getattr(tokenizer, key))
    set_seed(plan.args.seed)
    if start and (not resuming or plan.options.lora):  # An adapter's checkpoint lacks its base.
        model = load_model(start, config=config, dtype=torch.float32)
    else:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.set_hc_stream_dtype(plan.stream_dtype)
    if plan.options.stream_recompute:
        model.enable_stream_recompute()
    # Only generation pads with this token. In the config it would zero its embedding.
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    model.generation_config.eos_token_id = config.eos_token_id
    model = plan.options.apply_tuning(model)

    total, trained = model.num_parameters(), model.num_parameters(only_trainable=True)
    counts = f"{total:,} parameters" + f" ({trained:,} trained)" * (trained < total)
    precision = {"no": "float32"}.get(plan.args.mixed_precision, plan.args.mixed_precision)
    _logger.info(
        f"Model: {counts}, hc_kind={config.hc_kind}, {precision}, streams: {dtype_name(plan.stream_dtype)}, "
        f"device: {plan.args.device}, backend: {_backend_in_use(model, plan.args.device, plan.stream_dtype)}"
    )
    _logger.info(f"Recipe: {plan.preset}, {describe_batch(plan)}")
    return model


def _backend_in_use(model: Any, device: torch.device, dtype: torch.dtype) -> str:
    for module in model.modules():
        if isinstance(module, StreamConnection):
            return str(choose_backend(module.backend, device, dtype, module.num_streams, module.hidden_size))
    return "none (plain residual connections)"
