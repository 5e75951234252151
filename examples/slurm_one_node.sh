#!/usr/bin/env bash
#SBATCH --job-name=flight
#SBATCH --ntasks=1
#SBATCH --gpus=2
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
#
# One run on one node, with two workers on each GPU: sbatch examples/slurm_one_node.sh
# Slurm requeues a pre-empted job by itself. Two minutes before the time limit it sends SIGUSR1; flight then
# ends with status 138, and the job requeues itself. Either way the same command continues the run.
# Some versions of Slurm do not pass --cpus-per-task on to srun, so it is repeated there.
# torchrun in place of workers= would pass SIGUSR1 on only if its --signals-to-handle names it.

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-8}" \
  flight train experiment=fedema_cifar10 accelerator=gpu workers=4 threads=2 "$@"
status=$?
if [ "$status" -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
