#!/usr/bin/env bash
#SBATCH --job-name=flight
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
#
# One run on several nodes, each task a worker: sbatch examples/slurm_many_nodes.sh
# Every node needs the data, and the run folder must be where rank 0 of a requeued job can reach it.
# If the nodes' names resolve to the wrong network, export GLOO_SOCKET_IFNAME.
# --kill-on-bad-exit=0 lets every rank stop in good order, and --wait ends those that are left two minutes after
# the first has gone. Some versions of Slurm do not pass --cpus-per-task on to srun, so it is repeated there.
# torchrun in place of srun's own ranks would pass SIGUSR1 on only if its --signals-to-handle names it.

srun --kill-on-bad-exit=0 --wait=120 --cpus-per-task="${SLURM_CPUS_PER_TASK:-2}" \
  flight train experiment=fedema_cifar10 accelerator=gpu threads=2 clients=20 clients_per_round=8 "$@"
status=$?
if [ "$status" -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
