"""Every private name of Transformers and Accelerate that the project relies on, and each difference between versions.

The tests of loading, upgrading and parallelism fail if one stops working, and `tests/project` if a private name is used
elsewhere. `make test-oldest` takes the older side of each difference.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, modeling_utils
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.masking_utils import (
    create_bidirectional_sliding_window_mask,
    create_causal_mask,
    create_sliding_window_causal_mask,
)
from transformers.models.gemma3 import modeling_gemma3
from transformers.utils import output_capturing

from mhc_configuration.heads import CLASS_NAMES

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These names have changed since Transformers 5.17.
CACHE = "cache" if "cache" in inspect.signature(create_causal_mask).parameters else "past_key_values"
LINEAR_CACHE = "cache" if CACHE == "cache" else "cache_params"  # The name of linear attention's cache argument.
CHECKPOINTING = (
    "activation_checkpointing"
    if hasattr(PreTrainedModel, "activation_checkpointing_enable")
    else "gradient_checkpointing"
)
# This module's hooks stay on a layer, but act only when outputs are requested.
CAPTURING_HOOKS = "transformers.utils.output_capturing"


def names_cache_as_transformers_does(forward: _Function) -> _Function:
    """Shows the parameter `cache` under the name that `generate` looks for. The function must take both names."""
    signature = inspect.signature(forward)
    if CACHE != "cache":
        shown = [each.replace(name=CACHE) if each.name == "cache" else each for each in signature.parameters.values()]
        vars(forward)["__signature__"] = signature.replace(parameters=shown)
    return forward


def with_cache_argument(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns a layer's keywords with the cache under `cache`, whichever name it came under."""
    if "past_key_values" not in kwargs:
        return kwargs
    others = {name: value for name, value in kwargs.items() if name != "past_key_values"}
    return {"cache": kwargs["past_key_values"]} | others


def for_ple(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords of a Qwen4 layer that its per-layer embedding takes, which in 5.17 are none."""
    return kwargs if CACHE == "cache" else {}


def hidden_state_places(asked: Any, layers: int) -> list[int | None]:
    """Returns the layer that each entry of `hidden_states` enters, or None for one that `asked` does not select.

    `asked` is `output_hidden_states`. The place `layers` is the final norm's output.
    """
    places = range(layers + 1)
    if not hasattr(output_capturing, "resolve_hidden_states_indices") and isinstance(asked, list | tuple | set):
        return [place if place - 1 in asked else None for place in places[1:]]  # 5.17 counts the layers' outputs.
    if not asked:
        return []
    chosen = places if asked is True else [asked] if isinstance(asked, int) else asked
    return [place if place in chosen or place - len(places) in chosen else None for place in places]


def bidirectional_window_mask(config: Any, **inputs: Any) -> Any:
    """Returns the mask of Gemma 3's sliding layers under `use_bidirectional_attention`."""
    if overlay := getattr(modeling_gemma3, "_bidirectional_window_overlay", None):  # 5.17 has a narrower window.
        return create_sliding_window_causal_mask(config, **inputs, or_mask_function=overlay(config.sliding_window))
    return create_bidirectional_sliding_window_mask(config, **inputs)


def use_eager_attention(config: Any) -> None:
    config._attn_implementation = "eager"


def was_loaded_on_its_own(model: PreTrainedModel) -> bool:
    """Returns whether `from_pretrained` returned this very model, and not a head that holds it."""
    return "_weight_conversions" in vars(model)


def enable_checkpointing(model: Any, *args: Any) -> None:
    getattr(model, f"{CHECKPOINTING}_enable")(*args)


def norm_eps(norm: Any) -> float:
    """Returns the epsilon of one of Transformers' RMSNorms."""
    return float(norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps)


def kept_positions(hidden_states: Tensor, logits_to_keep: int | Tensor) -> Any:
    if hasattr(modeling_utils, "slice_logits_to_keep"):
        return modeling_utils.slice_logits_to_keep(hidden_states, logits_to_keep)
    return hidden_states[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]


def initialise(model: PreTrainedModel, module: nn.Module) -> None:
    """Initialises the own tensors of one of a model's modules."""
    model._init_weights(module)


class ModelHooks(PreTrainedModel):
    """Gives public names to the model's private hooks. It comes before a stock model among the base classes."""

    def init_own_weights(self, module: nn.Module) -> bool:
        """Initialises one module. If it returns False, the stock model does that."""
        return False

    def _init_weights(self, module: nn.Module) -> None:
        if not self.init_own_weights(module):
            super()._init_weights(module)

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        # Transformers decides this by reading the class's source file, and the experts are in the stock class's file.
        stock: Any = next(base for base in cls.__mro__ if base.__module__.startswith("transformers.models."))
        return bool(stock._can_set_experts_implementation())

    def _assisted_decoding(self, *args: Any, **kwargs: Any) -> Any:
        """Refuses a cache that is not empty, since assisted decoding feeds the whole prompt again."""
        if (cache := kwargs.get(CACHE)) is not None and (held := int(cache.get_seq_length())):
            raise ValueError(
                f"Drafting (use_mtp, assistant_model or prompt_lookup_num_tokens) needs an empty cache, and this one "
                f"holds {held:,} tokens. Pass the whole text without the cache, or generate without drafting."
            )
        return super()._assisted_decoding(*args, **kwargs)  # type: ignore[misc]


class DraftingHooks:
    """Comes before a stock model among the bases, and gives `generate(use_mtp=True)` its candidates."""

    _drafter_class: Any

    def _assisted_decoding(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Passes the stopping criteria on, which only this method gets. The config is this call's own copy."""
        if (config := kwargs["generation_config"]).use_mtp:
            # Transformers 5.17 would truncate the attention mask, and generate different tokens.
            if kwargs.get("inputs_embeds") is not None:
                raise ValueError("use_mtp needs the prompt as input_ids, and not as inputs_embeds.")
            stops, prompt_length = kwargs["stopping_criteria"], args[0].shape[1]
            config._drafter = self._drafter_class(self, config, kwargs["logits_processor"], stops)
            # Transformers 5.17 applies the criteria to the prompt too, so it would not continue one ending in EOS.
            kwargs["stopping_criteria"] = lambda ids, scores: stops(ids, scores) & (ids.shape[1] > prompt_length)
        return super()._assisted_decoding(*args, **kwargs)  # type: ignore[misc]

    def _get_candidate_generator(self: Any, *args: Any, **kwargs: Any) -> Any:
        drafter = vars(kwargs["generation_config"]).pop("_drafter", None)
        return drafter or super()._get_candidate_generator(*args, **kwargs)  # type: ignore[misc]


def keep_new_names(model: Any, targets: set[str]) -> None:
    """Keeps the names that `key_mapping` gave, which saving would otherwise undo."""
    if targets:
        model._weight_conversions = [
            each for each in model._weight_conversions if not targets & {*each.target_patterns}
        ]


class TrainerHooks:
    """Gives public names to Trainer's private hooks. One that returns False or None leaves its step to Trainer."""

    def load_weights(self, checkpoint: str) -> bool:
        return False

    def load_optimizer(self, checkpoint: str) -> bool:
        """Loads the state of the optimizer and of the learning-rate schedule."""
        return False

    def clip_gradients(self, limit: float) -> Tensor | None:
        """Clips the gradients, and returns their norm from before that."""
        return None

    def on_gradient_norm(self, norm: Tensor | float) -> None:
        """Gets each step's gradient norm before clipping, which Trainer gives to no callback."""

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self.load_weights(resume_from_checkpoint):
            _stock_trainer(self)._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self: Any) -> None:
        if not self.load_weights(self.state.best_model_checkpoint):
            _stock_trainer(self)._load_best_model()

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if not (checkpoint and self.load_optimizer(checkpoint)):
            _stock_trainer(self)._load_optimizer_and_scheduler(checkpoint)

    def _clip_grad_norm(self: Any, model: Any) -> Any:
        norm = self.clip_gradients(self.args.max_grad_norm)
        return _stock_trainer(self)._clip_grad_norm(model) if norm is None else norm

    def _get_grad_norm(self: Any, model: Any, grad_norm: Any = None) -> Any:
        norm = self.clip_gradients(math.inf) if grad_norm is None else grad_norm
        if (norm := _stock_trainer(self)._get_grad_norm(model, norm)) is not None:
            self.on_gradient_norm(norm)
        return norm


def _stock_trainer(trainer: TrainerHooks) -> Any:
    return super(TrainerHooks, trainer)


def declare_modules(model: PreTrainedModel, layers: set[str], in_float32: set[str]) -> None:
    # Transformers would record the streams as hidden states, so our decoder collects those itself.
    recorded = {key: value for key, value in (model._can_record_outputs or {}).items() if key != "hidden_states"}
    registry: Any = output_capturing._CAN_RECORD_REGISTRY
    # Transformers 5.17 keys the registry by class name.
    registry[str(type(model)) if type(registry) is dict else model] = recorded
    model._no_split_modules = layers  # FSDP would not find a layer with the stock class name.
    model._keep_in_fp32_modules_strict = {*(model._keep_in_fp32_modules_strict or ()), *in_float32}


def change_class(module: Any, new_class: type) -> None:
    """Changes the class of one module.

    With a `device_map`, Accelerate's wrapper holds on to the old class's forward.
    """
    module.__class__ = new_class
    if hasattr(module, "_old_forward"):
        module._old_forward = module.__class__.forward.__get__(module)
    elif "forward" in vars(module):  # A module keeps the old forward even after that wrapper is removed.
        del module.forward


def has_foreign_forward(module: Any) -> bool:
    """Returns whether another library has replaced this module's forward, which a new class would not undo."""
    forward = getattr(module, "_old_forward", module.forward)
    return getattr(forward, "__func__", None) is not type(module).forward


def has_only_device_hook(module: Any) -> bool:
    """Returns whether it runs its class's forward pass, with nothing around it but a `device_map`'s moves."""
    hook = getattr(module, "_hf_hook", None)
    return not has_foreign_forward(module) and (hook is None or _only_moves_tensors(hook))


def _only_moves_tensors(hook: Any) -> bool:
    # Compare class names, since a checkpoint's code must run without Accelerate.
    if type(hook).__name__ == "SequentialHook":
        return all(map(_only_moves_tensors, hook.hooks))
    return type(hook).__name__ == "AlignDevicesHook"


def placed_weight(module: Any) -> Tensor:
    """Returns the weight of a module that will not be called. If `device_map` has offloaded it, it is fetched."""
    weight: Tensor = module.weight
    if "_hf_hook" in module.__dict__ and weight.is_meta:
        module._hf_hook.pre_forward(module)
        weight = module.weight
        module._hf_hook.post_forward(module, ())
    return weight


def load_experts_as(stock_type: str, *names: str, also: Sequence[Any] = ()) -> None:
    """Registers the mapping that stacks a checkpoint's per-expert tensors. Without it the experts would stay random."""
    if mapping := get_checkpoint_conversion_mapping(stock_type):
        for name in (f"mhc_{stock_type}", *names):
            register_checkpoint_conversion_mapping(name, [*mapping, *also], overwrite=True)


def register_model(auto_name: str, config: Any, model_class: type) -> None:
    """Registers a model, also in the lists of names from which Trainer learns its task, as `register` does not."""
    getattr(transformers, auto_name).register(config, model_class)
    CLASS_NAMES[auto_name][config.model_type] = model_class.__name__
