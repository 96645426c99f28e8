"""One whole run. Every refusal comes before the output folder is changed."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from accelerate.utils import wait_for_everyone

from modeling_mhc.io.adapters import find_base
from modeling_mhc.io.sources import ModelSource
from modeling_mhc.processes import check_shared

from .config.cost.dry_run import Cluster, describe
from .config.cost.estimates import estimate, memory_shortage
from .config.plan import Plan, Record, make_plan
from .config.settings import Settings
from .data.readers.reading import ReadingError
from .data.sources import TokenShards
from .loop.failures import explaining_failures
from .loop.guards import StopOnSignal, runaway_loss
from .loop.preparation import build_model, estimate_tokens, prepare_data
from .loop.saving import TakeOverFolder
from .loop.split_trainers import trainer_class
from .loop.trainer import RecipeTrainer
from .recipe import Recipe
from .run_dir.checkpoints import step_of, whole_checkpoints
from .run_dir.folder import RunFolder
from .run_dir.record import NotTheSameRunError, check_same_plan, describe_data, describe_plan

_logger = logging.getLogger("mhc_training")

_READING_ADVICE = (
    "The run keeps its place only if it reads the same documents as before, so leave its files as they are. Add the "
    "flag to --resume, or name a converted copy with --data."
)


def dry_run(
    settings: Settings, output_dir: Path | None, *, resume: bool = False, cluster: Cluster | None = None
) -> str:
    """What `train` would take, here or on `cluster`. It tokenises only if the number of steps depends on it."""
    earlier = RunFolder(output_dir).find_run() if resume and output_dir else None
    cluster = cluster or Cluster()
    if cluster.device_bytes and not {"bf16", "fp16"} & {*settings, *(earlier["settings"] if earlier else ())}:
        settings = {"use_cpu": not torch.accelerator.is_available(), "bf16": True} | settings  # As on a card.
    with _advising(RunFolder(output_dir or Path()), earlier):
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
    earlier = folder.find_run() if resume else None
    with _advising(folder, earlier):
        return _train(settings, folder, earlier, resume, overwrite, signals, preset_recipe)


@contextmanager
def _advising(folder: RunFolder, earlier: Record | None) -> Iterator[None]:
    try:
        yield
    except NotTheSameRunError as error:
        assert earlier is not None
        advice = f"To start a new run from its weights: {folder.line_to_carry_on(earlier)}"
        if isinstance(error.__cause__, ReadingError):
            advice = f"{_READING_ADVICE} {advice}"
        raise ValueError(f"Cannot resume: {error}. {advice}") from None


def _train(
    settings: Settings,
    folder: RunFolder,
    earlier: Record | None,
    resume: bool,
    overwrite: bool,
    signals: StopOnSignal | None,
    preset_recipe: Recipe | None,
) -> signal.Signals | None:
    output_dir = folder.path
    if overwrite:
        _check_inputs_survive(settings, output_dir)
    elif not resume:
        folder.check_unused()
    has_tokenizer = bool(earlier and whole_checkpoints(output_dir))
    plan = _plan(settings, output_dir, earlier, has_tokenizer, preset_recipe=preset_recipe)
    if plan.args.use_liger_kernel and plan.args.device.type == "cpu":
        raise ValueError("use_liger_kernel needs a GPU, and this run is on a CPU.")
    check_shared(output_dir)
    checkpoint = _checkpoint_to_resume(folder, plan) if earlier else None
    first_step = step_of(checkpoint) + 1 if checkpoint else 0
    folder.check_room(range(first_step, plan.recipe.max_steps + 1))
    if shortage := memory_shortage(plan, estimate(plan)):
        raise MemoryError(shortage)

    data = prepare_data(plan, earlier)
    model = build_model(plan, data.tokenizer, checkpoint)
    record = describe_plan(plan)
    record["data"] = describe_data(
        [part.corpus for part in data.parts], plan.shares, data.own_held_out.corpus if data.own_held_out else None
    ) | {"sequences": data.describe()}
    if earlier and "notice" in earlier:
        _logger.warning(earlier["notice"])
    if checkpoint:
        plan.args.eval_on_start = False

    def save_inputs(path: Path) -> None:
        data.tokenizer.save_pretrained(path)
        if trainer.base:
            trainer.base.save_beside(path, as_if_in=output_dir)

    def prepare_folder() -> None:
        if overwrite:
            folder.clear()
        folder.write_record(record)
        folder.rewind(checkpoint)
        if not checkpoint:
            folder.publish(save_inputs)

    holds_a_run = bool(folder.files)
    wait_for_everyone()  # All have looked at the folder before one changes it.
    take_over = TakeOverFolder(prepare_folder)
    trainer = trainer_class(plan)(model, plan, data, folder, take_over, signals or StopOnSignal())
    trainer.place_model(resuming=checkpoint is not None)
    with folder.locked() if plan.args.should_save else nullcontext():
        if plan.args.should_save:  # Again, since tokenising can take hours, and may decide the steps.
            if not (resume or overwrite):
                folder.check_unused()
            folder.check_room(range(first_step, plan.recipe.max_steps + 1), *[] if checkpoint else _names(save_inputs))
        with explaining_failures(folder, trainer):
            if not holds_a_run:
                take_over.now(plan.args)
            if resume:
                _logger.info(f"Resuming from {checkpoint}" if checkpoint else "No checkpoint yet: starting at step 0")
            with trainer.signals.listening():
                trainer.train(str(checkpoint) if checkpoint else None)
                take_over.now(plan.args)  # If no step was left.
                if not trainer.signals.stopped_by:
                    cause = runaway_loss(trainer.state.log_history, plan.config.vocab_size)
                    if cause and not plan.args.load_best_model_at_end:
                        raise FloatingPointError(cause)
                    _save_model(trainer, folder, record)
        _report(trainer, folder)
    return trainer.signals.stopped_by


def _checkpoint_to_resume(folder: RunFolder, plan: Plan) -> Path | None:
    checkpoint = folder.last_sound_checkpoint()
    if checkpoint is None:
        folder.check_nothing_saved()
    elif step_of(checkpoint) > plan.recipe.max_steps:
        raise ValueError(f"The run is at step {step_of(checkpoint)}, past max_steps ({plan.recipe.max_steps}).")
    return checkpoint


def _names(save: Callable[[Path], None]) -> list[str]:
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
        _logger.setLevel(logging.ERROR)  # The first process speaks for all.
    if earlier:
        check_same_plan(earlier, plan)
    return plan


def _save_model(trainer: RecipeTrainer, folder: RunFolder, record: Record) -> None:
    def publish(save: Callable[[Path], None]) -> None:
        def save_without_card(path: Path) -> None:
            save(path)
            (path / "README.md").unlink(missing_ok=True)  # PEFT's blank form would replace the user's own.

        folder.publish_model(save_without_card)

    with trainer.as_for_inference():
        trainer.save_final_model(publish)
    if trainer.args.should_save:
        # So that a card can tell whether the folder still holds what this run made.
        record["model_stamp"] = ModelSource.find(str(folder.path.absolute()), adapter=None).fingerprint()
        record["outcome"] = _outcome(trainer, folder)
        folder.write_record(record)
    wait_for_everyone()


def _outcome(trainer: RecipeTrainer, folder: RunFolder) -> Settings:
    """The step whose weights were saved, and their held-out loss if it was measured."""
    step = (trainer.args.load_best_model_at_end and trainer.state.best_global_step) or trainer.state.global_step
    last = next((row for row in folder.rows() if row["step"] == step and "eval_loss" in row), None)
    return {"step": step} | ({"eval_loss": last["eval_loss"]} if last else {})


def _report(trainer: RecipeTrainer, folder: RunFolder) -> None:
    if not trainer.args.should_save:
        return
    step = trainer.state.global_step
    if stopped_by := trainer.signals.stopped_by:
        _logger.warning(f"Stopped by {stopped_by.name} and saved at step {step}. Pass --resume to continue.")
        return
    if (loss := _outcome(trainer, folder).get("eval_loss")) is not None:
        unigram_loss = trainer.data.unigram_loss(trainer.held_out.sequences)
        _logger.info(f"Held-out loss: {loss:.3f} nats (unigram model: {unigram_loss:.3f})")
    _logger.info(f"Saved to {folder.path}")
