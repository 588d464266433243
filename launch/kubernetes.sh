#!/usr/bin/env bash
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname -- "$0")/common.sh"

usage() {
  cat <<'END'
Usage: launch/kubernetes.sh COMMAND NAME [OPTION ...] [-- FLAGS OF THE PROGRAM]

Trains as a Kubernetes Job, on GKE TPUs or on NVIDIA GPUs, with one pod for each host.

  submit    Creates the Job. A cluster that scales itself adds billed nodes for it.
  status    Lists the Job and its pods.
  logs      Prints the pods' logs.
  delete    Saves a checkpoint, ends the program and removes the Job. Volumes and nodes stay.

  --dry-run                   Print the command and the manifest, and run nothing.
  --context=C, --namespace=N  kubectl's own by default.
  --follow                    logs: keep printing.

Options of submit:
  --image=IMAGE               Required; see launch/Dockerfile. Not :latest; best as NAME@sha256:DIGEST.
  --tpu=TYPE --topology=AxB   Such as --tpu=tpu-v6e-slice --topology=4x4.
  --chips=N                   TPU chips on each host; 4 by default, or all of a smaller slice.
  --gpus=N [--hosts=N]        GPUs on each host, and the number of hosts.
  --gpu-type=TYPE             On GKE, such as nvidia-l4.
  --spot                      On GKE, use Spot nodes.
  --selector=LABEL=VALUE      Another label that the nodes must have. Repeatable.
  --request=RESOURCE=AMOUNT   Such as cpu=16 or memory=64Gi, for each pod. Repeatable.
  --volume=CLAIM:/PATH        Mounts a PersistentVolumeClaim. Repeatable.
  --env=NAME=VALUE            A variable for the program. Repeatable.
  --secret=NAME               A Secret whose keys become variables, such as HF_TOKEN.
  --service-account=NAME      One that may write to the bucket.
  --retries=N                 Restarts after a crash; 5 by default.
  --grace=SECONDS             Time to save before a pod is killed; 300 by default.
END
}

image='' tpu='' topology='' chips='' gpus='' gpu_type='' hosts='' spot='' secret='' account=''
follow='' retries=5 grace=300
kubectl=(kubectl) selectors=() requests=() volumes=() variables=()

option() {
  case $1 in
    --context=?* | --namespace=?*) kubectl+=("$1") ;;
    --follow) follow=1 ;;
    --image=?*) image=${1#*=} ;;
    --tpu=*) need_match "$1" 'tpu[-a-z0-9]+' tpu-v6e-slice && tpu=${1#*=} ;;
    --topology=*) need_match "$1" '[1-9][0-9]*(x[1-9][0-9]*){1,2}' 4x4 && topology=${1#*=} ;;
    --chips=*) need_positive "$1" && chips=${1#*=} ;;
    --gpus=*) need_positive "$1" && gpus=${1#*=} ;;
    --hosts=*) need_positive "$1" && hosts=${1#*=} ;;
    --gpu-type=?*) gpu_type=${1#*=} ;;
    --spot) spot=1 ;;
    --selector=*) need_match "$1" '[^=]+=.*' LABEL=VALUE && selectors+=("${1#*=}") ;;
    --request=*) need_match "$1" '[^=]+=.+' memory=64Gi && requests+=("${1#*=}") ;;
    --volume=*) need_match "$1" '[-.a-z0-9]+:/.+' CLAIM:/PATH && volumes+=("${1#*=}") ;;
    --env=*) need_variable "$1" && variables+=("${1#*=}") ;;
    --secret=?*) secret=${1#*=} ;;
    --service-account=?*) account=${1#*=} ;;
    --retries=*) need_count "$1" && retries=${1#*=} ;;
    --grace=*) need_positive "$1" && grace=${1#*=} ;;
    *) return 1 ;;
  esac
}

# Prints $1 as a YAML string. With a second argument, Kubernetes will not expand $(NAME) in it.
text() {
  local LC_ALL=C rest=$1 out='' piece
  while [[ $rest ]]; do
    piece=${rest:0:1}
    case $rest in
      # YAML takes these three for line breaks.
      $'\xc2\x85'*) piece='\N' rest=${rest:1} ;;
      $'\xe2\x80\xa8'*) piece='\L' rest=${rest:2} ;;
      $'\xe2\x80\xa9'*) piece='\P' rest=${rest:2} ;;
      \"* | \\*) piece=\\$piece ;;
      \$*) piece+=${2:+$} ;;
      [[:cntrl:]]*) printf -v piece '\\x%02x' "'$piece" ;;
    esac
    out+=$piece rest=${rest:1}
  done
  printf '"%s"' "$out"
}

# Prints each KEY=VALUE as an entry of a YAML mapping, indented by $1.
mapping() {
  local pair
  for pair in "${@:2}"; do
    printf "%$1s%s: %s\n" '' "$(text "${pair%%=*}")" "$(text "${pair#*=}")"
  done
}

choose_hardware() {
  if [[ $tpu && $topology && -z $gpus$gpu_type$hosts ]]; then
    local total=$((${topology//x/*}))
    chips=${chips:-$((total < 4 ? total : 4))}
    ((total % chips == 0)) || die "$topology is not a number of hosts of $chips chips. Set --chips."
    hosts=$((total / chips)) platform=tpu device=google.com/tpu count=$chips
    selectors+=("cloud.google.com/gke-tpu-accelerator=$tpu")
    selectors+=("cloud.google.com/gke-tpu-topology=$topology")
  elif [[ $gpus && -z $tpu$topology$chips ]]; then
    hosts=${hosts:-1} platform=cuda device=nvidia.com/gpu count=$gpus
    [[ -z $gpu_type ]] || selectors+=("cloud.google.com/gke-accelerator=$gpu_type")
  else
    die "Choose the hardware: --tpu with --topology, or else --gpus with any --hosts and --gpu-type."
  fi
  [[ -z $spot ]] || selectors+=(cloud.google.com/gke-spot=true)
  # Otherwise JAX would train on the CPU, at the accelerator's price, if the image were wrong.
  [[ " ${variables[*]-}" == *" JAX_PLATFORMS="* ]] || variables+=("JAX_PLATFORMS=$platform,cpu")
}

outlives_pod() {
  local volume folder
  [[ $1 != gs://?* ]] || return 0
  for volume in ${volumes[@]+"${volumes[@]}"}; do
    folder=${volume#*:}
    [[ $1/ != "${folder%/}"/* ]] || return 0
  done
  return 1
}

need_lasting_workdir() {
  outlives_pod "$(program_flag --workdir)" ||
    die "A pod's disk ends with the pod. After --, add --workdir=gs://BUCKET/PATH, or a folder" \
      "in a --volume."
}

# Only a warning, because the config or the image may say where the data is.
warn_of_downloads() {
  local folder='' variable flag
  case $(program_flag --config.data.name) in digits | folder) return ;; esac
  for variable in "${variables[@]}"; do
    [[ $variable != TFDS_DATA_DIR=* ]] || folder=${variable#*=}
  done
  flag=$(program_flag --config.data.dir)
  outlives_pod "${flag:-$folder}" ||
    say "Warning: Unless the image has the dataset or the config says where it is, every new pod" \
      "downloads it again. After --, add --config.data.dir=gs://BUCKET/tfds, or a folder in a --volume."
}

need_fixed_image() {
  # A colon before the last slash is a registry's port. A digest has a colon too.
  local name=${image##*/}
  [[ $name == *:* && $name != *:latest ]] ||
    die "Every new pod would pull $image again, so a push would change the code and its" \
      "packages in mid-run. Use --image=${image%:latest}@sha256:DIGEST, which docker push prints."
}

manifest() {
  local item index labels="{app.kubernetes.io/name: robust-vit, app.kubernetes.io/instance: \"$target\"}"
  ((hosts == 1)) || cat <<END
apiVersion: v1
kind: Service
metadata:
  name: "$target"
  labels: $labels
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: $labels
---
END
  cat <<END
apiVersion: batch/v1
kind: Job
metadata:
  name: "$target"
  labels: $labels
spec:
  completionMode: Indexed
  completions: $hosts
  parallelism: $hosts
  # One crash fails every pod.
  backoffLimit: $((retries * hosts))
  podFailurePolicy:
    rules:
      - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
      # The program saved and left, as all pods do when one is evicted.
      - {action: Ignore, onExitCodes: {operator: In, values: [143]}}
      - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
  template:
    metadata:
      labels: $labels
    spec:
      restartPolicy: Never
      subdomain: "$target"
      terminationGracePeriodSeconds: $grace
      # As process 1, the program would ignore SIGTERM whenever it has no handler.
      shareProcessNamespace: true
END
  [[ -z $account ]] || mapping 6 "serviceAccountName=$account"
  if ((${#selectors[@]})); then
    echo "      nodeSelector:"
    mapping 8 "${selectors[@]}"
  fi
  echo "      tolerations:"
  for item in $device ${spot:+cloud.google.com/gke-spot}; do
    echo "        - {key: $item, operator: Exists, effect: NoSchedule}"
  done
  echo "      volumes:"
  echo "        - {name: shm, emptyDir: {medium: Memory}}"
  for ((index = 0; index < ${#volumes[@]}; index++)); do
    echo "        - {name: volume$index, persistentVolumeClaim: {claimName: \"${volumes[index]%%:*}\"}}"
  done
  cat <<END
      containers:
        - name: robust-vit
          image: $(text "$image")
          command: [robust-vit]
          args:
END
  if ((hosts > 1)) && [[ $tpu ]]; then
    echo "            - --cluster=auto"
  elif ((hosts > 1)); then
    # JAX's own detection would need the right to list pods.
    printf '            - %s\n' "--cluster=$target-0.$target:8476" "--processes=$hosts" \
      "--process=\$(JOB_COMPLETION_INDEX)"
  fi
  for item in "${arguments[@]}"; do printf '            - %s\n' "$(text "$item" literal)"; done
  echo "          env:"
  for item in "${variables[@]}"; do
    printf '            - {name: "%s", value: %s}\n' "${item%%=*}" "$(text "${item#*=}" literal)"
  done
  [[ -z $secret ]] || printf '          envFrom: [{secretRef: {name: %s}}]\n' "$(text "$secret")"
  echo "          volumeMounts:"
  echo "            - {name: shm, mountPath: /dev/shm}"
  for ((index = 0; index < ${#volumes[@]}; index++)); do
    printf '            - {name: volume%d, mountPath: %s}\n' $index "$(text "${volumes[index]#*:}")"
  done
  echo "          resources:"
  echo "            limits: {$device: $count}"
  echo "            requests:"
  mapping 14 "$device=$count" ${requests[@]+"${requests[@]}"}
}

submit() {
  [[ $image ]] || die "There is no image. Build launch/Dockerfile, push it, and add --image=IMAGE."
  need_experiment
  choose_hardware
  need_lasting_workdir
  need_fixed_image
  warn_of_downloads
  if [[ $dry_run ]]; then
    # As a comment, so that the output can be saved, edited and given to kubectl.
    quote "${kubectl[@]}" create --filename=- | sed 's/^/# /'
    manifest
    return
  fi
  local existing
  existing=$("${kubectl[@]}" get "job/$target" "service/$target" --ignore-not-found --output=name)
  [[ -z $existing ]] || die "$target exists already. Delete it first, or choose another name."
  manifest | "${kubectl[@]}" create --filename=-
}

parse "$@"
case $action in
  submit | status | logs | delete) ;;
  *) die "Unknown command '$action'. See --help." ;;
esac
need_name
[[ $action == submit || ${#arguments[@]} == 0 ]] || die "Only submit takes flags of the program."
need_program kubectl "Install it, and connect it to your cluster."

# By label, so that nothing else of the same name is touched.
ours=--selector=app.kubernetes.io/name=robust-vit,app.kubernetes.io/instance=$target
case $action in
  submit) submit ;;
  status) perform "${kubectl[@]}" get jobs,pods "$ours" ;;
  logs)
    perform "${kubectl[@]}" logs "$ours" --prefix --tail=-1 --max-log-requests=1000 \
      ${follow:+--follow}
    ;;
  delete) perform "${kubectl[@]}" delete jobs,services "$ours" --cascade=foreground ;;
esac
