#!/bin/bash
# From a checkout on the shared file system, after `make install`:
#   RAY_AUTH_TOKEN=$(openssl rand -hex 32) sbatch yamls/jobs/slurm.sbatch
#SBATCH --job-name=baton
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue

srun --kill-on-bad-exit=0 .venv/bin/python train.py yamls/gsm8k-16gpu.yaml
