"""A fast tokenizer as GGUF's metadata. llama.cpp splits text by rules of its own, so ours must be one of those."""

import json
import re
from typing import Any

from gguf import GGUFWriter, TokenType
from tokenizers import AddedToken, Tokenizer, normalizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from modeling_mhc.io.loading import end_tokens

_BYTES = "ByteLevel"
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"""
    r"\s*[\r\n]+|\s+(?!\S)|\s+",
)
# This maps a pre-tokenizer's steps to llama.cpp's name for that pre-tokenizer.
_SPLITS = {
    ("gpt-2",): "gpt-2",
    ("digits", "gpt-2"): "smollm",
    (_WORDS % r"\p{N}{1,3}", _BYTES): "llama-bpe",
    (_WORDS % r"\p{N}", _BYTES): "qwen2",
    (*_DEEPSEEK_V3, _BYTES): "deepseek-v3",
}


def add_tokenizer(writer: GGUFWriter, tokenizer: Any, config: Any, generation: Any) -> Tokenizer:
    """Writes the metadata. Returns a tokenizer that is built from that alone, and so tokenises as llama.cpp will."""
    described = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
    if (model := described.get("model", {})).get("type") != "BPE":
        raise _refusal(f"it is {model.get('type', 'not a fast tokenizer')}, and not BPE")
    tokens, types = _vocabulary(described, config.vocab_size)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    normalising, splitting = _steps(described["normalizer"]), _steps(described["pre_tokenizer"])
    if model["byte_fallback"]:
        twin = _add_sentencepiece(writer, model, tokens, [*normalising, *splitting])
    else:
        twin = _add_byte_level(writer, model, normalising, splitting)
        # `_add_byte_level` has checked that llama.cpp has this pre-tokenizer.
        twin.pre_tokenizer = tokenizer.backend_tokenizer.pre_tokenizer
    twin.add_tokens([AddedToken(each["content"], normalized=False) for each in described["added_tokens"]])
    if (start := _add_roles(writer, tokenizer, config, generation)) is not None:
        twin.post_processor = TemplateProcessing(
            "start $A", special_tokens=[{"id": "start", "ids": [start], "tokens": [""]}]
        )
    if isinstance(templates := tokenizer.chat_template, dict):
        writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items()])
    elif templates:
        writer.add_chat_template(templates)
    return twin


def _add_roles(writer: GGUFWriter, tokenizer: Any, config: Any, generation: Any) -> int | None:
    """Returns the token that llama.cpp will put before each text. For a role with no token it would take token 11."""
    ends, slots = end_tokens(tokenizer, generation, config), ("eos", "eot", "eom")
    if len(ends) > len(slots):
        raise ValueError(f"GGUF holds {len(slots)} end tokens, and this model has {ends}. Remove some from its config.")
    if not ends:
        raise ValueError("GGUF needs an end token, and this model has none. Give its tokenizer an eos_token.")
    starts = [*(owner.bos_token_id for owner in (tokenizer, config, generation)), ends[0]]
    roles = dict(zip(slots, ends, strict=False)) | {"unk": tokenizer.unk_token_id, "pad": tokenizer.pad_token_id}
    roles["bos"] = start = next(each for each in starts if each is not None)
    for role, token_id in roles.items():
        if token_id is not None:
            getattr(writer, f"add_{role}_token_id")(token_id)
    opens = tokenizer("a").input_ids[:1] == [start] != tokenizer("a", add_special_tokens=False).input_ids[:1]
    writer.add_add_bos_token(opens)
    writer.add_add_eos_token(False)  # Otherwise llama.cpp would append the end token to every prompt.
    return start if opens else None


def _refusal(reason: str) -> ValueError:
    return ValueError(f"llama.cpp would give other token ids than this model's tokenizer: {reason}.")


def _steps(part: dict[str, Any] | None) -> list[dict[str, Any]]:
    if part is None or part["type"] != "Sequence":
        return [part] if part else []
    return [step for each in part.get("normalizers", part.get("pretokenizers", [])) for step in _steps(each)]


def _vocabulary(described: dict[str, Any], size: int) -> tuple[list[str], list[TokenType]]:
    model = described["model"]
    entries = {index: (token, _type_of(token, model)) for token, index in model["vocab"].items()}
    for added in described["added_tokens"]:
        if added["content"] != model["unk_token"]:
            entries[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    if max(entries) >= size:
        raise _refusal(f"it has {max(entries) + 1:,} tokens, but the model's vocabulary has only {size:,}")
    filled = [entries.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [token for token, _ in filled], [kind for _, kind in filled]


def _type_of(token: str, model: dict[str, Any]) -> TokenType:
    if model["byte_fallback"] and re.fullmatch("<0x[0-9A-F]{2}>", token):
        return TokenType.BYTE
    return TokenType.UNKNOWN if token == model["unk_token"] else TokenType.NORMAL


def _add_byte_level(
    writer: GGUFWriter, model: dict[str, Any], normalising: list[Any], splitting: list[Any]
) -> Tokenizer:
    if other := [step["type"] for step in normalising if step["type"] != "NFC"]:
        raise _refusal(f"it normalises text with {other[0]}")
    name = _SPLITS.get(tuple(map(_split_rule, splitting)))
    if name is None or model["ignore_merges"] != (name == "llama-bpe"):
        raise _refusal("it splits text by other rules than those of GPT-2, SmolLM, Llama 3, Qwen2 and DeepSeek-V3")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    if not model["merges"]:
        raise _refusal("it has no merges, and llama.cpp needs at least one")
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    return Tokenizer(BPE(model["vocab"], list(map(tuple, model["merges"])), ignore_merges=model["ignore_merges"]))


def _split_rule(step: dict[str, Any]) -> str:
    if step["type"] == _BYTES and not step["add_prefix_space"]:
        return "gpt-2" if step["use_regex"] else _BYTES
    if step["type"] == "Digits" and step["individual_digits"]:
        return "digits"
    if step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
        return str(step["pattern"].get("Regex")).replace("\r", r"\r").replace("\n", r"\n")
    return "other"


def _add_sentencepiece(writer: GGUFWriter, model: dict[str, Any], tokens: list[str], steps: list[Any]) -> Tokenizer:
    if other := [step["type"] for step in steps if step["type"] not in ("Prepend", "Replace", "Metaspace", "Split")]:
        raise _refusal(f"it has byte fallback and a {other[0]} step")
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"], start=1)))}
    writer.add_tokenizer_model("llama")
    writer.add_tokenizer_pre("default")
    # llama.cpp merges the pair with the highest score first.
    writer.add_token_scores([-float(ranks.get(token, 0)) for token in tokens])
    has_prefix = any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)
    writer.add_add_space_prefix(has_prefix)
    twin = Tokenizer(BPE(model["vocab"], list(map(tuple, model["merges"])), byte_fallback=True))
    twin.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    )
    return twin
