"""Makes a plan's data and model, and says what they are."""

import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import gather_object
from transformers import GenerationConfig, PreTrainedTokenizerBase, set_seed

from mhc_kernels.autograd import is_fused
from modeling_mhc.connections.base import StreamConnection
from modeling_mhc.connections.protocol import KernelConnection
from modeling_mhc.io.loading import (
    end_tokens,
    fetch_weights,
    is_local,
    load_generation_config,
    load_model,
    load_tokenizer,
    repo_and_revision,
)
from modeling_mhc.io.sizes import language_model_class
from modeling_mhc.io.weights import has_weights, untie_if_stored_apart
from modeling_mhc.layers.fusion import deferred_writes
from modeling_mhc.precision import dtype_name
from modeling_mhc.upgrade.fused.adapter import Adapter

from ..balancing import make_biases_trainable
from ..config.building import set_up_connections
from ..config.cost.estimates import describe_batch
from ..config.plan import Plan, Record
from ..data.chat_format import ChatFormat
from ..data.corpus import Corpus, train_tokenizer
from ..data.readers.conversations import text_of
from ..data.sampling.mixture import Mixture
from ..data.sources import HubDataset, Source, TokenShards
from ..data.tokenizer import opening_tokens, tokenizer_digest
from ..run_dir.record import NotTheSameRunError, changed_fields, check_same_data, check_same_sequences, describe_data

_logger = logging.getLogger("mhc_training")
_CHARACTERS_PER_TOKEN = 4
_SAMPLED_CHARACTERS = 200_000_000  # Reading this much takes a few seconds.


def prepare_data(plan: Plan, earlier: Record | None) -> Mixture:
    try:
        corpora, evaluated = survey_data(plan)
    except ValueError as error:
        if earlier:
            raise NotTheSameRunError(str(error).removesuffix(".")) from error
        raise
    for corpus in corpora:
        _report(corpus, "Data", holds_out=evaluated is None)
    if evaluated:
        _report(evaluated, "Held-out data", holds_out=False)
    if evaluated and any(corpus.survey.digest == evaluated.survey.digest for corpus in corpora):
        raise ValueError(f"--eval-data {evaluated.source.name} is identical to the training data. Pass other text.")
    if evaluated:
        evaluated.survey.held_out = {}  # All of --eval-data is evaluated, so nothing is split off from it.
    if earlier:
        check_same_data(earlier, describe_data(corpora, plan.shares, evaluated))

    _check_one_form([*corpora, *filter(None, [evaluated])])
    counts_tokens_alone = plan.layout.pipeline_size > 1 and not plan.args.average_tokens_across_devices
    if counts_tokens_alone and corpora[0].survey.has_conversations:
        raise ValueError("With conversations, pipeline_parallel_size needs average_tokens_across_devices to be true.")
    config, length = plan.text_config, plan.recipe.sequence_length
    tokenizer = plan.tokenizer or train_tokenizer(corpora, config.vocab_size, config.max_position_embeddings)

    def in_sequences_of(length: int) -> Mixture:
        parts = [corpus.tokenise(tokenizer, length, holds_out=evaluated is None) for corpus in corpora]
        own_held_out = evaluated.tokenise(tokenizer, length, holds_out=False) if evaluated else None
        return Mixture(parts, plan.shares, own_held_out, tokenizer, length)

    mixture = in_sequences_of(length)
    if (eval_length := plan.options.eval_sequence_length or length) != length:
        # The training rows are packed again too, because their counts can decide each source's held-out share.
        mixture.for_evaluation = in_sequences_of(eval_length)
    if earlier:
        check_same_sequences(earlier, mixture.describe())
    plan.mean_length = mixture.mean_length if mixture.chat_format else None
    plan.fit_to_epochs(mixture.rows)
    _logger.info("\n".join([*_describe_tokens(plan, mixture), *_describe_conversations(mixture)]))
    return mixture


def _check_one_form(corpora: list[Corpus]) -> None:
    by_form = {corpus.survey.has_conversations: corpus.source.name for corpus in corpora}
    if len(by_form) > 1:
        raise ValueError(
            f"{by_form[True]} has conversations and {by_form[False]} has text. A run takes one of the two."
        )


def survey_data(plan: Plan) -> tuple[list[Corpus], Corpus | None]:
    """Surveys the training data, and any separate held-out data."""
    return list(map(Corpus, plan.sources)), Corpus(plan.eval_source) if plan.eval_source else None


def changed_input(folder: Path, run: Record, plan: Plan) -> str | None:
    """Names the input that has changed since the run in `folder` was trained, if one has."""
    corpora, evaluated = survey_data(plan)
    now = describe_data(corpora, plan.shares, evaluated)
    for key, name in (("digest", "corpus"), ("eval_digest", "held-out text")):
        if run["data"][key] != now[key]:
            return name
    has_tokenizer = any(folder.glob("tokenizer*"))
    if (
        plan.tokenizer
        and has_tokenizer
        and tokenizer_digest(load_tokenizer(str(folder))) != tokenizer_digest(plan.tokenizer)
    ):
        return "tokenizer"
    opening = opening_tokens(plan.tokenizer) if plan.tokenizer else []
    if run["data"].get("sequences", {}).get("opening", opening) != opening:
        return "start of a document"
    template = run["data"].get("sequences", {}).get("chat_template")
    if template and template != ChatFormat(plan.tokenizer, plan.recipe.sequence_length).digest:
        return "chat template"
    own = {*run["settings"], *plan.settings, "mhc_connection"}  # A study's arms may differ in these fields.
    is_alike = run["preset"] == plan.preset and run["settings"].get("model_config") == plan.options.model_config
    if plan.options.model_config and is_alike and set(changed_fields(run, plan)) - own:
        return "model's config"
    return None


def _report(corpus: Corpus, title: str, holds_out: bool) -> None:
    counts, held_out, *notes = corpus.survey.describe()
    _logger.info("\n  ".join([f"{title}: {corpus.source.name}", counts, *[held_out] * holds_out, *notes]))


def estimate_tokens(plan: Plan) -> list[float]:
    """Estimates each source's tokens, without tokenising. One that is large, or on the Hub, counts as endless."""
    return list(map(_estimate_tokens, plan.sources))


def _estimate_tokens(source: Source) -> float:
    if isinstance(source, TokenShards):
        return Corpus(source).survey.characters / _CHARACTERS_PER_TOKEN
    if any(type(each) is HubDataset for each in source.parts):
        return math.inf
    characters = 0
    for characters in itertools.accumulate(map(len, map(text_of, source.read()))):
        if characters > _SAMPLED_CHARACTERS:
            return math.inf
    return max(1, characters / _CHARACTERS_PER_TOKEN)


def _describe_tokens(plan: Plan, mixture: Mixture) -> Iterator[str]:
    held_out = f"{sum(map(len, mixture.held_out(plan.options.max_eval_sequences).sequences)):,} held out"
    sequences = plan.recipe.max_steps * plan.recipe.global_batch_size
    amounts = [
        f"{tokens:,} to train on ({float(share * sequences / len(part.rows)):.3g} passes)"
        for part, share, tokens in zip(mixture.parts, mixture.shares, mixture.tokens_by_source(), strict=True)
    ]
    if len(amounts) == 1:
        yield f"  Tokens: {'streamed' if plan.sources[0].is_streamed else amounts[0]}, {held_out}"
        return
    yield f"Tokens: {held_out}"
    for source, share, amount in zip(plan.sources, mixture.shares, amounts, strict=True):
        yield f"  {float(share):.1%} from {source.name}: {amount}"


def _describe_conversations(mixture: Mixture) -> Iterator[str]:
    parts = [*mixture.parts, *filter(None, [mixture.own_held_out])]
    for part in parts:
        name = f"{part.corpus.source.short_name}: " * (len(parts) > 1)
        yield from (
            f"  {name}{line}" for line in (part.chat_counts.describe(mixture.length) if part.chat_counts else ())
        )


def build_model(plan: Plan, data: Mixture, checkpoint: Path | None) -> Any:
    config, start, resuming, tokenizer = plan.config, plan.options.model, checkpoint is not None, data.tokenizer
    if not start or _has_other_tokens(plan, tokenizer, resuming):
        for key in ("bos_token_id", "eos_token_id"):
            if not plan.is_given(key):
                setattr(plan.text_config, key, getattr(tokenizer, key))
    if start and not plan.is_released and config.tie_word_embeddings:
        _keep_own_head(plan, checkpoint or fetch_weights(start))
    set_seed(plan.args.seed)
    # A split model is built on the meta device, and the trainer fills each rank's shard.
    is_split = plan.layout.is_split
    if start and (not resuming or plan.options.lora):  # A LoRA checkpoint does not hold the base model.
        placing: dict[str, Any] = {"device_map": "meta", "use_kernels": False} if is_split else {}
        model = load_model(start, keeps_towers=True, config=config, dtype=torch.float32, **placing)
    else:
        with torch.device("meta") if is_split else nullcontext():
            model = language_model_class(config).from_config(config, dtype=torch.float32)
    set_up_connections(model, plan)
    model.generation_config = _generation_config(plan, data, checkpoint)
    if plan.options.lora:
        # Reseed, so that LoRA's initialisation is the same in every arm of a study, whatever loading drew.
        set_seed(plan.args.seed)
    model = plan.options.apply_tuning(model, repo_and_revision(start)[1] if start else None)
    # This must come before DDP or FSDP2 wraps the model. Even at a bias_update_rate of 0, the biases' gradients are
    # needed to log the experts' load.
    make_biases_trainable(model)

    total, trained = model.num_parameters(), model.num_parameters(only_trainable=True)
    counts = f"{total:,} parameters" + f" ({trained:,} trained)" * (trained < total)
    precision = {"no": "float32"}.get(plan.args.mixed_precision, plan.args.mixed_precision)
    if plan.is_released:
        has_kernels = any(isinstance(module, Adapter) for module in model.modules())
        design, backend = f"{config.model_type}, {precision}", "fused" if has_kernels else "Transformers' own"
    else:
        design = f"hc_kind={config.hc_kind}, {precision}, streams: {dtype_name(plan.stream_dtype)}"
        backend = _backend_in_use(model, plan)
    _logger.info(f"Model: {counts}, {design}, device: {plan.args.device}, backend: {backend}")
    _logger.info(f"Recipe: {plan.preset}, {describe_batch(plan)}")
    return model


def _keep_own_head(plan: Plan, folder: Path) -> None:
    """Unties the config if the weights are not tied. Otherwise resuming or sharding would drop one of the two."""
    if has_weights(folder):
        untie_if_stored_apart(plan.config, folder)
    if plan.is_given("tie_word_embeddings") and not plan.config.tie_word_embeddings:
        raise ValueError(f"tie_word_embeddings cannot be set: the head of {plan.options.model} is not its embedding.")


def _has_other_tokens(plan: Plan, tokenizer: PreTrainedTokenizerBase, resuming: bool) -> bool:
    """Returns whether --tokenizer has other tokens than the --model's own. A resumed run's config says which it has."""
    if resuming or not plan.options.tokenizer:
        return False
    try:
        own = load_tokenizer(str(plan.options.model))
    except (OSError, ValueError):  # The model has no tokenizer, which is why --tokenizer was given.
        return True
    return bool(own.eos_token_id != tokenizer.eos_token_id or own.get_vocab().items() - tokenizer.get_vocab().items())


def _generation_config(plan: Plan, data: Mixture, checkpoint: Path | None) -> GenerationConfig:
    """Returns the model's generation config, with the tokens that end a document or a reply in this run added."""
    config, start, tokenizer = plan.text_config, plan.options.model, data.tokenizer
    if checkpoint and (checkpoint / "generation_config.json").is_file():
        return load_generation_config(str(checkpoint))
    # A run can resume after its starting model has been deleted.
    if checkpoint and start and is_local(start) and not Path(start).exists():
        start = None
    generation = load_generation_config(start) if start else GenerationConfig.from_model_config(config)
    if not start or _has_other_tokens(plan, tokenizer, resuming=False):
        generation.bos_token_id, generation.eos_token_id, generation.pad_token_id = config.bos_token_id, None, None
    ends = end_tokens(config) if plan.is_given("eos_token_id") else end_tokens(generation, config, tokenizer)
    if data.chat_format and not plan.is_given("eos_token_id"):
        ends = list(dict.fromkeys([*ends, *data.chat_format.end_token_ids]))
    generation.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    # Set the pad token only for generation. In the model's config it would zero that token's embedding.
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.eos_token_id
    generation.use_cache = True
    return generation


def _backend_in_use(model: Any, plan: Plan) -> str:
    on_kernels = (module for module in model.modules() if isinstance(module, StreamConnection | KernelConnection))
    connection = next(on_kernels, None)
    if connection is None:
        return "none (plain residual connections)" if plan.config.hc_kind == "residual" else "none (plain PyTorch)"
    names = gather_object([connection.backend_for(plan.args.device, plan.stream_dtype)])
    if "reference" in names and len(set(names)) > 1:
        raise ValueError(
            f"Process {names.index('reference')} would run the reference backend, and slow all the others down. Fix "
            "its machine, or set MHC_BACKEND=reference for all."
        )
    if isinstance(connection, KernelConnection):
        fuses_writes = names[0] != "reference"
    else:
        source = connection.source(connection.fn, connection.base, connection.scale)
        fuses_writes = is_fused(names[0], source, connection.num_streams)
    if not fuses_writes:
        return str(names[0])
    may_defer = not plan.args.recomputes_layers and any(deferred_writes(list(model.get_decoder().layers)))
    return f"{names[0]}, fused {'across' if may_defer else 'within'} layers"
