"""`mhc tokenize` beside `tokenizers` alone, and how soon a run starts from its shards: python benchmarks/shards.py"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenizers import Tokenizer

from corpus import peak_memory, write_corpus
from timing import print_table


def timed(*arguments: object, cache: Path) -> tuple[float, float]:
    """Seconds and resident MB of one `mhc` command, from the start of its process to its end."""
    start = time.perf_counter()
    memory = peak_memory(*arguments, cache=cache)
    return time.perf_counter() - start, memory


def library_seconds(corpus: Path, tokenizer: Path) -> float:
    """`encode_batch` on all cores, on text that is in memory, with nothing kept."""
    texts = [json.loads(line)["text"] for line in corpus.read_text(encoding="utf-8").splitlines()]
    library, start = Tokenizer.from_file(str(tokenizer / "tokenizer.json")), time.perf_counter()
    for first in range(0, len(texts), 1000):
        library.encode_batch(texts[first : first + 1000], add_special_tokens=False)
    return time.perf_counter() - start


def measure(copies: int, tokenizer: Path, folder: Path) -> list[float]:
    write_corpus(corpus := folder / f"{copies}.jsonl", copies)
    shards, cache = folder / f"shards-{copies}", folder / "cache"
    ours, memory = timed("tokenize", corpus, "--tokenizer", tokenizer, "--output-dir", shards, cache=cache)
    run = "train", "--data", shards, "--max-eval-sequences", 8, "--output-dir", folder / f"run-{copies}", "--resume"
    start, resume = (timed(*run, "--max-steps", steps, cache=cache)[0] for steps in (1, 2))
    # The library is timed in a subprocess. Here it would raise our peak memory, which later children inherit.
    library = subprocess.check_output([sys.executable, __file__, corpus, tokenizer])
    return [float(library), ours, memory, start, resume]


if __name__ == "__main__" and len(sys.argv) == 3:
    print(library_seconds(*map(Path, sys.argv[1:])))
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = "--max-steps", 1, "--eval-strategy", "no", "--output-dir", folder / "tokenizer"
        peak_memory("train", *flags, cache=folder / "cache")
        small, large = (measure(copies, folder / "tokenizer", folder) for copies in (1, 10))
    titles = "`encode_batch`, s", "`mhc tokenize`, s", "Its peak memory, MB", "One step, s", "Resuming for one more, s"
    rows = [(title, f"{one:.1f}", f"{ten:.1f}") for title, one, ten in zip(titles, small, large, strict=True)]
    print_table("Token shards", ("", "12 MB", "120 MB"), rows)
    print(
        f"\nOn the extra 108 MB, mhc tokenize has {(large[0] - small[0]) / (large[1] - small[1]):.0%} of the speed "
        "of encode_batch."
    )
