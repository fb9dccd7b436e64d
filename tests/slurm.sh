#!/usr/bin/env bash
# Tests --slurm_jobs and scripts/train.sbatch on a real Slurm. Run it through scripts/with-slurm.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
export GRADWELL=${GRADWELL:-$root/target/release/gradwell}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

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

echo "a mistake in the job is not retried"
mistaken=$(submit --config missing.json)
await has_ended "$mistaken"
scontrol show job "$mistaken" | grep -E 'Restarts=0 .*ExitCode=2:0' >/dev/null || fail "job $mistaken did not exit 2"
expect "what is left of the token files" "$(find . -name '*.token')" ""
echo passed
