#!/usr/bin/env bash
# Puts the Kubernetes binaries in SCRATCH/bin, from the first source that the host has.
# Usage: kubernetes.sh VERSION SCRATCH
set -euo pipefail
# shellcheck source=../errors.sh
source "$(dirname "${BASH_SOURCE[0]}")/../errors.sh"

version=$1 scratch=$2
programs=(kubeadm kubelet kubectl kube-apiserver kube-controller-manager kube-scheduler)
remedy="check the version, or put the binaries in a folder and set MUSTER_LAB_KUBERNETES_DIR"

download() {
    curl --fail --silent --show-error --location --proto '=https' --retry 3 \
        --connect-timeout 20 --max-time 900 --output "$2" "$1" ||
        die "could not download $1; $remedy"
}

download_release() {
    local folder=$1 url program digest
    require_programs curl:curl
    url=https://dl.k8s.io/release/v$version/bin/linux/$(dpkg --print-architecture)
    mkdir "$folder"
    for program in "${programs[@]}"; do
        download "$url/$program" "$folder/$program"
        download "$url/$program.sha256" "$folder/$program.sha256"
        digest=$(sha256sum <"$folder/$program")
        [[ ${digest:0:64} == "$(head -c 64 "$folder/$program.sha256")" ]] ||
            die "$url/$program does not match its published sha256; build again"
    done
}

if [[ -n ${MUSTER_LAB_KUBERNETES_DIR:-} ]]; then
    folder=$MUSTER_LAB_KUBERNETES_DIR
elif command -v micromamba >/dev/null; then
    folder=$scratch/conda/bin
    micromamba create --quiet --yes --prefix "$scratch/conda" -c conda-forge \
        kubernetes-{server,node,client}"==$version" ||
        die "micromamba could not install Kubernetes $version; $remedy"
else
    folder=$scratch/release
    download_release "$folder"
fi

for program in "${programs[@]}"; do
    [[ -f $folder/$program ]] || die "$folder lacks $program; it must hold ${programs[*]}"
    install "$folder/$program" "$scratch/bin"
done

found=$("$scratch/bin/kubectl" version --client)
found=${found%%$'\n'*}
[[ $found =~ v"$version"($|[-+]) ]] ||
    die "$folder holds '$found', not $version; set MUSTER_LAB_KUBERNETES_VERSION to match"
