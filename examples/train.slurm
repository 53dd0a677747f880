#!/bin/bash
# sbatch examples/train.slurm examples/paper.toml /shared/runs/paper
# A job that is requeued, or submitted again with any number of nodes, resumes from its last checkpoint.
#SBATCH --job-name=ugg4d
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

recipe=$1
output_directory=$2 # on a file system shared by all nodes
head_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export OMP_NUM_THREADS=4

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" torchrun \
    --nnodes "$SLURM_NNODES" --nproc-per-node gpu \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-backend c10d --rdzv-endpoint "$head_node:29500" \
    -m ugg4d train "$recipe" -o "$output_directory"
