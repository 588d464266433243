#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname -- "$0")/common.sh"

usage() {
  cat <<'END'
Usage: launch/tpu.sh COMMAND NAME --zone=ZONE [OPTION ...] [-- FLAGS OF THE PROGRAM]

Trains on a Cloud TPU VM or pod slice, up to v6e.

  create    Creates the TPU, which is billed until it is deleted.
  install   Installs this checkout on every worker, with the versions of the first install.
  run       Starts the program on every worker, watches it, and restarts it after a crash.
            The program outlives this command; the same command watches it again.
  status    Shows the TPU's state and each worker's last line.
  logs      Prints the workers' logs.
  stop      Saves a checkpoint and ends the program. The TPU stays.
  delete    Deletes the TPU and all that is on its disks.

  --dry-run             Print the commands, and run none.
  --zone=ZONE           Required.
  --project=PROJECT     gcloud's own by default.
  --internal-ip         Reach the workers by their internal addresses.
  --type=TYPE           create: such as v6e-8 or v5litepod-16.
  --version=IMAGE       create: the software version; by default the one for that type.
  --spot                create: cheaper, but may be preempted.
  --create-flag=FLAG    create: for gcloud, such as --create-flag=--network=lab. Repeatable.
  --upgrade             install: take the newest versions of all packages.
  --env=NAME=VALUE      run: a variable for the program. Repeatable.
  --retries=N           run: restarts after a crash; 3 by default.
  --recreate=N          run: delete, create and install a preempted TPU, up to N times.
                        Give create's options with it.
  --worker=I, --follow  logs: of one worker only; keep printing.
END
}

zone='' type='' version='' spot='' follow='' upgrade='' worker=all retries=3 recreate=0
scope=(--quiet) ssh_flags=() create_flags=() variables=()

option() {
  case $1 in
    --zone=?*) zone=${1#*=} ;;
    --project=?*) scope+=("$1") ;;
    --internal-ip) ssh_flags+=("$1") ;;
    --type=?*) type=${1#*=} ;;
    --version=?*) version=${1#*=} ;;
    --spot) spot=1 && create_flags+=("$1") ;;
    --create-flag=?*) create_flags+=("${1#*=}") ;;
    --env=*) need_variable "$1" && variables+=("${1#*=}") ;;
    --retries=*) need_count "$1" && retries=${1#*=} ;;
    --recreate | --recreate=*) need_count "$1" && recreate=${1#*=} ;;
    --worker=*) need_count "$1" && worker=${1#*=} ;;
    --upgrade) upgrade=upgrade ;;
    --follow) follow=1 ;;
    *) return 1 ;;
  esac
}

tpu_vm() { perform gcloud compute tpus tpu-vm "$@" --zone="$zone" "${scope[@]}"; }

# Runs a command of tpu_worker.sh. The keep-alives end a connection to a worker that is gone.
on_workers() {
  local status=0
  tpu_vm ssh "$target" --worker="$worker" ${ssh_flags[@]+"${ssh_flags[@]}"} \
    --ssh-flag=-oServerAliveInterval=30 --command="$(quote bash tpu_worker.sh "$@")" || status=$?
  ((status != 127)) || die "The program is not on $target. Run the install command first."
  return $status
}

# Sets `state` and `workers`. Unlike describe, list tells a missing TPU from a failed request.
look() {
  local listing
  listing=$(tpu_vm list --format='value(name.basename(),state,networkEndpoints.len())') || return
  if [[ $dry_run ]]; then
    printf '%s\n' "$listing"
    state=READY workers=1
  else
    read -r state workers < <(awk -v name="$target" \
      '$1 == name { found = $2 " " $3 } END { print found ? found : "ABSENT 0" }' <<<"$listing")
  fi
}

need_type() {
  [[ $type ]] || die "The TPU has no type. Add, for example, --type=v6e-8."
  [[ $type != tpu7* && $type != v7* ]] ||
    die "The Cloud TPU API does not offer $type. Use GKE, with launch/kubernetes.sh."
  [[ -z $version ]] || return 0
  case $type in
    v6e-*) version=v2-alpha-tpuv6e ;;
    v5p-*) version=v2-alpha-tpuv5 ;;
    v5litepod-*) version=v2-alpha-tpuv5-lite ;;
    v[234]-*) version=tpu-ubuntu2204-base ;;
    *) die "No image is known for $type. Correct the type (v5e is v5litepod-N), or add --version." ;;
  esac
}

need_lasting_workdir() {
  case $(program_flag --workdir) in
    gs://?* | /mnt/?*) ;;
    *) die "$1. After --, add --workdir=gs://BUCKET/PATH, or a shared folder under /mnt." ;;
  esac
}

create() {
  tpu_vm create "$target" --accelerator-type="$type" --version="$version" \
    ${create_flags[@]+"${create_flags[@]}"}
}

pack() {
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  # Without this variable, macOS's tar adds a ._ file for each file.
  perform env COPYFILE_DISABLE=1 tar -czf "$scratch/robust-vit.tar.gz" --exclude=__pycache__ \
    -C "$here/.." pyproject.toml setup.py README.md robust_vit_jax configs
  versions=$scratch/robust-vit-versions.txt
  if [[ -f $record ]]; then cp "$record" "$versions"; else : >"$versions"; fi
}

upload() { tpu_vm scp "$@" "$target:" --worker=all ${ssh_flags[@]+"${ssh_flags[@]}"}; }

# Keeps the versions that a command prints on worker 0, since a preempted TPU loses its disk.
remember() {
  local worker=0 answer
  if [[ $dry_run ]]; then
    on_workers "$@"
    return
  fi
  answer=$(on_workers "$@") || return
  # gcloud and the login shell may print lines of their own.
  answer=$(awk '/^[A-Za-z0-9._-]+==[^ =]+$/' <<<"$answer")
  [[ $answer ]] && printf '%s\n' "$answer" >"$versions" || return
  { mkdir -p "${record%/*}" && cp "$versions" "$record"; } ||
    say "Warning: A TPU that you create by hand will not get these versions. Set XDG_STATE_HOME."
}

install() {
  if [[ -s $versions && -z $upgrade ]]; then
    say "A new TPU gets the versions in $record. For the newest, install with --upgrade."
  elif [[ -z $upgrade ]]; then
    say "There are no versions in $record yet, so a new TPU gets the newest."
  fi
  upload "$scratch/robust-vit.tar.gz" "$here/tpu_worker.sh" "$versions" || return
  remember choose $upgrade || return
  upload "$versions" && on_workers install
}

replace() {
  local attempt
  tpu_vm delete "$target"
  for ((attempt = 1; attempt <= 100; attempt++)); do
    create && return
    say "Attempt $attempt of 100 to create $target failed. The next is in five minutes."
    sleep 300
    # The request may have gone through although its answer was lost.
    if look && [[ $state == READY || $state == CREATING ]]; then return; fi
  done
  say "$target could not be created. Try another zone."
  exit 1
}

# $1 is start, or restart, which gives way to a stop command.
start() {
  local cluster='' status=0
  if ((workers > 1)); then
    need_lasting_workdir "The $workers workers of $target need one work directory"
    cluster=--cluster=auto
  fi
  on_workers "$1" env ${variables[@]+"${variables[@]}"} robust-vit $cluster "${arguments[@]}" ||
    status=$?
  ((status != 2)) || exit 2
  return $status
}

finish() {
  on_workers logs 30 || true
  say "$2 $target is billed until you run: $(quote "$0" delete "$target" --zone="$zone" \
    "${scope[@]:1}")"
  exit "$1"
}

# Ends the script if the run is over, and fails if it has crashed.
check() {
  local report states status=0
  report=$(on_workers status 2>"$scratch/errors") || status=$?
  if ((status != 0)); then
    cat "$scratch/errors" >&2
    ((status != 2)) || exit 2
    return 0
  fi
  [[ $report == "$shown" ]] || say "$report"
  shown=$report
  states=$(awk '$1 == "worker" { printf "%s ", $3 }' <<<"$report")
  case $states in
    *stopped*) finish 143 "The run was stopped." ;;
    *refused*)
      on_workers halt || true
      finish 2 "The program refused its flags or files; see above."
      ;;
    *failed* | *idle*) return 1 ;;
    *running* | '') ;;
    *) finish 0 "The run has finished." ;;
  esac
}

advance() {
  case $next in
    install) install && next=start && start start ;;
    start)
      # The install may have been made from another machine. start reports any failure.
      remember versions 2>/dev/null || true
      start start
      ;;
    restart) start restart ;;
    check) check ;;
  esac
}

watch() {
  local next=start failures=0 shown=''
  trap 'say "The program keeps running. Use the stop command to end it."; exit 130' INT
  while :; do
    case $state in
      READY)
        if advance; then
          next=check
        else
          # The survivors of a crash would hold the chips while they wait for the others.
          [[ $next == install ]] || on_workers halt || true
          ((++failures <= retries)) || finish 1 "The run failed, with no retries left."
          say "The run failed. Retry $failures of $retries is in a minute."
          [[ $next != check ]] || next=restart
          sleep 30
        fi
        ;;
      PREEMPTED | TERMINATED)
        if ((recreate-- == 0)); then
          say "$target is $state. To resume, delete, create, install and run it again;" \
            "run --recreate=N does so by itself."
          exit 1
        fi
        say "$target is $state, and will be replaced."
        replace
        next=install failures=0
        ;;
      ABSENT | DELETING) die "There is no TPU $target in $zone. Check the zone, or create it." ;;
      STOPPED | STOPPING) die "$target is $state. Start it with gcloud compute tpus tpu-vm start." ;;
      *) say "$target is $state. Waiting." ;;
    esac
    sleep 30
    look || state='out of reach'
  done
}

run() {
  need_experiment
  local config
  config=$(program_flag --config)
  config=${config%.py:*}
  config=${config%.py}.py
  [[ $config == /* || ! -f $config || $config -ef $here/../configs/${config##*/} ]] ||
    die "The workers do not have $config. Move it to the checkout's configs/, and install again."
  if ((recreate)); then
    [[ $type && $spot ]] ||
      die "--recreate must know what to create. Add --spot, --type and create's other options."
    need_type
    need_lasting_workdir "A preempted TPU loses its disk"
  fi
  look
  if [[ -z $dry_run ]]; then
    # Packed now, so that edits made during the run stay out of a replacement.
    pack
    watch
    return
  fi
  remember versions
  echo "# With several workers, --cluster=auto comes before the program's flags."
  start start
  echo "# Every 30 seconds:"
  on_workers status
  if ((recreate)); then
    echo "# After a preemption, up to $recreate times, before starting again:"
    replace
    pack
    install
  fi
}

parse "$@"
case $action in
  create | install | run | status | logs | stop | delete) ;;
  *) die "Unknown command '$action'. See --help." ;;
esac
need_name
[[ $zone ]] || die "There is no zone. Add, for example, --zone=europe-west4-a."
[[ $action == run || ${#arguments[@]} == 0 ]] || die "Only run takes flags of the program."
[[ $action == logs || $worker == all ]] || die "Only logs takes --worker. Leave it out."
[[ $action == install || -z $upgrade ]] || die "Only install takes --upgrade. Leave it out."
need_program gcloud "Install the Google Cloud CLI."
# By name alone, because a run that finds no capacity moves to another zone.
record=${XDG_STATE_HOME:-$HOME/.local/state}/robust_vit_jax/tpu-$target.txt

case $action in
  create)
    need_type
    create
    ;;
  install)
    [[ $dry_run ]] || { mkdir -p "${record%/*}" && [[ -w ${record%/*} ]]; } ||
      die "Cannot record the TPU's versions in $record. Set XDG_STATE_HOME to a writable folder."
    pack
    install
    ;;
  run) run ;;
  status)
    look
    [[ $dry_run ]] || echo "$target is $state."
    [[ $state != READY ]] || on_workers status
    ;;
  logs) on_workers logs +1 ${follow:+-F} ;;
  stop) on_workers stop ;;
  delete) tpu_vm delete "$target" ;;
esac
