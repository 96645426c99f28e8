"""The peak resident memory of `mhc inspect` on models of about 2 GB: python benchmarks/inspect_memory.py

The program's own memory is that of the same command on a model of the same type with next to no weights.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import print_table

_SIZES = {"vocab_size": 32_000, "hidden_size": 1024, "num_attention_heads": 8, "head_dim": 128}
_EXPERTS = {"n_routed_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 1024, "q_lora_rank": 256}
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 2,
}
MODELS = {
    "mhc_llama": _SIZES | {"num_hidden_layers": 26, "intermediate_size": 4096},
    "deepseek_v4": _SIZES | _EXPERTS | {"num_hidden_layers": 8, "o_groups": 2, "o_lora_rank": 256, "index_n_heads": 4},
}


def save_model(folder: Path, model_type: str, fields: dict[str, int], dtype: str) -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    import modeling_mhc  # noqa: F401
    from mhc_training.data.tokenizer import bpe_tokenizer, train_bpe

    AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields), dtype=dtype).save_pretrained(folder)
    bpe_tokenizer(train_bpe(["a"], characters=1, vocab_size=257), max_length=512).save_pretrained(folder)


def peak_and_size(model_type: str, fields: dict[str, int], dtype: str) -> tuple[int, int]:
    """Gives the command's peak and the weights' size on disk, in bytes. The model is made in another process."""
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, "model")
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            pool.apply(save_model, (model, model_type, fields, dtype))
        flags = ["--max-tokens", "1024", "--device", "cpu", "--output-dir", f"{folder}/report"]
        child = subprocess.Popen([sys.executable, "-m", "mhc_cli", "inspect", model, *flags], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        assert status == 0
        return 1024 * usage.ru_maxrss, sum(path.stat().st_size for path in model.glob("*.safetensors"))


if __name__ == "__main__":
    rows = []
    for model_type, fields in MODELS.items():
        program, _ = peak_and_size(model_type, fields | _TINY, "float32")
        for dtype in ("float32", "bfloat16"):
            peak, size = peak_and_size(model_type, fields, dtype)
            in_float32 = size if dtype == "float32" else 2 * size
            rows.append(
                (
                    model_type,
                    dtype,
                    f"{in_float32 / 1e9:.2f}",
                    f"{program / 1e9:.2f}",
                    f"{(peak - program) / in_float32:.2f}",
                )
            )
    print_table(
        "mhc inspect in float32",
        ("Model", "Stored in", "Weights, GB", "Program, GB", "(Peak - program) / weights"),
        rows,
    )
