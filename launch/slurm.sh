#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname -- "$0")/common.sh"

usage() {
  cat <<'END'
Usage: launch/slurm.sh submit [OPTION ...] -- FLAGS OF THE PROGRAM
       launch/slurm.sh stop JOB

Trains as a Slurm job with one task for each GPU, in this folder, with the robust-vit on PATH.

  submit    Queues the job. Before its time limit, it saves and queues itself again.
  stop      Saves a checkpoint and ends a running job.

  --dry-run                 Print the command, and do not run it.
  --nodes=N                 1 by default.
  --gpus-per-node=[TYPE:]N  1 by default.
  --mem=SIZE                For each node; 24G for each GPU by default. none asks for nothing.
  --env=NAME=VALUE          A variable for the program. Repeatable.
  --logs=FOLDER             Where slurm-JOB.out goes; this folder by default.
  --grace=SECONDS           Time to save before the limit; 300 by default.
  --requeues=N              Continuations after the time limit; 20 by default.
  --retries=N               Restarts after a crash; 3 by default.

Other long options go to sbatch, such as --time=12:00:00 --partition=gpu --mem-per-cpu=8G.
END
}

nodes=1 gpus=1 logs=. grace=300 requeues=20 retries=3 extra=() variables=() exported=''
memory=${SBATCH_MEM_PER_NODE-}${SBATCH_MEM_PER_CPU-}${SBATCH_MEM_PER_GPU-}

option() {
  case $1 in
    --nodes | --nodes=*) need_positive "$1" && nodes=${1#*=} ;;
    --gpus-per-node=*) need_match "$1" '([^:,]+:)?[1-9][0-9]*' a100:4 && gpus=${1#*=} ;;
    --logs=?*) logs=${1#*=} ;;
    --grace=*) need_positive "$1" && grace=${1#*=} ;;
    --requeues=*) need_count "$1" && requeues=${1#*=} ;;
    --retries=*) need_count "$1" && retries=${1#*=} ;;
    --env | --env=*) need_variable "$1" && variables+=("${1#*=}") ;;
    --export=*) exported=,${1#*=} && extra+=("$1") ;;
    --mem=none) memory=none ;;
    --mem=* | --mem-per-cpu=* | --mem-per-gpu=*) memory=$1 && extra+=("$1") ;;
    # sbatch refuses the two together, and here they mean the same.
    --cpus-per-gpu=*) extra+=("--cpus-per-task=${1#*=}") ;;
    --gpus* | --gres=* | --ntasks* | --gpu-bind*)
      die "$1 would upset the one task for each GPU that JAX needs. Use --nodes and --gpus-per-node."
      ;;
    --signal*) die "The job uses $1 to save before its time limit. Use --grace=SECONDS." ;;
    --*) extra+=("$1") ;;
    *) return 1 ;;
  esac
}

# Makes it an error for JAX to fall back to the CPU. An inherited cpu is meant for the login node.
choose_platform() {
  local platform=${JAX_PLATFORMS:-cpu}
  platform=${platform%%,*}
  [[ $platform != cpu ]] || platform=cuda
  # It comes first, so that --env overrides it.
  [[ $exported == *,JAX_PLATFORMS=* ]] ||
    variables=("JAX_PLATFORMS=$platform,cpu" ${variables[@]+"${variables[@]}"})
}

submit() {
  [[ -z $target ]] || die "Unexpected '$target'. Options are written --name=VALUE; see --help."
  need_experiment
  need_program sbatch "Run this on the cluster's login node."
  need_program robust-vit "Activate the environment in which you ran pip install."
  local program cluster='' tasks=${gpus##*:}
  program=$(command -v robust-vit) || program=robust-vit
  ((nodes * tasks == 1)) || cluster=--cluster=auto
  [[ $program != *=* ]] || die "env cannot run $program. Install it in a folder without a =."
  choose_platform

  # Unlike --mem-per-gpu, --mem works however the cluster allocates its nodes.
  [[ $memory ]] || extra+=("--mem=$((24 * tasks))G")
  # Inside another job, srun would find that job's request beside this one's, and refuse both.
  unset SLURM_MEM_PER_NODE SLURM_MEM_PER_CPU SLURM_MEM_PER_GPU

  [[ $logs == /* ]] || logs=$PWD/$logs
  logs=${logs%/.}
  [[ $logs != *\\* ]] || die "Slurm drops the backslash from $logs. Choose other --logs."
  # Slurm does not make the folder, and fails the job without a word.
  [[ -d $logs ]] || perform mkdir -p "$logs"

  # With --gres, every task sees its node's GPUs, of which JAX takes the one with its number.
  perform sbatch --job-name=robust-vit --nodes="$nodes" --ntasks-per-node="$tasks" \
    --gres="gpu:$gpus" --cpus-per-task=4 --requeue --signal="B:USR1@$grace" --open-mode=append \
    --output="${logs//\%/%%}/slurm-%j.out" ${extra[@]+"${extra[@]}"} \
    "$here/slurm_job.sh" "$retries" "$requeues" /usr/bin/env ${variables[@]+"${variables[@]}"} \
    "$program" $cluster "${arguments[@]}"
}

parse "$@"
case $action in
  submit) submit ;;
  stop)
    [[ $target && $target != *[!0-9_]* ]] || die "stop needs the job's number. See squeue --me."
    need_program scancel "Run this on the cluster's login node."
    perform scancel --batch --signal=USR2 "$target"
    ;;
  *) die "Unknown command '$action'. See --help." ;;
esac
