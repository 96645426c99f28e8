"""Makes a plan's data and model, and says what they are."""

import logging
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase, set_seed

from mhc_kernels.backends import choose_backend
from modeling_mhc.connections.base import StreamConnection
from modeling_mhc.io.loading import load_model
from modeling_mhc.precision import dtype_name

from ..config.estimates import describe_batch
from ..config.plan import Plan, Record
from ..data.corpus import Corpus, train_tokenizer
from ..data.sampling.mixture import Mixture
from ..data.sources import Source
from ..run_dir.record import check_same_data, describe_data

_logger = logging.getLogger("mhc_training")


def prepare_data(plan: Plan, earlier: Record | None) -> Mixture:
    corpora = [_survey(source, holds_out=plan.eval_source is None) for source in plan.sources]
    evaluated = _survey(plan.eval_source, "Held-out data", holds_out=False) if plan.eval_source else None
    if evaluated and any(corpus.survey.digest == evaluated.survey.digest for corpus in corpora):
        raise ValueError(f"--eval-data {evaluated.source.name} is the very text that the run trains on.")
    if evaluated:
        evaluated.survey.held_out = {}  # Its text is scored as it stands.
    if earlier:
        check_same_data(earlier, describe_data(corpora, plan.shares, evaluated))

    config, length, opens = plan.config, plan.recipe.sequence_length, plan.options.began_in_format > 1
    tokenizer = plan.tokenizer or train_tokenizer(corpora, config.vocab_size, config.max_position_embeddings)
    parts = [corpus.tokenise(tokenizer, length, opens, holds_out=evaluated is None) for corpus in corpora]
    own_held_out = evaluated.tokenise(tokenizer, length, opens, holds_out=False) if evaluated else None
    mixture = Mixture(parts, plan.shares, own_held_out, tokenizer, length)
    plan.fit_to_epochs(mixture.rows)
    _logger.info("\n".join(_describe_tokens(plan, mixture)))
    return mixture


def _survey(source: Source, title: str = "Data", *, holds_out: bool) -> Corpus:
    corpus = Corpus(source)
    counts, held_out, *notes = corpus.survey.describe()
    _logger.info("\n  ".join([f"{title}: {source.name}", counts, *[held_out] * holds_out, *notes]))
    return corpus


def _describe_tokens(plan: Plan, mixture: Mixture) -> Iterator[str]:
    held_out = f"{sum(map(len, mixture.held_out(plan.options.max_eval_sequences).sequences)):,} held out"
    sequences = plan.recipe.max_steps * plan.recipe.global_batch_size
    amounts = [
        f"{len(part.rows) * mixture.length:,} to train on ({float(share * sequences / len(part.rows)):.3g} passes)"
        for part, share in zip(mixture.parts, mixture.shares, strict=True)
    ]
    if len(amounts) == 1:
        yield f"  Tokens: {'streamed' if plan.sources[0].is_streamed else amounts[0]}, {held_out}"
        return
    yield f"Tokens: {held_out}"
    for source, share, amount in zip(plan.sources, mixture.shares, amounts, strict=True):
        yield f"  {float(share):.1%} from {source.name}: {amount}"


def build_model(plan: Plan, tokenizer: PreTrainedTokenizerBase, resuming: bool) -> Any:
    config, start = plan.config, plan.options.model
    if not start or plan.options.tokenizer:
        for key in ("bos_token_id", "eos_token_id"):
            if not plan.is_given(key):
                setattr(config, key, getattr(tokenizer, key))
    set_seed(plan.args.seed)
    is_split = plan.layout.is_split  # Its trainer then gives each process its part.
    if start and (not resuming or plan.options.lora):  # An adapter's checkpoint lacks its base.
        placing: dict[str, Any] = {"device_map": "meta", "use_kernels": False} if is_split else {}
        model = load_model(start, config=config, dtype=torch.float32, **placing)
    else:
        with torch.device("meta") if is_split else nullcontext():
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
