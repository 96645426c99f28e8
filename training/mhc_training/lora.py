"""Cheap ways to tune a pretrained model: LoRA, the connections alone, or both."""

from dataclasses import dataclass
from typing import Any

from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import PreTrainedModel

from mhc_configuration.mtp import is_mtp_weight
from modeling_mhc.connections.base import ALL_CONNECTION_NAMES, is_connection_weight
from modeling_mhc.io.sizes import tower_names

_RANK = 16
# LoRA skips this layer of Inkling's convolutions: PEFT renames its LoRA weights on loading, and loses them.
_MISNAMED_ON_LOADING = ".weight_proj"


def lora_config(model: nn.Module, rank: int = _RANK, *, train_connections: bool = True, **options: Any) -> LoraConfig:
    """Returns PEFT's `LoraConfig` for attention, MLPs, and shared and routed experts. A vision tower is left out.

    Args:
        model: The model that the adapter is for.
        rank: LoRA's rank.
        train_connections: Whether the adapter also trains and saves the whole connections.
        options: Further arguments of `LoraConfig`. Any `modules_to_save` are saved as well as the connections.
    """
    towers = _towers_of(model)
    weights = [name for name, _ in model.named_parameters() if towers.isdisjoint(name.split("."))]
    # Include the parent module's name, or PEFT would match `up_proj` to the experts too, and double their rank.
    linear = {
        ".".join(name.split(".")[-2:]): module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and "layers." in name
        if not is_connection_weight(name) and towers.isdisjoint(name.split("."))
        if not name.endswith(_MISNAMED_ON_LOADING)
    }
    # LoRA targets two things by parameter: stacked experts, which are not separate modules, and a model's own subclass
    # of Linear, as in DeepSeek-V4, which is not a plain matrix product.
    special = {name for name, module in linear.items() if type(module).__module__.startswith("transformers.models.")}
    routed = {"experts." + name.rpartition(".")[2] for name in weights if ".experts." in name}
    parts = {part for name in weights for part in name.split(".")}
    saved = [part for part in ALL_CONNECTION_NAMES if train_connections and part in parts]
    saved += options.pop("modules_to_save", None) or []
    heads = {
        "ForCausalLM": "CAUSAL_LM",
        "ForConditionalGeneration": "CAUSAL_LM",
        "ForSequenceClassification": "SEQ_CLS",
        "ForTokenClassification": "TOKEN_CLS",
        "ForQuestionAnswering": "QUESTION_ANS",
    }
    defaults: dict[str, Any] = {
        "r": rank,
        "lora_alpha": 2 * options.get("r", rank),
        "target_modules": sorted(linear.keys() - special),
        "target_parameters": sorted(routed | {f"{name}.weight" for name in special}) or None,
        "modules_to_save": saved or None,
        "exclude_modules": rf"(.*\.)?({'|'.join(sorted(towers))})\..*" if towers else None,
        "task_type": next((task for head, task in heads.items() if type(model).__name__.endswith(head)), None),
    }
    return LoraConfig(**defaults | options)


def _towers_of(model: nn.Module) -> set[str]:
    return set(tower_names(model)) if isinstance(model, PreTrainedModel) else set()


@dataclass(frozen=True)
class Tuning:
    """The settings that decide which weights `mhc train` changes."""

    lora: bool = False
    lora_rank: int | None = None
    connections_only: bool = False
    freeze_connections: bool = False
    mtp_only: bool = False

    def check_tuning(self, is_pretrained: bool, has_connections: bool, uses_muon: bool) -> None:
        lora, only, frozen = self.lora, self.connections_only, self.freeze_connections
        if (lora or only or frozen) and not is_pretrained:
            raise ValueError("--lora, --connections-only and --freeze-connections tune a trained model. Pass --model.")
        if self.mtp_only and (lora or only or frozen or not is_pretrained):
            raise ValueError(
                "--mtp-only trains the multi-token prediction block and nothing else. It needs --model, and cannot be "
                "combined with --lora, --connections-only or --freeze-connections."
            )
        if only and (lora or frozen):
            raise ValueError(
                "--connections-only cannot be combined with --lora or --freeze-connections. "
                "--lora alone trains adapters and connections."
            )
        if only and not has_connections:
            raise ValueError("--connections-only has nothing to train in a residual model.")
        if self.lora_rank is not None and not (lora and self.lora_rank > 0):
            raise ValueError("lora_rank must be above 0, and needs --lora.")
        if (lora or only) and uses_muon:
            raise ValueError("--optim muon is for the hidden matrices, which --lora and --connections-only freeze.")

    def check_mtp(self, is_trained: bool, is_new: bool) -> None:
        """Checks the settings against the MTP block, which `is_new` if the --model lacks it."""
        if self.mtp_only and not is_trained:
            raise ValueError("--mtp-only needs --num-mtp-layers 1, and an --mtp-loss-weight above 0.")
        if is_new and (self.lora or self.connections_only or not is_trained):
            raise ValueError(
                "A new multi-token prediction block would stay random with --lora, --connections-only or "
                "--mtp-loss-weight 0. Train it first, with --mtp-only."
            )

    def apply_tuning(self, model: PreTrainedModel, revision: str | None = None) -> Any:
        """Returns the model, or PEFT's wrapper of it, which records the `revision` that it has on the Hub."""
        tuned: Any = model
        towers = _towers_of(model)  # Non-text towers stay frozen, since no text goes through them.
        if self.lora:
            config = lora_config(model, self.lora_rank or _RANK, train_connections=not self.freeze_connections)
            tuned = get_peft_model(model, config, revision=revision)
        for name, parameter in tuned.named_parameters():
            is_frozen = self.freeze_connections if is_connection_weight(name) else self.connections_only
            is_left_out = not model.config.mtp_loss_weight if is_mtp_weight(name) else self.mtp_only
            is_left_out = is_left_out or not towers.isdisjoint(name.split("."))
            parameter.requires_grad = (parameter.requires_grad if self.lora else not is_frozen) and not is_left_out
        return tuned
