"""Cheap ways to tune a pretrained model: LoRA, the connections alone, or both."""

from typing import TYPE_CHECKING, Any

from torch import nn

from modeling_mhc.pretrained import CONNECTION_NAMES, is_connection_weight

if TYPE_CHECKING:
    from peft import LoraConfig

    from .settings import Settings


def lora_config(model: nn.Module, rank: int = 16, *, train_connections: bool = True, **options: Any) -> "LoraConfig":
    """LoRA on attention, MLPs, and shared and routed experts. The adapter also holds the whole connections.

    `options` go to `LoraConfig`. A `modules_to_save` among them adds to the connections.
    """
    from peft import LoraConfig

    weights = [name for name, _ in model.named_parameters()]
    linear = [name for name, module in model.named_modules() if isinstance(module, nn.Linear) and "layers." in name]
    # PEFT does not find these by itself: they are stacked parameters, and no modules.
    routed = {"experts." + name.rpartition(".")[2] for name in weights if ".experts." in name}
    saved = [part for part in CONNECTION_NAMES if train_connections and any(f"{part}." in name for name in weights)]
    saved += options.pop("modules_to_save", None) or []
    heads = {"ForCausalLM": "CAUSAL_LM", "ForSequenceClassification": "SEQ_CLS"}
    defaults: dict[str, Any] = {
        "r": rank,
        "lora_alpha": 2 * options.get("r", rank),
        "target_modules": sorted({name.rpartition(".")[2] for name in linear}),
        "target_parameters": sorted(routed) or None,
        "modules_to_save": saved or None,
        "task_type": next((task for head, task in heads.items() if type(model).__name__.endswith(head)), None),
    }
    return LoraConfig(**defaults | options)


def check_tuning(settings: "Settings", hc_kind: str, is_sharded: bool) -> None:
    lora, only, frozen = map(settings.get, ("lora", "connections_only", "freeze_connections"))
    if (lora or only or frozen) and not settings.get("model"):
        raise ValueError("--lora, --connections-only and --freeze-connections tune a trained model. Pass --model.")
    if only and (lora or frozen):
        raise ValueError("--connections-only trains nothing else. --lora alone trains adapters and connections.")
    if only and hc_kind == "residual":
        raise ValueError("--connections-only has nothing to train in a residual model.")
    if "lora_rank" in settings and not (lora and settings["lora_rank"] > 0):
        raise ValueError("lora_rank must be above 0, and needs --lora.")
    if lora and is_sharded:
        raise ValueError("--lora runs on one process or on DDP, and not on FSDP2.")


def apply_tuning(model: Any, settings: "Settings") -> Any:
    trains_connections = not settings.get("freeze_connections")
    if settings.get("lora"):
        from peft import get_peft_model

        rank = {"rank": settings["lora_rank"]} if "lora_rank" in settings else {}
        return get_peft_model(model, lora_config(model, **rank, train_connections=trains_connections))
    for name, parameter in model.named_parameters():
        parameter.requires_grad = (
            trains_connections if is_connection_weight(name) else not settings.get("connections_only")
        )
    return model
