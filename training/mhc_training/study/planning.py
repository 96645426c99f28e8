"""Plans a study's runs, so that they read as many tokens and are scored on the same held-out ones."""

import dataclasses
import math
from enum import Enum
from typing import Any

from mhc_configuration.kinds import kind_of
from mhc_kernels.autograd import is_fused
from modeling_mhc.connections.base import StreamConnection
from modeling_mhc.connections.protocol import KernelConnection
from modeling_mhc.io.loading import short_name
from modeling_mhc.io.sizes import skeleton

from ..config.cost.estimates import estimate, memory_shortage
from ..config.plan import Plan, Record, idle_in_new_run, make_plan, trains_all
from ..config.settings import OPTION, Settings
from ..loop.preparation import prepare_data
from ..recipe import FINE_TUNING, PARTIAL_TUNING_FACTOR, Recipe
from .arms import Arms, is_ignored_by
from .baselines import choose_baselines
from .definition import Definition
from .folders import RunKey
from .grid import Variant

# With this many steps, the default study's nine runs are quick enough for a laptop.
_SHORTER_RUNS = {"tiny": 150, "deep": 150}
_EVALUATIONS = 10
_OF_PRECISION = {"bf16", "fp16", "use_cpu"}
_IMPLIED = ("sequence_length", "global_batch_size", "bf16")  # Other settings can change these.


class Planner:
    """Plans the runs. `begun` has the records of those so far, with which further runs must be comparable.

    Without `runs_here` the runs go to a cluster, so this machine's memory and device say nothing about them.
    """

    def __init__(self, study: Definition, begun: dict[RunKey, Record], runs_here: bool) -> None:
        self._study, self._begun, self._runs_here = study, begun, runs_here
        self.variants = study.grid.variants()
        self.idle: dict[Variant, dict[str, str]] = {}  # The shared settings that each variant cannot use, and why.
        self._plans: dict[Variant, Plan] = {}
        self._facts: dict[Variant, dict[str, Any]] = {}
        # Settings that the study overrides to keep its runs comparable, by preset and arm.
        self._agreed: dict[tuple[str, str], Settings] = {}
        if study.pretrained and FINE_TUNING not in study.recipes:
            study.recipes[FINE_TUNING] = self._fine_tuning_recipe()
        alone = {variant: self.plan(variant) for variant in self.variants}
        for variant, plan in alone.items():
            agreed = self._agreed_precision(variant, plan)
            agreed |= self._agreed_held_out(plan, list(alone.values()))
            if agreed:
                self._agreed[variant.preset, variant.arm] = agreed
                del self._plans[variant]
        self._check_conditions()

    def _fine_tuning_recipe(self) -> Recipe:
        """Returns the recipe of `mhc train --model` under the shared settings, with one epoch by default."""
        shared = {key: value for key, value in self._study.settings.items() if not key.startswith(OPTION)}
        settings = shared | {"hc_kind": "mhc"}
        if budgets := self._study.grid.budgets:
            settings["max_steps"] = max(budgets)
        plan = make_plan(settings, self._study.folder, model_fields=self._model_fields(settings))
        if plan.is_given("num_train_epochs"):
            prepare_data(plan, earlier=None)
        return plan.recipe

    def _model_fields(self, settings: Settings) -> Settings | None:
        return self._study.pretrained.fields_for(settings) if self._study.pretrained else None

    def plan(self, variant: Variant) -> Plan:
        if variant not in self._plans:
            self.idle[variant] = {}
            settings = self.settings_of(variant, seed=0)
            idle = idle_in_new_run(settings, self._study.folder, self._model_fields(settings))
            self.idle[variant] = {key: why for key, why in idle.items() if key not in self._study.arms[variant.arm]}
            plan = self.plan_anew(variant)
            if self._runs_here and (shortage := memory_shortage(plan, estimate(plan))):
                raise MemoryError(shortage)
            self._plans[variant] = plan
        return self._plans[variant]

    def plan_anew(self, variant: Variant) -> Plan:
        """Reads the tokenizer and the config as they are now."""
        settings = self.settings_of(variant, seed=0)
        recipe, fields = self.recipe_of(variant), self._model_fields(settings)
        return make_plan(settings, self._study.folder, preset_recipe=recipe, model_fields=fields)

    def settings_of(self, variant: Variant, seed: int) -> Settings:
        steps = self._own_steps(variant)
        has_curves = variant.max_steps == max(self._study.grid.budgets or [0]) or not variant.max_steps
        defaults: Settings = {
            "eval_steps": math.ceil(steps / _EVALUATIONS) if has_curves else steps,
            "max_eval_sequences": 64,
            "save_total_limit": 1,
        }
        shared = dict(self._study.settings)
        if steps != self.steps(variant):
            shared.pop("warmup_steps", None)  # `recipe_of` converts it to the arm's own steps.
        own = self._study.arms[variant.arm] | {"seed": seed, "max_steps": steps}
        if self._study.pretrained:
            defaults["eval_on_start"] = True  # The loss at step 0 shows that all arms start from the same function.
        else:
            own["preset"] = variant.preset
        rate = {"learning_rate": variant.learning_rate} if variant.learning_rate else {}
        settings = defaults | shared | self._agreed.get((variant.preset, variant.arm), {}) | own | rate
        return {key: value for key, value in settings.items() if key not in self.idle.get(variant, ())}

    def recipe_of(self, variant: Variant) -> Recipe:
        """Returns the preset's recipe. With another batch, it warms up over as many tokens as in the other arms."""
        recipe, steps, own_steps = self._study.recipe(variant.preset), self.steps(variant), self._own_steps(variant)
        shared, own = self._study.settings, self._study.settings | self._study.arms[variant.arm]
        if trains_all(own) != trains_all(shared):
            factor = PARTIAL_TUNING_FACTOR if trains_all(shared) else 1 / PARTIAL_TUNING_FACTOR
            recipe = dataclasses.replace(recipe, learning_rate=float(f"{factor * recipe.learning_rate:.6g}"))
        if own_steps == steps:
            return recipe
        given = {key: value for key, value in self._study.settings.items() if key == "warmup_steps"}
        warmup = recipe.overridden(max_steps=steps, **given).warmup_steps
        if warmup >= 1:
            warmup = math.ceil(warmup * own_steps / steps)
        for key, record in self._begun.items():
            if (key.preset, key.arm, key.max_steps) == (variant.preset, variant.arm, own_steps):
                warmup = record["recipe"]["warmup_steps"]  # All seeds of an arm need the same warm-up.
        return dataclasses.replace(recipe, max_steps=own_steps, warmup_steps=warmup)

    def steps(self, variant: Variant) -> int:
        """Counts steps of the study's batch size, whatever the arm's own is."""
        usual = _SHORTER_RUNS.get(variant.preset, self._study.recipe(variant.preset).max_steps)
        return int(variant.max_steps or self._study.settings.get("max_steps", usual))

    def _own_steps(self, variant: Variant) -> int:
        shared = dataclasses.asdict(self._study.recipe(variant.preset)) | self._study.settings
        arm = shared | self._study.arms[variant.arm]
        tokens, own = (each["global_batch_size"] * each["sequence_length"] for each in (shared, arm))
        steps, left = divmod(self.steps(variant) * tokens, max(1, own))
        if left:
            raise ValueError(
                f"The arm {variant.arm} must read as many tokens as the others, in whole steps of {own:,}."
            )
        return int(steps)

    def _agreed_precision(self, variant: Variant, plan: Plan) -> Settings:
        """Returns the precision setting.

        The default depends on the machine, so a study keeps the one that it began with.
        """

        def is_chosen(arm: str) -> bool:
            return bool(_OF_PRECISION & (self._study.settings | self._study.arms.get(arm, {})).keys())

        earlier = next((record for key, record in self._begun.items() if not is_chosen(key.arm)), None)
        if is_chosen(variant.arm) or (earlier is None and self._runs_here):
            return {}
        in_bf16 = earlier is None or _was_in_bf16(earlier)  # A cluster's runs are on GPUs, where bf16 is the default.
        return {} if in_bf16 == (plan.args.mixed_precision == "bf16") else {"bf16": in_bf16}

    def _agreed_held_out(self, plan: Plan, plans: list[Plan]) -> Settings:
        """Returns the held-out length. Runs with one tokenizer are all scored at one length, the shortest of theirs."""
        if plan.is_given("eval_sequence_length"):
            return {}
        own, vocabulary = plan.recipe.sequence_length, _trained_vocabulary(plan)
        earlier = {
            record["recipe"]["sequence_length"]: record["settings"].get("eval_sequence_length")
            for record in self._begun.values()
            if vocabulary in (None, record["model"]["vocab_size"])
        }
        lengths = {length: held_out or length for length, held_out in earlier.items()}
        planned = [each.recipe.sequence_length for each in plans if _trained_vocabulary(each) == vocabulary]
        length = lengths.get(own) or min(own, *(lengths.values() or planned))
        return {} if length == own else {"eval_sequence_length": length}

    def facts(self, variant: Variant) -> dict[str, Any]:
        """Returns what the report says of its runs, besides their results."""
        if variant not in self._facts:
            plan = self.plan(variant)
            cost = estimate(plan)
            self._facts[variant] = {
                **{"preset": variant.preset, "kind": variant.arm, "steps": self.steps(variant), "tokens": cost.tokens},
                **{"learning_rate": plan.recipe.learning_rate, "is_swept": variant.learning_rate is not None},
                **{"flops": cost.flops, "full_rate_share": _full_rate_share(plan), "held_out": _held_out(plan)},
                **{"parameters": cost.parameters, "is_plain_pytorch": _is_plain_pytorch(plan)},
                **{"trainable_parameters": cost.trainable_parameters, "context": plan.config.max_position_embeddings},
                "model": short_name(self._study.settings.get("model") or "") or None,
            }
        return self._facts[variant]

    def _conditions(self) -> dict[str, list[tuple[int, str]]]:
        """Gives, for each arm's variants, the tokens that it reads and what it is scored on."""
        conditions: dict[str, list[tuple[int, str]]] = {}
        for variant in self.variants:
            facts = self.facts(variant)
            conditions.setdefault(variant.arm, []).append((facts["tokens"], facts["held_out"]))
        return conditions

    def _check_conditions(self) -> None:
        """Refuses a new arm that could not be compared. A stored one goes on, and the report sets it apart."""
        plans = list(map(self.plan, self.variants))
        if len({plan.recipe.sequence_length for plan in plans}) > 1 and plans[0].sources[0].holds_conversations:
            raise ValueError("With conversations, all arms need one sequence_length: another would cut them elsewhere.")
        conditions = self._conditions()
        known = [name for name in conditions if name in self._study.stored_arms] or self._study.grid.kinds[:1]
        for name, own in conditions.items():
            if any(own == conditions[other] for other in known):
                continue
            for (tokens, held_out), (usual_tokens, usual) in zip(own, conditions[known[0]], strict=True):
                if tokens != usual_tokens:
                    raise ValueError(
                        f"The arm {name} would read {tokens:,} tokens, and {known[0]} {usual_tokens:,}, since other "
                        "settings imply their batch or length. Give global_batch_size and sequence_length themselves."
                    )
                if held_out != usual:
                    raise ValueError(
                        f"The arm {name} would be scored on {held_out}, and {known[0]} on {usual}, so their losses "
                        "could not be compared. A study needs one --vocab-size or --tokenizer, and must begin with "
                        "its shortest sequence_length."
                    )

    def arm_settings(self) -> Arms:
        """Returns each arm's value of every setting that an arm sets or implies, whether it sets that one or not."""
        arms = {name: self._study.arms[name] for name in self._study.grid.kinds}
        plans = {name: [self.plan(variant) for variant in self.variants if variant.arm == name] for name in arms}
        implied = [key for key in _IMPLIED if len({_common_value(each, key) for each in plans.values()}) > 1]
        keys = dict.fromkeys([*(key for arm in arms.values() for key in arm), *implied])
        return {
            name: {"hc_kind": arm["hc_kind"]}
            | {key: _common_value(plans[name], key) for key in keys if not is_ignored_by(arm["hc_kind"], key)}
            for name, arm in arms.items()
        }

    def baselines(self) -> dict[str, str | None]:
        return choose_baselines(self.arm_settings(), self._conditions())


def _was_in_bf16(record: Record) -> bool:
    # Accelerate's choice of bf16 shows only in the streams' dtype.
    by_accelerate = record["hc_stream_dtype"] == "bfloat16" and "hc_stream_dtype" not in record["settings"]
    return bool(record["training_arguments"].get("bf16") or by_accelerate)


def _common_value(plans: list[Plan], key: str) -> Any:
    """Returns None for a default that is not known by that name, or that depends on the preset or the budget."""
    first, *others = (_value(plan, key) for plan in plans)
    return first if all(each == first for each in others) else None


def _value(plan: Plan, key: str) -> Any:
    if plan.is_given(key):
        return plan.settings[key]
    if key.startswith(OPTION):
        return plan.config.hc_options[key.removeprefix(OPTION)]
    owner = next((each for each in (plan.recipe, plan.options, plan.args, plan.config) if hasattr(each, key)), None)
    value = getattr(owner, key, None)
    value = value.value if isinstance(value, Enum) else value
    return value if isinstance(value, bool | int | float | str) else None


def _trained_vocabulary(plan: Plan) -> int | None:
    """Returns the size of the tokenizer that the run trains, or None if the study was given one."""
    return None if plan.tokenizer else int(plan.config.vocab_size)


def _held_out(plan: Plan) -> str:
    """Describes a run's held-out tokens in words, which tell the study's held-out sets apart."""
    length, vocabulary = plan.settings.get("eval_sequence_length"), _trained_vocabulary(plan)
    sequences = f"sequences of {length or plan.recipe.sequence_length:,} tokens"
    return f"{sequences} from a vocabulary of {vocabulary:,}" if vocabulary else sequences


def _full_rate_share(plan: Plan) -> float:
    """Returns the share of the steps before the learning rate begins to fall."""
    if schedule := plan.settings.get("lr_scheduler_type"):
        return float(schedule in ("constant", "constant_with_warmup"))
    return plan.recipe.full_rate_share


def _is_plain_pytorch(plan: Plan) -> bool:
    """Returns whether its connections compute their maps, or all that they do, with no kernel of ours."""
    connection = skeleton(plan.config).get_decoder().layers[0].attn_hc
    if isinstance(connection, KernelConnection):
        return connection.backend_for(plan.args.device, plan.stream_dtype) == "reference"
    if not isinstance(connection, StreamConnection):
        return not kind_of(plan.config).is_fused
    source = connection.source(connection.fn, connection.base, connection.scale)
    return not is_fused(connection.backend_for(plan.args.device, plan.stream_dtype), source, connection.num_streams)
