#!/bin/bash
# From a checkout on the shared file system, after `make install` and `.venv/bin/pip install ".[vllm]"`:
#   RAY_AUTH_TOKEN=$(openssl rand -hex 32) sbatch yamls/jobs/slurm.sbatch
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

srun --kill-on-bad-exit=0 .venv/bin/python train.py yamls/gsm8k-16gpu.yaml
