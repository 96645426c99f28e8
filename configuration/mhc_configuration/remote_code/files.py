"""The names of the files."""

MODEL_FILE, CPU_FILE, GPU_FILE = COPIED_FILES = "mhc_model.py", "mhc_cpu_kernels.py", "mhc_triton_kernels.py"


def entry_file(model_type: str) -> str:
    return f"modeling_{model_type}.py"
