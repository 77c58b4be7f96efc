#!/usr/bin/env bash
# From the project's root: sbatch --nodes 2 --gpus-per-node 8 run_scripts/grpo_slurm.sh [FLAGS]
# Ten minutes before its time is up, the job saves and stops. Submit it again, and it continues.
#SBATCH --job-name=open-r1
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
export MASTER_ADDR=${nodes%%$'\n'*} NNODES=$SLURM_JOB_NUM_NODES
# Slurm runs a copy of this file from a folder of its own, so paths start at the folder it was submitted from.
srun --kill-on-bad-exit=0 bash -c 'NODE_RANK=$SLURM_NODEID exec bash run_scripts/grpo_multinode.sh "$@"' node \
  --resume_from_checkpoint auto "$@"
