"""Models to export, with a tokenizer that has merges."""

import torch
from transformers import LlamaTokenizer

from mhc_cli.main import main
from mhc_training.data.tokenizer import bpe_tokenizer, train_bpe
from support.runs import sentences
from support.small_models import stirred_model
from support.xing import AWKWARD_TEXTS, sentencepiece_model

THEIR_ORDER = {"hc_sinkhorn_order": "rows_first", "hc_eps_placement": "divisors"}
CHAT_TEMPLATE = "{% for each in messages %}<{{ each.role }}>{{ each.content }}{% endfor %}<reply>"
CORPUS = sentences(50) + AWKWARD_TEXTS * 20


def small_tokenizer():
    tokenizer = bpe_tokenizer(train_bpe(CORPUS, characters=1, vocab_size=380), max_length=256)
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def llama_tokenizer(folder, **options):
    """As Transformers builds it from a SentencePiece model."""
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return LlamaTokenizer.from_pretrained(folder, add_bos_token=True, **options)


def saved_model(folder, tokenizer=None, **overrides):
    sizes = {"vocab_size": 400, "rms_norm_eps": 1e-6, "moe_intermediate_size": 32}
    model = stirred_model(**sizes | THEIR_ORDER | overrides)
    for name, tensor in model.state_dict().items():
        if "norm" in name or name.endswith("correction_bias"):
            tensor.add_(0.1 * torch.randn_like(tensor))
    model.save_pretrained(folder)
    (tokenizer or small_tokenizer()).save_pretrained(folder)
    return folder


def export(folder, target, *flags, to=None):
    """Returns the GGUF file, or the folder."""
    to = to or folder.with_name(f"{folder.name}-{target}")
    assert main(["export", str(folder), "--format", target, "--output-dir", str(to), *flags]) == 0
    return next(to.glob("*.gguf")) if target == "gguf" else to
