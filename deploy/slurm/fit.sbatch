#!/bin/bash
# sbatch deploy/slurm/fit.sbatch ROWS... --rank K --out FILE
#
# Rank 0 hosts the server, and keeps its state beside FILE. With FILE on a shared file system, a
# job that is pre-empted and requeued resumes where it stopped.
#SBATCH --job-name=eigenstream
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -euo pipefail

hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
exec srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc-per-node="${SLURM_GPUS_ON_NODE:-1}" \
    --max-restarts=3 \
    --rdzv-backend=c10d \
    --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${hosts%%$'\n'*}:$((20000 + SLURM_JOB_ID % 10000))" \
    -m eigenstream fit "$@"
