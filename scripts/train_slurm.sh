#!/usr/bin/env bash
# Runs a zoo command under SLURM, a task for each GPU, and requeues it until it is finished.
#
#   sbatch --nodes 2 --ntasks-per-node 4 --gpus-per-node 4 --cpus-per-task 8 --time 4:00:00 \
#       scripts/train_slurm.sh fit cifar10/pccn-gpu --out runs/pccn
#
# The signal must come early enough for a step and a save.
#SBATCH --job-name=zoo
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# One job of an array has the array's own id, which would name all its siblings too.
job=$SLURM_JOB_ID
out=runs/job-$SLURM_JOB_ID
if [[ -n $SLURM_ARRAY_TASK_ID ]]; then
  job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  if [[ " $*" =~ \ --(vary|jobs)[\ =]|^\ fit\ .*--seeds[\ =] ]]; then  # the tasks share one study
    out=runs/job-$SLURM_ARRAY_JOB_ID
  fi
fi

# Some releases of srun do not inherit --cpus-per-task. And --gpus-per-task hides a node's other
# GPUs from a task, which NCCL's direct transfers need.
options=(--kill-on-bad-exit=1)
options+=(${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})
options+=(${SLURM_GPUS_PER_TASK:+--gpu-bind=none})

# The signal comes to this script, since the tasks' exit status would not tell of it: once the
# first has saved and left, srun kills the rest.
trap 'time_is_up=1; scancel --signal=USR1 "$job"' USR1
# When SLURM pre-empts or cancels the job, this script must outlive the tasks while they save.
trap : TERM

# Unless the command has its own --out, the job has one. A signal may come just after the run has
# finished, and the requeued job must then find that run, and not start another.
srun "${options[@]}" zoo "$1" --out "$out" "${@:2}" &
tasks=$!
while kill -0 $tasks 2>/dev/null; do wait $tasks; done  # a signal ends a wait
wait $tasks
status=$?

if ((status && ${time_is_up:-0})); then
  scontrol requeue "$job"
fi
exit $status
