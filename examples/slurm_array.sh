#!/usr/bin/env bash
#SBATCH --job-name=flight-sweep
#SBATCH --array=0-17
#SBATCH --ntasks=1
#SBATCH --gpus=1
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
#
# Three methods, two partitions and three seeds, one cell for each task: sbatch examples/slurm_array.sh
# The same command with --list in place of --cell shows the cells. Submitting it again skips finished ones.
# Some versions of Slurm do not pass --cpus-per-task on to srun, so it is repeated there.

srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-2}" \
  flight train -m --cell "$SLURM_ARRAY_TASK_ID" experiment=fedema_cifar10 output=runs/sweep \
  method=fedbyol,fedu,fedema partition=iid,classes seed=0,1,2 "$@"
status=$?
if [ "$status" -eq 138 ]; then scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"; fi
exit "$status"
