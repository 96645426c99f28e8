#!/bin/bash
#SBATCH --job-name=mhc-27b
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@900
#SBATCH --requeue
#SBATCH --open-mode=append

# sbatch 27b.slurm --data /shared/shards --output-dir /shared/27b
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS LOCAL_WORLD_SIZE=$SLURM_NTASKS_PER_NODE

# On each node's own disk. In a shared home folder, all 64 processes would race to write the same files.
export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-/tmp/triton-$(id -u)-$SLURM_JOB_ID}

# One task for each GPU and no torchrun, which would not pass SIGUSR1 on.
srun --kill-on-bad-exit=1 bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec mhc train "$@"' mhc \
    --preset 27b --fsdp --expert-parallel-size 8 --resume "$@"
status=$?

# 15 minutes before the time ran out, SIGUSR1 made the run save and stop.
if [ "$status" -eq $((128 + $(kill -l USR1))) ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
