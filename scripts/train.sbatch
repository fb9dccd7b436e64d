#!/usr/bin/env bash
# Trains under Slurm, and requeues itself until the job has finished. See docs/slurm.md.
#
#   sbatch --ntasks 4 --time 60 scripts/train.sbatch --config configs/census.json
#
#SBATCH --job-name=gradwell
#SBATCH --ntasks=4
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append
set -euo pipefail

: "${SLURM_JOB_ID:?submit this script with sbatch}"
gradwell=${GRADWELL:-gradwell}
roles=${GRADWELL_ROLES:-ps=1,worker=$((SLURM_NTASKS - 1))}
max_requeues=${GRADWELL_MAX_REQUEUES:-20}
requeues=${SLURM_RESTART_COUNT:-0}

# The file is for "gradwell status". It is new for each run, and kept out of model_dir.
token_file=$PWD/gradwell-$SLURM_JOB_ID.token
GRADWELL_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export GRADWELL_TOKEN
rm -f "$token_file"
(umask 077 && echo "$GRADWELL_TOKEN" >"$token_file")
output=$(mktemp)
trap 'rm -f "$token_file" "$output"' EXIT

# Slurm signals the tasks itself. This shell only has to outlive their checkpoint.
ended_by_slurm=false
trap 'ended_by_slurm=true' TERM

# A requeued job keeps its number, and so its model_dir. Slurm never restarts a single task, so
# waiting long for one is pointless. Flags given to this script come last, and win.
code=0
srun --label --export=ALL --distribution=block --kill-on-bad-exit=0 --wait=0 \
  ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
  "$gradwell" --slurm_jobs "$roles" --model_dir "runs/slurm-$SLURM_JOB_ID" \
  --set timeouts.peer_secs=60 "$@" | (trap '' TERM && exec tee "$output") || code=$?

# srun gives the worst task's code, or 1 if any task ran out of memory. The job's own code is in the
# summary that its leader prints. Without one, the leader itself may have been killed.
job_code=$(sed -n 's/^ *[0-9]*: {.*"exit_code":\([0-9]*\).*/\1/p' "$output" | tail -n 1)
if [[ -n $job_code ]]; then
  code=$job_code
elif ((code == 1)); then
  code=137
fi

# A cancelled job must stay so, and one that is being requeued needs no help.
if ((code >= 128)) && ! $ended_by_slurm &&
  [[ $(squeue --noheader --jobs "$SLURM_JOB_ID" --format %T) == RUNNING ]]; then
  if ((requeues < max_requeues)); then
    echo "train.sbatch: gradwell exited with $code; requeueing ($((requeues + 1)) of $max_requeues)" >&2
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "train.sbatch: gradwell exited with $code, and GRADWELL_MAX_REQUEUES ($max_requeues) is used up" >&2
  fi
fi
exit "$code"
