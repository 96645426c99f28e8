"""Adapters that PEFT has saved, with weights far from their initial values."""

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM


def saved_adapter(base, folder, config, vocab_size=None, **options):
    """Returns PEFT's model as it was saved, whose logits are the right ones."""
    model = AutoModelForCausalLM.from_pretrained(base, **options)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    adapted = get_peft_model(model, config(model) if callable(config) else config)
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, adapted.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    adapted.save_pretrained(folder)
    return adapted.eval()
