"""The names of the files."""

MODEL_FILE, CPU_FILE, GPU_FILE = COPIED_FILES = "mhc_model.py", "mhc_cpu_kernels.py", "mhc_triton_kernels.py"

CODE_MARK = "# ---- The model's own connection ----\n"
OUR_NAMES = (  # That such code may use.
    *("Connection", "Constraint", "collapse_streams", "expand_streams"),
    *("register_connection", "register_constraint"),
)


def entry_file(model_type: str) -> str:
    return f"modeling_{model_type}.py"
