#!/usr/bin/env bash
# Runs an edgenas command in its container, on a Jetson. The image is built on first use.
#
#   deploy/run-container.sh search --data /mnt/photos --latency-budget 2
#
# The working directory is mounted at its own path, so runs are written to it. The cache and
# each path argument are mounted likewise, datasets read-only. EDGENAS_IMAGE overrides the image.
set -euo pipefail

host=${EDGENAS_HOST_ROOT:-}
l4t=$(sed -nE '1s/^# R([0-9]+).*/\1/p' "$host/etc/nv_tegra_release" 2>/dev/null || true)
if [[ -z $l4t || $l4t -lt 36 ]]; then
    echo "The container needs a Jetson with JetPack 6 or later. On JetPack 5, use a bundle's run.py." >&2
    exit 1
fi
jetpack=$((l4t < 38 ? 6 : 7))
image=${EDGENAS_IMAGE:-edgenas:jetpack$jetpack}
if [[ -z ${EDGENAS_IMAGE:-} ]] && ! docker image inspect "$image" >/dev/null 2>&1; then
    project=$(dirname "$(dirname "$(realpath "$0")")")
    docker build -f "$project/Dockerfile.jetson" --build-arg "JETPACK=$jetpack" -t "$image" "$project" >&2
fi

cache=$(realpath -m "${EDGENAS_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/edgenas}")
mkdir -p "$cache"
options=(
    --rm --init --runtime nvidia --shm-size 1g --workdir "$PWD"
    --user "$(id -u):$(id -g)" --env "USER=$(id -un)" --env HOME=/tmp --env "EDGENAS_CACHE=$cache"
    --env "HF_HOME=$cache/huggingface"
)
if [[ -t 0 && -t 1 ]]; then options+=(--interactive --tty); fi

mounted_targets=$'\n'
add_mount() { # SOURCE TARGET [,readonly]
    if [[ -e $1 && $mounted_targets != *$'\n'"$2"$'\n'* ]]; then
        mounted_targets+=$2$'\n'
        # The value is CSV, so a path with a comma needs quotes.
        options+=(--mount "type=bind,\"source=${1//\"/\"\"}\",\"target=${2//\"/\"\"}\"${3:-}")
    fi
}
add_mount "$PWD" "$PWD"
add_mount "$cache" "$cache"
# Docker hides the device tree. Mount nvpmodel's directory, not its status file, so that a
# change of power mode is visible in the container.
add_mount "$(realpath -m "$host/proc/device-tree")" /run/host/device-tree ,readonly
for path in /etc/nv_tegra_release /etc/nvpmodel.conf /var/lib/nvpmodel; do
    add_mount "$(realpath -m "$host$path")" "$path" ,readonly
done
for group in video render; do # these groups own the GPU's device files
    group_id=$(getent group "$group" | cut -d: -f3 || true)
    if [[ -n $group_id ]]; then options+=(--group-add "$group_id"); fi
done

option=
for argument in "$@"; do
    if [[ $argument == --*=* ]]; then option=${argument%%=*} argument=${argument#*=}; fi
    path=$(realpath -m --no-symlinks -- "${argument:-.}")
    if [[ $option == --data || $option == --images ]]; then
        if [[ -f $path ]]; then path=$(dirname "$path"); fi # image paths are relative to the table
        add_mount "$(realpath -m "$path")" "$path" ,readonly
    elif [[ $path != "$PWD"/* ]]; then
        if [[ $option == --out || $option == --attention ]]; then mkdir -p "$path"; fi
        add_mount "$(realpath -m "$path")" "$path"
    fi
    option=$argument
done

exec docker run "${options[@]}" "$image" "$@"
