"""Xing4.0's tokenizer without its remote code: a SentencePiece BPE model, rebuilt as a fast tokenizer.

Transformers' own converter puts a space after each user-defined symbol, such as a digit, and so gives other ids.
"""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.tokenization_utils_base import generate_merges

FILES = ("tokenizer.model", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja")
_SETTINGS = ("add_bos_token", "add_eos_token", "chat_template", "model_max_length", "additional_special_tokens")
_SPECIAL = ("bos_token", "eos_token", "pad_token", "unk_token")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


def load_xing_tokenizer(folder: Path) -> PreTrainedTokenizerFast:

    model, *configs, template = (folder / file for file in FILES)
    stored = {key: value for path in configs if path.is_file() for key, value in json.loads(path.read_bytes()).items()}
    if template.is_file():
        stored["chat_template"] = template.read_text(encoding="utf-8")
    backend = _rebuild(model)
    for _, token in sorted(stored.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0])):
        backend.add_tokens([AddedToken(**token | {"normalized": False})])
    special = {key: _content(stored[key]) for key in _SPECIAL if stored.get(key)}
    settings = {key: stored[key] for key in _SETTINGS if key in stored}
    settings["extra_special_tokens"] = list(map(_content, settings.pop("additional_special_tokens", None) or ()))
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special, **settings)


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _rebuild(path: Path) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2  # sentencepiece is optional: it comes with the `xing` extra.

    proto = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())  # type: ignore[attr-defined]
    training, normalising = proto.trainer_spec, proto.normalizer_spec
    if training.model_type != training.BPE or normalising.precompiled_charsmap or normalising.remove_extra_whitespaces:
        raise ValueError(f"{path} is not a Xing4.0 tokenizer, which is BPE with no text normalisation.")
    ids = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    merges = generate_merges({piece: ids[piece] for piece in scores}, scores)
    # With `ignore_merges`, a symbol that has been split off is looked up whole.
    bpe = models.BPE(ids, merges, unk_token=training.unk_piece, fuse_unk=True, byte_fallback=True, ignore_merges=True)
    backend = Tokenizer(bpe)
    has_prefix = normalising.add_dummy_prefix
    backend.normalizer = normalizers.Sequence(
        [*[normalizers.Prepend(_SPACE)] * has_prefix, normalizers.Replace(" ", _SPACE)]
    )
    if symbols := sorted((piece.piece for piece in proto.pieces if piece.type == piece.USER_DEFINED), key=len):
        escaped = ("".join(rf"\x{{{ord(each):x}}}" for each in symbol) for symbol in reversed(symbols))
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(escaped)), "isolated")
    backend.decoder = decoders.Sequence(
        [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(has_prefix))]
    )
    return backend
