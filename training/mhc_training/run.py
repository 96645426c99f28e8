"""One whole run. Every refusal comes before the output folder is touched."""

import errno
import logging
import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import wait_for_everyone
from transformers import set_seed

from mhc_kernels.backends import choose_backend
from modeling_mhc import HyperConnection, MHCDeepseekV3ForCausalLM
from modeling_mhc.loading import load_model
from modeling_mhc.storage import locked

from .checkpoints import step_of, whole_checkpoints
from .data.corpus import Corpus, Sequences
from .estimates import describe, describe_batch, estimate, memory_shortage
from .folder import RunFolder
from .plan import Plan, make_plan
from .record import Record, check_same_corpus, check_same_plan, describe_data, describe_plan
from .settings import Settings
from .trainer import RecipeTrainer

_logger = logging.getLogger("mhc_training")


def dry_run(settings: Settings, output_dir: Path | None, *, resume: bool = False) -> str:
    """What `train` would take. It reads the data only if the number of steps depends on it."""
    earlier = RunFolder(output_dir).find_run()[0] if resume and output_dir else None
    plan = _plan(settings, output_dir or Path(), earlier)
    if "num_train_epochs" in plan.settings:
        _prepare_data(plan, earlier)
    return describe(plan, estimate(plan))


def train(
    settings: Settings, output_dir: Path, *, resume: bool = False, overwrite: bool = False
) -> signal.Signals | None:
    """Leaves the model, its tokenizer and the run's files in `output_dir`. Returns the signal that stopped it early."""
    folder, earlier, checkpoint = RunFolder(output_dir), None, None
    if resume:
        earlier, checkpoint = folder.find_run()
    elif overwrite:
        _check_inputs_survive(settings, output_dir)
    else:
        folder.check_unused()
    plan = _plan(settings, output_dir, earlier, has_tokenizer=checkpoint is not None)
    if checkpoint and step_of(checkpoint) > plan.recipe.max_steps:
        raise ValueError(f"The run is at step {step_of(checkpoint)}, past max_steps ({plan.recipe.max_steps}).")
    if shortage := memory_shortage(plan, estimate(plan)):
        raise MemoryError(shortage)

    sequences = _prepare_data(plan, earlier)
    model = _build_model(plan, sequences.tokenizer, resuming=checkpoint is not None)
    record = describe_plan(plan) | {"data": describe_data(sequences.corpus)}
    if checkpoint:
        plan.args.eval_on_start = False
    wait_for_everyone()  # All have looked at the folder before one changes it.
    trainer = RecipeTrainer(model, plan, sequences, folder)

    with locked(output_dir) if plan.args.should_save else nullcontext():
        if plan.args.should_save:
            if overwrite:
                folder.clear()
            elif not resume:
                folder.check_unused()  # Again, since tokenising can take hours.
        with _explaining_failures(folder, trainer):
            if plan.args.should_save:
                folder.write_record(record)
                folder.rewind(checkpoint)
                if not checkpoint:
                    folder.publish(sequences.tokenizer.save_pretrained)
            wait_for_everyone()
            if resume:
                _logger.info(f"Resuming from {checkpoint}" if checkpoint else "No checkpoint yet: starting at step 0")
            with trainer.signals.listening():
                trainer.train(str(checkpoint) if checkpoint else None)
                if not trainer.signals.stopped_by:
                    _save_model(trainer, folder)
        _report(trainer, folder, sequences)
    return trainer.signals.stopped_by


def _check_inputs_survive(settings: Settings, output_dir: Path) -> None:
    for key in ("model", "tokenizer"):
        if settings.get(key) and Path(settings[key]).expanduser().resolve().is_relative_to(output_dir.resolve()):
            raise ValueError(f"--overwrite would remove --{key} {settings[key]}. Choose another --output-dir.")


def _plan(settings: Settings, output_dir: Path, earlier: Record | None, has_tokenizer: bool = False) -> Plan:
    plan = make_plan(settings, output_dir, earlier, has_tokenizer)
    if not plan.args.should_save:
        _logger.setLevel(logging.ERROR)  # The first process speaks for all.
    if earlier:
        check_same_plan(earlier, plan)
    return plan


def _prepare_data(plan: Plan, earlier: Record | None) -> Sequences:
    config, corpus = plan.config, Corpus(plan.source)
    _logger.info("\n  ".join([f"Data: {plan.source.name}", *corpus.survey.describe()]))
    if earlier:
        check_same_corpus(earlier, corpus)
    tokenizer = plan.tokenizer or corpus.train_tokenizer(config.vocab_size, config.max_position_embeddings)
    sequences = corpus.tokenise(tokenizer, plan.recipe.sequence_length)
    plan.fit_to_epochs(len(sequences.rows))

    held_out = f"{sum(map(len, sequences.held_out.sequences)):,} held out"
    if plan.source.is_streamed:
        _logger.info(f"  Tokens: streamed, {held_out}")
    else:
        passes = plan.recipe.max_steps * plan.recipe.global_batch_size / len(sequences.rows)
        _logger.info(
            f"  Tokens: {len(sequences.rows) * sequences.length:,} to train on ({passes:.3g} passes), {held_out}"
        )
    return sequences


def _build_model(plan: Plan, tokenizer: Any, resuming: bool) -> Any:
    config, start = plan.config, plan.settings.get("model")
    if not start or plan.settings.get("tokenizer"):
        for key in ("bos_token_id", "eos_token_id"):
            setattr(config, key, plan.settings.get(key, getattr(tokenizer, key)))
    set_seed(plan.args.seed)
    if start and not resuming:
        model = load_model(start, config=config, dtype=torch.float32)
    else:
        model = MHCDeepseekV3ForCausalLM(config)
    if plan.settings.get("stream_recompute"):
        model.enable_stream_recompute()
    # Only generation pads with this token. In the config it would zero its embedding.
    model.generation_config.pad_token_id = tokenizer.eos_token_id
    model.generation_config.eos_token_id = config.eos_token_id

    precision = {"no": "float32"}.get(plan.args.mixed_precision, plan.args.mixed_precision)
    _logger.info(
        f"Model: {model.num_parameters():,} parameters, hc_kind={config.hc_kind}, {precision}, "
        f"device: {plan.args.device}, backend: {_backend_in_use(model, plan.args.device)}"
    )
    _logger.info(f"Recipe: {plan.preset}, {describe_batch(plan)}")
    return model


def _backend_in_use(model: Any, device: torch.device) -> str:
    for module in model.modules():
        if isinstance(module, HyperConnection):
            return str(choose_backend(module.backend, device, model.dtype, module.num_streams, module.hidden_size))
    return "none (plain residual connections)"


def _save_model(trainer: RecipeTrainer, folder: RunFolder) -> None:
    weights = trainer.accelerator.get_state_dict(trainer.model)  # All processes take part, if it is sharded.
    if trainer.args.should_save:
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        with trainer.as_for_inference():
            folder.publish(lambda path: model.save_pretrained(path, state_dict=weights))
    wait_for_everyone()


@contextmanager
def _explaining_failures(folder: RunFolder, trainer: RecipeTrainer) -> Iterator[None]:
    """Says what is left of the run, and takes away a checkpoint that was not finished."""

    def what_is_left() -> str:
        whole = whole_checkpoints(folder.path)
        return f"The last whole checkpoint is {whole[-1]}." if whole else "No checkpoint has been saved."

    try:
        yield
    except FloatingPointError as error:
        raise FloatingPointError(f"{error} {what_is_left()} --resume takes a lower --learning-rate.") from None
    except Exception as error:
        # torch.save and safetensors report a failed write in exceptions of their own.
        unfinished = trainer.checkpoints.unfinished
        codes = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        cause = next((os.strerror(code) for code in codes if os.strerror(code) in str(error)), None)
        if cause is None and unfinished is None:
            raise
        free = shutil.disk_usage(folder.path).free / 2**20
        if cause is None:
            cause = os.strerror(errno.ENOSPC) if free < 1 else str(error).partition("\n")[0]
        if unfinished is not None and trainer.args.should_save:
            shutil.rmtree(unfinished, ignore_errors=True)
        raise OSError(
            f"Could not write to {unfinished or folder.path} ({cause}); its disk had "
            f"{free:,.0f} MiB free. {what_is_left()} If the disk is full, make room, then pass --resume."
        ) from error
    finally:
        trainer.progress_bar.close()


def _report(trainer: RecipeTrainer, folder: RunFolder, sequences: Sequences) -> None:
    if not trainer.args.should_save:
        return
    step = trainer.state.global_step
    if stopped_by := trainer.signals.stopped_by:
        _logger.warning(f"Stopped by {stopped_by.name} and saved at step {step}. Pass --resume to continue.")
        return
    if trainer.args.load_best_model_at_end:
        step = trainer.state.best_global_step or step
    for row in folder.rows():
        if row["step"] == step and "eval_loss" in row:
            _logger.info(f"Held-out loss: {row['eval_loss']:.3f} nats (unigram model: {sequences.unigram_loss():.3f})")
    _logger.info(f"Saved to {folder.path}")
