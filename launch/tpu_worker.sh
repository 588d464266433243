#!/usr/bin/env bash
# What tpu.sh runs on each worker. gcloud repeats a command whose connection dropped, so each of
# these is safe to run twice.
set -euo pipefail
mkdir -p ~/robust-vit
cd ~/robust-vit

die() {
  echo "Error: $*" >&2
  exit 2
}

# The program inherits the lock, so unlike a process id it cannot outlive a crash or a reboot.
running() { ! flock --shared --nonblock lock true; }

versions() {
  [[ ! -x venv/bin/robust-vit ]] ||
    tools/bin/uv pip freeze --quiet --python=venv/bin/python --exclude-editable
}

idle() { ! running || die "The program is running. Use the stop command first."; }

# Installs on the worker whose versions the others copy. It keeps those that it has, if any.
choose() {
  idle
  if [[ ${1-} == upgrade ]]; then
    rm -rf venv
    : >../robust-vit-versions.txt
  elif [[ -x venv/bin/robust-vit ]]; then
    versions >../robust-vit-versions.txt
  fi
  install
  versions
}

install() {
  idle
  rm -rf source
  mkdir source
  tar -xzf ../robust-vit.tar.gz -C source
  # The TPU images have Python 3.10, which is too old; uv fetches a newer one.
  [[ -x tools/bin/uv ]] || python3 -m pip install --quiet --target=tools uv
  tools/bin/uv venv --quiet --allow-existing --python=3.12 venv
  tools/bin/uv pip install --quiet --python=venv/bin/python --editable './source[tfds]' 'jax[tpu]' \
    --requirements=../robust-vit-versions.txt || {
    echo "If the checkout needs newer packages than the TPU has had, install with --upgrade." >&2
    exit 1
  }
}

start() {
  [[ -x venv/bin/robust-vit ]] || exit 127
  if running; then
    printf '%s\0' "$@" | cmp -s - arguments ||
      die "Another command is running. Repeat that one to watch it, or use the stop command."
    return
  fi
  exec 9>lock
  flock --wait 10 9
  rm -f pid status stopped
  printf '%s\0' "$@" >arguments
  # Makes it an error for JAX to fall back to the CPU. The command's own variables override it.
  export JAX_PLATFORMS=tpu,cpu
  # A session of its own survives the end of the connection.
  PATH=$PWD/venv/bin:$PATH setsid bash ../tpu_worker.sh supervise "$@" </dev/null >>log 2>&1 &
  while [[ ! -s pid ]] && kill -0 $! 2>/dev/null; do sleep 0.1; done
}

supervise() {
  local status=0
  echo "Started at $(date -u)"
  "$@" &
  echo "$! $$" >pid
  wait $! || status=$?
  echo $status >status
}

halt() {
  local program group
  running || return 0
  read -r program group <pid
  kill -TERM "$program" || true
  # A process whose peers have died cannot save, and may wait for them for ever.
  flock --shared --wait 300 lock true || kill -KILL -- "-$group"
}

status() {
  local state
  if running; then
    state=running
  elif [[ ! -e arguments ]]; then
    state=idle
  else
    case $(cat status 2>/dev/null) in
      0) state=finished ;;
      2) state=refused ;;
      *) if [[ -e stopped ]]; then state=stopped; else state=failed; fi ;;
    esac
  fi
  echo "worker $HOSTNAME $state: $(tail -c 2000 log 2>/dev/null | tr '\r' '\n' | tail -n 1)"
}

case $1 in
  versions | choose | install | start | supervise | halt | status) "$@" ;;
  restart) [[ -e stopped ]] || start "${@:2}" ;;
  stop) touch stopped && halt ;;
  logs) touch log && tail -n "${@:2}" log ;;
esac
