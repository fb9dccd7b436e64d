#!/usr/bin/env bash
# Tests --slurm_jobs and scripts/train.sbatch on a real Slurm. Run it through tests/with-slurm.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export GRADWELL=${GRADWELL:-$root/target/release/gradwell}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
export XDG_STATE_HOME=$scratch/state

fail() {
  tail -n 40 ./*.out >&2 || true
  echo "FAILED: $*" >&2
  exit 1
}

await() {
  local deadline=$((SECONDS + 120))
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out waiting for: $*"
    sleep 0.1
  done
}

expect() { [[ $2 == "$3" ]] || fail "$1 is $2, not $3"; }
summary() { python3 -c 'import json, sys; print(json.load(sys.stdin)[sys.argv[1]])' "$2" <"$1/summary.json"; }
state() { squeue --noheader --states all --jobs "$1" --format %T; }
has_ended() { [[ $(state "$1") =~ COMPLETED|FAILED|CANCELLED ]]; }
is_training() { grep -qs 'step [1-9].*examples/s' "slurm-$1.out"; }
submit() { sbatch --parsable "$root/scripts/train.sbatch" --set log.every_secs=0.1 "$@"; }

echo "srun needs nothing else on one node, and threads follow --cpus-per-task"
srun --ntasks 3 --cpus-per-task 1 "$GRADWELL" --slurm_jobs ps=1,worker=2 --log_level debug \
  --config "$root/configs/toy.json" >srun.out 2>&1 || fail "srun exited with $?"
expect "the number of workers with one thread" "$(grep -c 'compute threads: 1\b' srun.out)" 2
rm srun.out

echo "three jobs share the node: one is warned, one is requeued by hand, one is cancelled"
census=(--config "$root/configs/census.json" --set train.mode=sync --set train.batches_per_step=3
  --set train.epochs=3)
warned=$(submit "${census[@]}" --set train.step_delay_ms=40)
(echo id,target && seq -f %g,1000000 0 999) >rows.csv
counting=(--config "$root/configs/count_rows.json" --set data.train=rows.csv)
requeued=$(submit "${counting[@]}" --set train.step_delay_ms=10)
cancelled=$(submit "${counting[@]}" --set train.step_delay_ms=200)

await is_training "$warned"
token=$(cat "gradwell-$warned.token")
expect "the token file's mode" "$(stat -c %a "gradwell-$warned.token")" 600
if grep -qsf "gradwell-$warned.token" /proc/[0-9]*/cmdline; then fail "the secret is in the process list"; fi
# As --signal does before the time limit: to the tasks, not to the batch shell.
scancel --signal USR1 "$warned"
await is_training "$requeued"
scontrol requeue "$requeued"
await is_training "$cancelled"
scancel "$cancelled"

for job in "$warned" "$requeued"; do
  await grep -qs '"stopped"' "runs/slurm-$job/summary.json"
  stopped_at[job]=$(summary "runs/slurm-$job" global_step)
  ((stopped_at[job] > 0)) || fail "job $job saved nothing"
done
"$GRADWELL" "${census[@]}" --model_dir undisturbed >undisturbed.out 2>&1 || fail "the run without Slurm failed"
for job in "$warned" "$requeued"; do
  await has_ended "$job"
  expect "the state of job $job" "$(state "$job")" COMPLETED
  scontrol show job "$job" | grep -w Restarts=1 >/dev/null || fail "job $job was not requeued once"
  grep -q "hosting shard 0 of 1, at step ${stopped_at[job]}\$" "slurm-$job.out" ||
    fail "job $job did not resume at step ${stopped_at[job]}"
done

expect "census's rows_trained" "$(summary "runs/slurm-$warned" rows_trained)" $((3 * 32561))
expect "census's weights" "$(summary "runs/slurm-$warned" weights_sha256)" "$(summary undisturbed weights_sha256)"
visits=$("$GRADWELL" predict --model_dir "runs/slurm-$requeued" rows.csv | awk 'NR > 1 && $1 == 3' | wc -l)
expect "the number of rows trained exactly 3 times" "$visits" 1000
expect "the state of the cancelled job" "$(state "$cancelled")" CANCELLED
expect "the cancelled job's status" "$(summary "runs/slurm-$cancelled" status)" stopped
if grep -rqF "$token" .; then fail "the secret is in a log or a checkpoint"; fi

echo "when a task runs out of memory, the job's own status counts"
# This Slurm has no cgroups. So the test does the killing, and srun's code is made 1, as it is then.
mkdir shim
printf '#!/bin/sh\n%s "$@" || exit 1\n' "$(command -v srun)" >shim/srun
chmod +x shim/srun
short=("${counting[@]}" --set train.epochs=1 --set timeouts.peer_secs=3)
submit_short() { PATH=$PWD/shim:$PATH submit "${short[@]}" --set "train.step_delay_ms=$1"; }
kill_task() { kill -KILL "$(scontrol listpids "$1.0" | awk -v rank="$2" '$5 == rank { print $1 }')"; }
lost_worker=$(submit_short 15)
await is_training "$lost_worker"
kill_task "$lost_worker" 3
lost_ps=$(submit_short 15)
await is_training "$lost_ps"
kill_task "$lost_ps" 0
# Its only worker leads, so nobody is left to write a summary.
lost_leader=$(GRADWELL_ROLES=ps=3,worker=1 submit_short 5)
await is_training "$lost_leader"
kill_task "$lost_leader" 3
diverged=$(submit --config "$root/configs/toy.json" --set optimizer.learning_rate=1e30)

ends() {
  await has_ended "$1"
  scontrol show job "$1" | grep -E "Restarts=$2 .*ExitCode=$3:0" >/dev/null ||
    fail "job $1 did not exit $3 after $2 restarts"
}
ends "$lost_worker" 0 0
ends "$lost_ps" 1 0
ends "$lost_leader" 1 0
ends "$diverged" 0 1
for job in "$lost_worker" "$lost_ps" "$lost_leader"; do
  expect "job $job's rows_trained" "$(summary "runs/slurm-$job" rows_trained)" 1000
done

if [[ -n ${GRADWELL_TORCH_PYTHON:-} ]]; then
  echo "a Python model is saved, though the warning also ends its Python processes"
  echo "{\"model\": {\"python\": \"$root/tests/python/models/noisy.py\"}}" >python.json
  python=(--config python.json --python "$GRADWELL_TORCH_PYTHON" --set train.batches_per_step=3
    --set train.batch_size=5 --set train.epochs=10)
  job=$(submit "${python[@]}" --set train.step_delay_ms=40)
  await is_training "$job"
  scancel --signal USR1 "$job"
  ends "$job" 1 0
  grep -q 'resuming from checkpoint .*, at step [1-9]' "slurm-$job.out" || fail "job $job saved nothing"
  "$GRADWELL" "${python[@]}" --model_dir python >python.out 2>&1 || fail "the run without Slurm failed"
  expect "its weights" "$(summary "runs/slurm-$job" weights_sha256)" "$(summary python weights_sha256)"
fi

echo "a mistake in the job is not retried"
mistaken=$(submit --config missing.json)
ends "$mistaken" 0 2
expect "what is left of the token files" "$(find . -name '*.token')" ""
echo passed
