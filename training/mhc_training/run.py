"""One whole run: tokenizer, data, model, training, saving."""

import logging
from pathlib import Path

import torch
from transformers import set_seed

from mhc_kernels.backends import choose_backend
from modeling_mhc import HyperConnection, MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM

from .corpus import Corpus
from .preflight import check_memory, check_output_dir
from .recipe import Recipe
from .sequences import PackedSequences, unigram_loss
from .tokenizer import train_tokenizer
from .trainer import RecipeTrainer, training_arguments

_logger = logging.getLogger("mhc_training")


def train(
    config: MHCDeepseekV3Config, recipe: Recipe, corpus: Corpus, output_dir: Path, *, seed: int, stream_recompute: bool
) -> None:
    """Leaves the model, its tokenizer and `metrics.jsonl` in `output_dir`."""
    check_output_dir(output_dir)
    args = training_arguments(recipe, output_dir, seed)
    if not args.should_save:
        _logger.setLevel(logging.WARNING)  # The first process speaks for all.
    check_memory(config, args.device)
    output_dir.mkdir(parents=True, exist_ok=True)

    tokenizer = train_tokenizer(corpus.train, config.vocab_size, config.max_position_embeddings)
    train_set, held_out = (PackedSequences(documents, tokenizer, recipe.sequence_length) for documents in corpus)
    _logger.info(
        f"Data: {len(corpus.train)} documents ({train_set.tokens.numel():,} tokens) to train on, "
        f"{len(corpus.held_out)} ({held_out.tokens.numel():,} tokens) held out"
    )

    set_seed(seed)
    config.bos_token_id = config.eos_token_id = tokenizer.eos_token_id
    model = MHCDeepseekV3ForCausalLM(config)
    if stream_recompute:
        model.enable_stream_recompute()
    # Only generation pads with this token. In the config it would zero its embedding.
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    _logger.info(
        f"Model: {model.num_parameters():,} parameters, hc_kind={config.hc_kind}, "
        f"device: {args.device}, backend: {_backend_in_use(model, args.device)}"
    )

    trainer = RecipeTrainer(model, args, recipe, train_set, held_out)
    trainer.train()

    if args.should_save:
        model.config.use_cache = True  # Trainer turned it off.
        model.save_pretrained(output_dir)
        tokenizer.save_pretrained(output_dir)
    loss, baseline = trainer.metrics_file.last_row["eval_loss"], unigram_loss(train_set, held_out, len(tokenizer))
    _logger.info(f"Held-out loss: {loss:.3f} nats (unigram model: {baseline:.3f}). Saved to {output_dir}")


def _backend_in_use(model: MHCDeepseekV3ForCausalLM, device: torch.device) -> str:
    for module in model.modules():
        if isinstance(module, HyperConnection):
            return str(choose_backend(module.backend, device, model.dtype, module.num_streams, module.hidden_size))
    return "none (plain residual connections)"
