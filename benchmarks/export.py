"""An exported model in llama.cpp, and the memory that exporting takes. `make bench-export` runs both.

python benchmarks/export.py MODEL | --memory
"""

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from corpus import peak_memory
from mhc_cli.main import main
from mhc_training.data.sources import StateOfTheUnion
from mhc_training.data.tokenizer import bpe_tokenizer, train_bpe
from modeling_mhc import MHCDeepseekV3Config, MHCDeepseekV3ForCausalLM
from modeling_mhc.io.loading import load_model, load_tokenizer
from timing import print_table, print_times, time_interleaved

AWKWARD_TEXTS = [
    "Zoë's café façade, São Paulo, Łódź and cafe\u0301",
    "On 07/04/1776, $1,234,567.89 was 12.5% of 9876543210.",
    "We're sure they'd've said 'twas John's; DON'T you?",
    "   one  two\t\tthree \n\n\n four\r\n\u00a0five   ",
]
PROMPT, NEW_TOKENS, SCORED_TOKENS = 16, 128, 256
F32 = 0  # This is ggml's id for float32. The key-value cache is float16 by default.


@torch.no_grad()
def beside_generate(name: str, folder: Path) -> None:
    from llama_cpp import Llama

    if main(["export", name, "--format", "gguf", "--dtype", "float32", "--output-dir", str(folder)]):
        sys.exit(1)
    model, tokenizer = load_model(name).float(), load_tokenizer(name)
    threads = dict.fromkeys(["n_threads", "n_threads_batch"], torch.get_num_threads())
    options = {"model_path": str(folder / "model-F32.gguf"), "n_ctx": SCORED_TOKENS, "verbose": False} | threads
    exact, usual = Llama(logits_all=True, type_k=F32, type_v=F32, **options), Llama(logits_all=True, **options)

    speech = list(StateOfTheUnion().documents())[-1]
    texts = [*AWKWARD_TEXTS, speech]
    same = sum(exact.tokenize(text.encode()) == tokenizer(text, verbose=False).input_ids for text in texts)
    rows = [("Texts with the same token ids", f"{same} of {len(texts)}")]
    ids = tokenizer(speech, truncation=True, max_length=SCORED_TOKENS, return_tensors="pt").input_ids
    expected = model(ids).logits[0]
    for cache, engine in (("float32", exact), ("float16", usual)):
        engine.eval(ids[0].tolist())
        errors = (torch.tensor(engine.scores[: len(expected)]) - expected).abs()
        rows.append((f"Logit error with a {cache} cache: largest, mean", f"{errors.max():.1e}, {errors.mean():.1e}"))
    print_table(f"llama.cpp beside our model, on {len(expected)} tokens", ("", ""), rows)

    prompt, engine = ids[:, :PROMPT], Llama(**options)

    def in_llama_cpp() -> list[int]:
        engine.reset()
        return [token for _, token in zip(range(NEW_TOKENS), engine.generate(prompt[0].tolist(), temp=0), strict=False)]

    def in_transformers() -> object:
        return model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)

    times = time_interleaved({"llama.cpp": in_llama_cpp, "generate": in_transformers}, 15, torch.device("cpu"))
    print_times(f"{NEW_TOKENS} greedy tokens after {PROMPT}, in float32", times)


def save_fresh_model(layers: int, folder: Path) -> None:
    config = MHCDeepseekV3Config.from_preset("small", num_hidden_layers=layers, vocab_size=512)
    MHCDeepseekV3ForCausalLM(config).save_pretrained(folder)
    bpe_tokenizer(train_bpe(["aa aa"], characters=5, vocab_size=258), max_length=256).save_pretrained(folder)


def memory(folder: Path) -> None:
    rows = []
    for layers in (4, 40):
        # A subprocess's peak memory includes its parent's, so the model is built in another process.
        with ProcessPoolExecutor(1) as child:
            child.submit(save_fresh_model, layers, model := folder / str(layers)).result()
        peaks = [
            peak_memory("export", model, "--format", target, "--output-dir", f"{model}-{target}", cache=folder)
            for target in ("gguf", "xing4_0")
        ]
        size = (model / "model.safetensors").stat().st_size / 1e6
        rows.append((str(layers), *(f"{each:.0f} MB" for each in (size, *peaks))))
    print_table("Peak memory of `mhc export`, at the widths of `small`", ("Layers", "Weights", "gguf", "xing4_0"), rows)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        memory(Path(scratch)) if sys.argv[1] == "--memory" else beside_generate(sys.argv[1], Path(scratch))
