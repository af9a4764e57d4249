#!/bin/bash
# sbatch slurm.sbatch train.py [ARGUMENT...]
#
# Every node needs the muster command. With the torchrun plug-in too, restarts get fresh keys.
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --requeue
set -euo pipefail

export MUSTER_SERVER=${MUSTER_SERVER:-muster.example.com:29501}
export MUSTER_TOKEN_FILE=${MUSTER_TOKEN_FILE:-$HOME/.config/muster/token}

# The job is named after the step, and a requeue gets a new one. If it hangs:
#   muster why slurm-JOBID.0.0
srun muster run -- torchrun --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" "$@"
