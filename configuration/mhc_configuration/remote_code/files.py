"""Names the files of code that a checkpoint carries."""

MODEL_FILE, CPU_FILE, GPU_FILE = COPIED_FILES = "mhc_model.py", "mhc_cpu_kernels.py", "mhc_triton_kernels.py"
SOURCE_FILE = "mhc_connection.py"  # The user's own file, if they asked for it to be saved.


def entry_file(model_type: str) -> str:
    return f"modeling_{model_type}.py"
