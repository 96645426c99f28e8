"""Stand-ins for `sbatch`, `srun` and `sacct`, which run each job on this machine. Their state lies beside them."""

import os
import re
import subprocess
import sys
from pathlib import Path


def install(folder):
    """Writes the commands into a new folder for the PATH."""
    folder.mkdir()
    for name in ("sbatch", "srun", "sacct"):
        (folder / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{__file__}" {name} "{folder}" "$@"\n')
        (folder / name).chmod(0o755)
    return folder


def scripts(folder):
    """Returns each submitted script's options, in order."""
    texts = [path.read_text() for path in sorted(folder.glob("*.sh"))]
    return [dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", text, re.MULTILINE)) for text in texts]


def _set_state(folder, job, state):
    (draft := folder / f"{job}.draft").write_text(state)
    draft.replace(folder / f"{job}.state")


def sbatch(folder, script):
    if "--partition=closed" in (text := Path(script).read_text()):
        sys.exit("sbatch: error: invalid partition specified: closed")
    number = str(100 + len(scripts(folder)))
    (folder / f"{number}.sh").write_text(text)
    array = re.search(r"--array=0-(\d+)", text)
    jobs = [f"{number}_{task}" for task in range(int(array[1]) + 1)] if array else [number]
    for job in jobs:
        _set_state(folder, job, "PENDING")
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    subprocess.Popen([sys.executable, "-P", __file__, "run_jobs", folder, *jobs], start_new_session=True, **quiet)
    print(f"Submitted batch job {number}")


def run_jobs(folder, *jobs):
    """Runs them one after another."""
    for job in jobs:
        number, _, task = job.partition("_")
        variables = {"SLURM_JOB_ID": number, "SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
        variables |= {"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": task} if task else {}
        _set_state(folder, job, "RUNNING")
        status = subprocess.run(["bash", folder / f"{number}.sh"], env=os.environ | variables).returncode
        _set_state(folder, job, "FAILED" if status else "COMPLETED")


def srun(folder, unbuffered, output_flag, pattern, *command):
    assert (unbuffered, output_flag) == ("--unbuffered", "--output")
    for mark, name in {"%A": "SLURM_ARRAY_JOB_ID", "%a": "SLURM_ARRAY_TASK_ID", "%j": "SLURM_JOB_ID"}.items():
        pattern = pattern.replace(mark, os.environ.get(name, ""))
    log = os.open(pattern.replace("%t", "0"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(log, descriptor)
    os.execvp(command[0], command)


def sacct(folder, *_):
    print(
        "JobID|State|NodeList", *(f"{path.stem}|{path.read_text()}|here" for path in folder.glob("*.state")), sep="\n"
    )


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
