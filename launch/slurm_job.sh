#!/usr/bin/env bash
# The batch script that slurm.sh submits: slurm_job.sh RETRIES REQUEUES PROGRAM [FLAG ...]
set -euo pipefail
retries=$1 requeues=$2
shift 2

reason=''
# shellcheck disable=SC2317,SC2329 # The traps call it.
save() {
  [[ $reason == stop ]] || reason=$1
  interrupted=1
  # This reaches the tasks only. srun itself answers SIGTERM by killing them.
  scancel --signal=TERM "$SLURM_JOB_ID" || true
}
trap 'save limit' USR1
trap 'save stop' USR2

for ((failures = 1; ; failures++)); do
  # The first task to leave must not take down one that is still saving. Some versions of srun do
  # not inherit --cpus-per-task. After sbatch --export=NONE, the tasks would not even have HOME.
  srun --kill-on-bad-exit=0 --wait=300 --export=ALL --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" "$@" &
  interrupted=1
  while [[ $interrupted ]]; do
    interrupted='' status=0
    wait $! || status=$?
  done
  # srun gives the highest signal that killed a task, or else the highest status. So 2 outranks the
  # 1 of the tasks that lost their peer.
  case $status in 0 | 2) exit "$status" ;; 130 | 143) break ;; esac
  if [[ $reason ]] || ((failures > retries)); then break; fi
  echo "The run failed with status $status. Retry $failures of $retries is in a minute." >&2
  sleep 60
  [[ -z $reason ]] || break
done

if [[ $reason == limit ]]; then
  if ((${SLURM_RESTART_COUNT:-0} < requeues)); then
    scontrol requeue "$SLURM_JOB_ID"
  else
    echo "The job is out of time and of --requeues. Submit the same command to resume." >&2
  fi
fi
exit "$status"
