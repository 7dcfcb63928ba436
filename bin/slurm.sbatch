#!/bin/bash
# Train on a Slurm cluster, with one task for each card, and go on after a preemption or the time limit.
# The arguments go to `grpo train`, and those of sbatch replace the lines below:
#
#     sbatch --nodes 4 bin/slurm.sbatch --config my-recipe.yaml --ds ds_zero3.json
#
#SBATCH --job-name=grpo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit, the tasks get SIGTERM, on which they save and stop. Change both numbers together.
#SBATCH --signal=TERM@600
signal_seconds=600

# Print a duration of this job, which squeue gives as [[days-]hours:]minutes:seconds, in seconds. Fail on UNLIMITED.
job_seconds() {
    local pattern='^((([0-9]+)-)?([0-9]+):)?([0-9]+):([0-9]+)$'
    [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format "$1") =~ $pattern ]] || return
    local parts=("${BASH_REMATCH[@]}")
    echo $(( ((10#0${parts[3]} * 24 + 10#0${parts[4]}) * 60 + 10#${parts[5]}) * 60 + 10#${parts[6]} ))
}

# Slurm may signal a minute early. A job with a limit that short is signalled as it starts, and would never get further.
is_at_time_limit() {
    local window=$((signal_seconds + 60)) left limit
    left=$(job_seconds %L) && limit=$(job_seconds %l) && ((left <= window && window < limit))
}

is_preempted() {
    scontrol show job "$SLURM_JOB_ID" | grep --quiet 'PreemptTime=[0-9]'
}

# A preemption signals this script too. It must wait while the tasks save.
trap : TERM

srun --kill-on-bad-exit=1 python -m grpo train "$@" --resume auto
code=$?

# A job that no longer runs was cancelled, or Slurm queues it again by itself. The code 143 alone proves nothing: when
# one task fails, the others are ended, and srun returns the highest code.
if [ "$code" = 143 ] && [ "$(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T)" = RUNNING ]; then
    if is_at_time_limit || is_preempted; then
        scontrol requeue "$SLURM_JOB_ID"
    else
        echo "The run stopped, and the job is not queued again. If a task failed, its error is above." >&2
    fi
fi
exit "$code"
