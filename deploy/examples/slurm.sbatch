#!/bin/bash
# sbatch [--nodes N] [--gpus-per-node N] slurm.sbatch train.py [ARGUMENT...]
#
# Runs a rank for each GPU, or one for each node if the job has no GPUs. See docs/guide/slurm.md.
# The server and the token come from the MUSTER_SERVER and MUSTER_TOKEN_FILE of the shell that
# submits the job, or else from client.toml.
#SBATCH --job-name=train
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
set -euo pipefail

# Slurm supplies the job's name, the number of nodes and each node's rank, so torchrun needs no
# address. If it hangs: muster why JOBID
srun muster run -- torchrun --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" "$@"
