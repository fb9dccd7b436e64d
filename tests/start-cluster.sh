#!/usr/bin/env bash
# Tests scripts/start-cluster and scripts/start-node against an sshd of its own on loopback.
# Needs the release build, Python and Debian's openssh-server. GRADWELL_TORCH_PYTHON adds a Python model.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
remote="$scratch/the host's folder"
log=$scratch/log
sshd='' starter=''

clean_up() {
  for pid in $starter $sshd; do kill "$pid" 2>/dev/null || true; done
  wait
  rm -rf "$scratch"
}
trap clean_up EXIT

fail() {
  cat "$log" "$scratch/sshd.log" >&2 || true
  echo "FAILED: $*" >&2
  exit 1
}

await() {
  local deadline=$((SECONDS + 60))
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out waiting for: $*"
    sleep 0.05
  done
}

# The processes that run the delivered binary, optionally of one role.
running() {
  local process
  for process in /proc/[0-9]*; do
    if [[ $process/exe -ef $remote/gradwell ]] && grep -qzx -- "${1:-.*}" "$process/cmdline" 2>/dev/null; then
      echo "${process#/proc/}"
    fi
  done
}
none_running() { [[ -z $(running) ]]; }
has_checkpoint() { "$remote/gradwell" inspect --model_dir "$remote/$1" >/dev/null 2>&1; }
has_ended() { ! kill -0 "$starter" 2>/dev/null; }

start() {
  "$root/scripts/start-cluster" --dir "$remote" "$@" >"$log" 2>&1 &
  starter=$!
}

expect_exit() {
  local code=0
  await has_ended
  wait "$starter" || code=$?
  starter=''
  ((code == $1)) || fail "exit code $code, expected $1"
}

expect_log() { grep -qF -- "$1" "$log" || fail "the log lacks: $1"; }

read -r ssh_port ps_port worker0_port worker1_port < <(python3 -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(4)]
print(*(one.getsockname()[1] for one in held))')

cd "$scratch"
ssh-keygen -q -t ed25519 -N '' -f host_key
ssh-keygen -q -t ed25519 -N '' -f user_key
echo "[127.0.0.1]:$ssh_port $(<host_key.pub)" >known_hosts
cat >sshd_config <<END
ListenAddress 127.0.0.1:$ssh_port
HostKey $scratch/host_key
AuthorizedKeysFile $scratch/user_key.pub
AuthenticationMethods publickey
PidFile none
StrictModes no
END
cat >ssh_config <<END
Host *
  HostName 127.0.0.1
  Port $ssh_port
  IdentityFile $scratch/user_key
  IdentitiesOnly yes
  IdentityAgent none
  UserKnownHostsFile $scratch/known_hosts
END
# Debian's sshd wants this folder when it runs as root.
if ((EUID == 0)); then mkdir -p /run/sshd; fi
/usr/sbin/sshd -D -f "$scratch/sshd_config" -E "$scratch/sshd.log" &
sshd=$!
await grep -qs 'Server listening' sshd.log
export GRADWELL_SSH="ssh -F $scratch/ssh_config"
export GRADWELL_TOKEN="secret-of-test-$RANDOM$RANDOM"

cat >hosts <<END
# Two ways to name a host.
ps     127.0.0.1:$ps_port
worker 127.0.0.1:$worker0_port
worker 127.0.0.1:$worker1_port second-host
END
mkdir jobs rows
cp "$root/configs/count_rows.json" jobs/job.json
{ echo id,target; seq -f '%g,1000000' 0 599; } >rows/train.csv
python3 -c '
import json
job = json.load(open("jobs/job.json"))
job["data"]["train"] = "../rows/train.csv"
job["data"].pop("eval", None)
job["train"]["epochs"] = 2
json.dump(job, open("jobs/job.json", "w"))'
slowly=(--set train.step_delay_ms=100 --set checkpoint.every_secs=1)

expect_each_row_twice() {
  "$remote/gradwell" predict --model_dir "$remote/$1" rows/train.csv | python3 -c '
import csv, sys
sys.exit([float(row["prediction"]) for row in csv.DictReader(sys.stdin)] != [2] * 600)' ||
    fail "not every row was trained twice"
}

echo "a mistake in the hosts file names its line"
echo "worker no-port" >bad_hosts
start bad_hosts jobs/job.json
expect_exit 2
expect_log "bad_hosts line 1"

echo "data that is already on the hosts is read in place"
start hosts jobs/job.json
expect_exit 0
expect_log "[ps 0] "
expect_log "[worker 1] "
expect_each_row_twice model
[[ ! -e $remote/files$scratch/rows ]] || fail "the data was copied unasked"
[[ $(stat -c %a "$remote/token") == 600 && $(<"$remote/token") == "$GRADWELL_TOKEN" ]] ||
  fail "the secret is missing or readable by others"

echo "a killed ps is restarted, and SIGTERM stops every process"
start --data rows hosts jobs/job.json --model_dir second "${slowly[@]}"
await has_checkpoint second
cmp rows/train.csv "$remote/files$scratch/rows/train.csv" || fail "the data was not delivered"
for pid in $(running); do
  if grep -qF "$GRADWELL_TOKEN" "/proc/$pid/cmdline"; then fail "the secret is on a command line"; fi
done
kill -KILL "$(running ps)"
await grep -qF "[ps 0] warning: ps 0 exited with code 137; restarting" "$log"
kill -TERM "$starter"
expect_exit 143
none_running || fail "processes were left behind"

echo "killing the script leaves no process behind"
start --data rows hosts jobs/job.json --model_dir second "${slowly[@]}"
for name in "ps 0" "worker 0" "worker 1"; do await grep -qF "[$name] " "$log"; done
kill -KILL "$starter"
expect_exit 137
await none_running

echo "the same command resumes"
start --data rows hosts jobs/job.json --model_dir second
expect_exit 0
expect_each_row_twice second
if [[ -n ${GRADWELL_TORCH_PYTHON:-} ]]; then
  echo "a Python model and its neighbours reach the workers, also by a full path"
  mkdir code
  cp "$root/tests/python/models/noisy.py" code/
  echo 'from noisy import *; print("running", __file__)' >code/model.py
  for path in ../code/model.py "$scratch/code/model.py"; do
    echo "{\"model\": {\"python\": \"$path\"}, \"train\": {\"batch_size\": 20}}" >jobs/python.json
    rm -rf "$remote/third"
    start hosts jobs/python.json --model_dir third --python "$GRADWELL_TORCH_PYTHON"
    expect_exit 0
    expect_log "[worker 0] python: running $remote/files"
    expect_log '"rows_trained":200'
  done
fi
echo "ok"
