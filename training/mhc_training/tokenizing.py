"""`mhc tokenize`: writes a corpus as token shards, once for all the runs that will read it."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Iterator
from functools import partial
from operator import itemgetter
from pathlib import Path

from accelerate.utils import patch_environment
from transformers import PreTrainedTokenizerBase

from modeling_mhc.io.formats import SHARDS
from modeling_mhc.io.output_folder import OutputFolder
from modeling_mhc.io.reading import exists, retrying
from modeling_mhc.io.storage import write_json

from .data.corpus import Corpus
from .data.files import SHARDS_MANIFEST
from .data.shards import BLOCK, HELD_OUT, Manifest, Shard, read_manifest
from .data.sources import Source, TokenShards
from .data.survey import progress
from .data.tokenizer import load_training_tokenizer, opening_tokens, tokenizer_digest

_logger = logging.getLogger("mhc_training")

_SHARD_CHARACTERS = 1 << 24  # Shards are larger only for a huge corpus. A killed job loses the work on one shard.
_MAX_SHARDS = 1024  # A run checks every shard as it starts, so this limit bounds the start-up time.
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")


def write_shards(source: Source, tokenizer_name: str, output_dir: Path, workers: int) -> None:
    """Keeps the sound shards of the same work that the folder holds, and writes the rest."""
    for each in source.parts:
        if isinstance(each, TokenShards):
            raise ValueError(f"{each.name} is tokenised already. Name the text that it was made from.")
    if source.is_streamed:
        raise ValueError("--stream does not apply: tokenising reads the data twice, so it must be downloaded.")
    tokenizer, folder = load_training_tokenizer(tokenizer_name), OutputFolder(output_dir, "tokenize")
    folder.check_free([SHARDS_MANIFEST, *_TOKENIZER_FILES, *(path.name for path in output_dir.glob("[!.]*.tokens"))])
    corpus = Corpus(source)
    if corpus.survey.has_conversations:
        raise ValueError(f"{source.name} has conversations, and shards hold only text. Pass it to mhc train as it is.")
    _logger.info("\n  ".join([f"Data: {source.name}", *corpus.survey.describe()]))

    # Each worker has a batch of its own, so the library's own threads would only compete with them.
    with folder.locked(), patch_environment(TOKENIZERS_PARALLELISM="false"):
        manifest, kept = _manifest(corpus, tokenizer, output_dir), 0
        folder.publish(tokenizer.save_pretrained)
        folder.claim(SHARDS_MANIFEST)
        write_json(output_dir / SHARDS_MANIFEST, manifest)
        packing = partial(
            corpus.packing(tokenizer, manifest["opening"]), repeats_special_tokens=manifest["repeat_special_tokens"]
        )
        for name, documents in _documents_by_shard(corpus):
            shard = Shard.of(output_dir, manifest, name)
            if name in manifest["tokens"] and _is_intact(shard):
                kept += 1
                continue
            folder.claim(name)
            manifest["tokens"][name] = shard.write(packing(documents, length=BLOCK, workers=workers))
            write_json(output_dir / SHARDS_MANIFEST, manifest)
        write_json(output_dir / SHARDS_MANIFEST, manifest | {"finished": True})
    counts = manifest["tokens"]
    shards = f"{len(counts):,} shards" + f", {kept:,} of them kept from before" * (kept > 0)
    _logger.info(f"Saved {sum(counts.values()):,} tokens to {output_dir}, in {shards}")


def _manifest(corpus: Corpus, tokenizer: PreTrainedTokenizerBase, output_dir: Path) -> Manifest:
    manifest: Manifest = {
        "format_version": SHARDS.version,
        "finished": False,
        "tokenizer_digest": tokenizer_digest(tokenizer),
        "opening": opening_tokens(tokenizer),
        "dtype": "<u2" if max(tokenizer.get_vocab().values()) < 2**16 else "<u4",
        "tokens": {},  # Each shard's token count, in order.
        "special_tokens": corpus.source.options.special_tokens,
        "repeat_special_tokens": False,
        # The notes are dropped because they contain local paths.
        "survey": dataclasses.asdict(corpus.survey) | {"notes": []},
    }
    del manifest["survey"]["has_conversations"]  # Shards never hold conversations.
    if not exists(output_dir / SHARDS_MANIFEST):
        return manifest
    earlier = read_manifest(output_dir)
    if any(earlier[key] != manifest[key] for key in ("tokenizer_digest", "opening")):
        raise FileExistsError(f"{output_dir} holds another tokenizer's shards. Choose another --output-dir.")
    if earlier["survey"]["digest"] != corpus.survey.digest:
        raise FileExistsError(f"{output_dir} holds the shards of another corpus. Choose another --output-dir.")
    if (had := earlier["special_tokens"]) != manifest["special_tokens"]:
        raise FileExistsError(f"{output_dir} was made with --special-tokens {had}. Pass that, or another --output-dir.")
    return earlier


def _documents_by_shard(corpus: Corpus) -> Iterator[tuple[str, Iterable[str]]]:
    """Groups the documents by shard. The text alone decides where a shard ends, so any one can be written again."""
    survey, held_out = corpus.survey, {}
    size = max(_SHARD_CHARACTERS, survey.characters // _MAX_SHARDS + 1)

    def numbered() -> Iterator[tuple[int, str]]:
        characters = 0
        for document in progress(corpus.source.documents(), "Tokenising", survey.characters):
            training, held = survey.split(document)
            if held:
                held_out[document] = held
            if training.strip():
                yield characters // size, training
                characters += len(training)

    for number, group in itertools.groupby(numbered(), key=itemgetter(0)):
        yield f"train-{number:04}.tokens", map(itemgetter(1), group)
    yield HELD_OUT, held_out.values()


def _is_intact(shard: Shard) -> bool:
    try:
        retrying(lambda _: shard.check(), shard.path)
    except ValueError:
        _logger.warning(f"{shard.path} is damaged, and will be rewritten.")
        return False
    return True
