"""Trains one run. Every refusal comes before the output folder is changed."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from accelerate.utils import wait_for_everyone

from modeling_mhc.io.adapters import find_base
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.processes import check_shared, on_rank_0

from .config.cost.dry_run import Cluster, describe
from .config.cost.estimates import estimate, memory_shortage
from .config.plan import Plan, Record, make_plan
from .config.settings import Settings
from .data.readers.reading import ReadingError
from .data.sources import TokenShards
from .loop.failures import explaining_failures
from .loop.guards import StopOnSignal, runaway_loss
from .loop.preparation import build_model, estimate_tokens, prepare_data
from .loop.saving import CheckResumed, TakeOverFolder, best_saved_step
from .loop.split_trainers import trainer_class
from .loop.trainer import RecipeTrainer
from .recipe import Recipe
from .run_dir.checkpoints import step_of
from .run_dir.folder import Contents, RunFolder
from .run_dir.record import NotTheSameRunError, check_same_plan, describe_data, describe_plan

_logger = logging.getLogger("mhc_training")

_READING_ADVICE = (
    "The run can resume only if it reads the same documents as before, so leave its files as they are. Add the "
    "flag to --resume, or name a converted copy with --data."
)


def dry_run(
    settings: Settings, output_dir: Path | None, *, resume: bool = False, cluster: Cluster | None = None
) -> str:
    """Describes what `train` would take, here or on `cluster`.

    It tokenises only if the number of steps depends on it.
    """
    earlier = RunFolder(output_dir).find_run() if resume and output_dir else None
    cluster = cluster or Cluster()
    if cluster.device_bytes and not {"bf16", "fp16"} & {*settings, *(earlier["settings"] if earlier else ())}:
        # A GPU run would default to bf16.
        settings = {"use_cpu": not torch.accelerator.is_available(), "bf16": True} | settings
    with _advising_on_resume_errors(RunFolder(output_dir or Path()), earlier):
        plan = _plan(settings, output_dir or Path(), earlier, processes=cluster.processes)
        if plan.is_given("num_train_epochs") or all(isinstance(source, TokenShards) for source in plan.sources):
            return describe(plan, cluster, prepare_data(plan, earlier).tokens_by_source())
    return describe(plan, cluster, estimate_tokens(plan))


def train(
    settings: Settings,
    output_dir: Path,
    *,
    resume: bool = False,
    overwrite: bool = False,
    signals: StopOnSignal | None = None,
    preset_recipe: Recipe | None = None,
) -> signal.Signals | None:
    """Leaves the model, its tokenizer and the run's files in `output_dir`. Returns the signal that stopped it early."""
    folder = RunFolder(output_dir)
    seen = folder.contents()
    earlier = folder.find_run() if resume else None
    if overwrite:
        _check_inputs_survive(settings, output_dir)
    elif not resume:
        folder.check_unused()
    with _advising_on_resume_errors(folder, earlier):
        # Planning sets up the process group, so only after it is there a rank 0 to take the lock.
        plan = _plan(settings, output_dir, earlier, bool(earlier and seen.whole_steps), preset_recipe=preset_recipe)
        if plan.args.use_liger_kernel and plan.args.device.type == "cpu":
            raise ValueError("use_liger_kernel needs a GPU, and this run is on a CPU.")
        check_shared(output_dir)
        with _locked_by_rank_0(folder):
            contents = on_rank_0(folder.contents)
            folder.check_unchanged(seen, contents)
            if not (earlier or overwrite):
                on_rank_0(folder.check_unused)
            return _train(plan, folder, contents, earlier, resume, overwrite, signals or StopOnSignal())


@contextmanager
def _locked_by_rank_0(folder: RunFolder) -> Iterator[None]:
    with ExitStack() as stack:
        on_rank_0(lambda: stack.enter_context(folder.locked()))
        yield


@contextmanager
def _advising_on_resume_errors(folder: RunFolder, earlier: Record | None) -> Iterator[None]:
    try:
        yield
    except NotTheSameRunError as error:
        assert earlier is not None
        advice = f"To start a new run from its weights: {folder.restart_command(earlier)}"
        if isinstance(error.__cause__, ReadingError):
            advice = f"{_READING_ADVICE} {advice}"
        raise ValueError(f"Cannot resume: {error}. {advice}") from None


def _train(
    plan: Plan,
    folder: RunFolder,
    contents: Contents,
    earlier: Record | None,
    resume: bool,
    overwrite: bool,
    signals: StopOnSignal,
) -> signal.Signals | None:
    """Trains the run, while the folder's lock is held."""
    checkpoint = _checkpoint_to_resume(folder, contents, plan) if earlier else None
    first_step = step_of(checkpoint) + 1 if checkpoint else 0
    folder.check_room(range(first_step, plan.recipe.max_steps + 1))
    if shortage := memory_shortage(plan, estimate(plan)):
        raise MemoryError(shortage)

    def check_unchanged() -> None:  # Not every file system has locks.
        folder.check_unchanged(contents, folder.contents())

    data = prepare_data(plan, earlier)
    on_rank_0(check_unchanged)
    model = build_model(plan, data, checkpoint)
    record = describe_plan(plan)
    record["data"] = describe_data(
        [part.corpus for part in data.parts], plan.shares, data.own_held_out.corpus if data.own_held_out else None
    ) | {"sequences": data.describe()}
    if plan.mean_length:
        record["data"]["mean_length"] = plan.mean_length
    if earlier and "notice" in earlier:
        _logger.warning(earlier["notice"])
    if checkpoint:
        plan.args.eval_on_start = False
    if earlier and _has_reached_its_end(earlier, plan, checkpoint) and on_rank_0(folder.holds_sound_model):
        record["model_stamp"], record["outcome"] = earlier["model_stamp"], earlier["outcome"]
    was_finished = "outcome" in record

    def save_inputs(path: Path) -> None:
        data.tokenizer.save_pretrained(path)
        if trainer.base:
            trainer.base.save_beside(path, as_if_in=folder.path)

    def prepare_folder() -> None:
        check_unchanged()
        if overwrite:
            folder.clear()
        folder.write_record(record)
        folder.rewind(checkpoint)
        if checkpoint:
            # The last job may have been killed after a save, but before it removed the old checkpoints.
            trainer.checkpoints.remove_old(trainer.state)
        else:
            folder.publish(save_inputs)

    holds_a_run = on_rank_0(lambda: bool(folder.files))
    wait_for_everyone()  # Every rank must finish reading the folder before rank 0 changes it.
    take_over = TakeOverFolder(prepare_folder)
    trainer = trainer_class(plan)(model, plan, data, folder, take_over, signals)
    trainer.place_model(resuming=checkpoint is not None)
    if checkpoint:
        trainer.add_callback(CheckResumed(checkpoint))
    if plan.args.should_save:  # Check again, since tokenising can take hours and may change max_steps.
        folder.check_room(
            range(first_step, plan.recipe.max_steps + 1), *[] if checkpoint else _names_written_by(save_inputs)
        )
    with explaining_failures(folder, trainer):
        if not holds_a_run:
            take_over.now()
        if resume:
            _logger.info(f"Resuming from {checkpoint}" if checkpoint else "No checkpoint yet: starting at step 0")
        with signals.listening():
            trainer.train(str(checkpoint) if checkpoint else None)
            take_over.now()  # This is needed if no step was left to run.
            if not (signals.stopped_by or was_finished):
                cause = runaway_loss(trainer.state.log_history, plan.text_config.vocab_size)
                if cause and not plan.args.load_best_model_at_end:
                    raise FloatingPointError(cause)
                _save_model(trainer, folder, record)
    if plan.args.should_save:
        _report(trainer, folder, record, was_finished)
    return signals.stopped_by


def _has_reached_its_end(earlier: Record, plan: Plan, checkpoint: Path | None) -> bool:
    """Returns whether the run has saved the very model that this plan would save."""
    return (
        checkpoint is not None
        and {"model_stamp", "outcome"} <= earlier.keys()
        and step_of(checkpoint) == earlier["recipe"]["max_steps"] == plan.recipe.max_steps
        and bool(earlier["training_arguments"].get("load_best_model_at_end")) == plan.args.load_best_model_at_end
    )


def _checkpoint_to_resume(folder: RunFolder, contents: Contents, plan: Plan) -> Path | None:
    folder.rows()  # This raises on a damaged metrics.jsonl, before any work is done.
    checkpoint = folder.last_valid_checkpoint(contents)
    if checkpoint is None:
        folder.check_nothing_saved()
    elif step_of(checkpoint) > plan.recipe.max_steps:
        raise ValueError(f"The run is at step {step_of(checkpoint)}, past max_steps ({plan.recipe.max_steps}).")
    return checkpoint


def _names_written_by(save: Callable[[Path], None]) -> list[str]:
    with TemporaryDirectory() as trial:
        save(Path(trial))
        return [path.relative_to(trial).as_posix() for path in Path(trial).rglob("*") if path.is_file()]


def _check_inputs_survive(settings: Settings, output_dir: Path) -> None:
    for key in ("model", "tokenizer"):
        if settings.get(key) and Path(settings[key]).expanduser().resolve().is_relative_to(output_dir.resolve()):
            raise ValueError(f"--overwrite would remove --{key} {settings[key]}. Choose another --output-dir.")


def _plan(
    settings: Settings,
    output_dir: Path,
    earlier: Record | None,
    has_tokenizer: bool = False,
    processes: int | None = None,
    preset_recipe: Recipe | None = None,
) -> Plan:
    if earlier and earlier["settings"].get("lora") and not earlier["model_commit"]:
        earlier["settings"]["model"] = find_base(output_dir, earlier["settings"]["model"])
    plan = make_plan(settings, output_dir, earlier, has_tokenizer, processes, preset_recipe)
    if not plan.args.should_save:
        _logger.setLevel(logging.ERROR)  # Rank 0 logs for all.
    if earlier:
        check_same_plan(earlier, plan)
    return plan


def _save_model(trainer: RecipeTrainer, folder: RunFolder, record: Record) -> None:
    def publish(save: Callable[[Path], None]) -> None:
        def save_without_card(path: Path) -> None:
            save(path)
            # PEFT does not save the generation config with an adapter.
            trainer.unwrapped_model.generation_config.save_pretrained(path)
            (path / "README.md").unlink(missing_ok=True)  # PEFT's blank model card would replace the user's README.

        folder.publish_model(save_without_card)

    def finish_record() -> None:
        # The stamp lets a model card tell whether the folder still holds the model that this run made.
        record["model_stamp"] = ModelSource.find(str(folder.path.absolute()), adapter=None).fingerprint()
        record["outcome"] = _outcome(trainer, folder)
        folder.write_record(record)

    with trainer.as_for_inference():
        trainer.save_final_model(publish)
    on_rank_0(finish_record)  # A barrier could time out while a large model is written and read.


def _outcome(trainer: RecipeTrainer, folder: RunFolder) -> Settings:
    """Returns the step whose weights were saved, and their held-out loss if it was measured."""
    step = (trainer.args.load_best_model_at_end and best_saved_step(trainer.state)) or trainer.state.global_step
    last = next((row for row in folder.rows() if row["step"] == step and "eval_loss" in row), None)
    return {"step": step} | ({"eval_loss": last["eval_loss"]} if last else {})


def _report(trainer: RecipeTrainer, folder: RunFolder, record: Record, was_finished: bool) -> None:
    step = trainer.state.global_step
    if stopped_by := trainer.signals.stopped_by:
        _logger.warning(f"Stopped by {stopped_by.name} and saved at step {step}. Pass --resume to continue.")
        return
    if (loss := record["outcome"].get("eval_loss")) is not None:
        unigram_loss = trainer.data.unigram_loss(trainer.held_out.sequences)
        _logger.info(f"Held-out loss: {loss:.3f} nats (unigram model: {unigram_loss:.3f})")
    _logger.info(
        f"The run had already finished. Its model is in {folder.path}" if was_finished else f"Saved to {folder.path}"
    )
