#!/bin/bash
# Runs a job file on every task of an allocation. Ranks beyond the actors and learners become owners.
#
#   sbatch --nodes=2 --ntasks-per-node=3 slurm/job.sbatch dqn_cartpole actors.count=2 learners.count=2
#
# Activate the Python environment first. On GPUs, ask for --gpus-per-node and not --gpus-per-task, which
# hides a learner's GPU from its owner. Set SLURM_MPI_TYPE to pmix for Open MPI, or cray_shasta on a Cray.
#SBATCH --job-name=conduit
#SBATCH --signal=USR1@120
set -euo pipefail

srun --mpi="${SLURM_MPI_TYPE:-pmi2}" --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    python -m conduit_hpc.launch "$@"
