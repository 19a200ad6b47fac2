#!/bin/sh
# Gives the kubelet of the server $2 a new client certificate, which kubeadm signs by the settings in
# the file $1. That needs no API, which cannot start before the kubelet has.
set -eu
settings=$1 node=$2
store=/var/lib/kubelet/pki
current=$store/kubelet-client-current.pem
kubeconfig=/etc/kubernetes/kubelet.conf

umask 077
mkdir -p "$store"
work=$(mktemp -d "$store/.muster-XXXXXX")
trap 'rm -rf "$work"' EXIT

set -- --org system:nodes --client-name "system:node:$node"
[ ! -e "$settings" ] || set -- "$@" --config "$settings"
kubeadm kubeconfig user "$@" >"$work/kubeconfig"
for part in certificate key; do
    sed -n "s/^ *client-$part-data: *//p" "$work/kubeconfig" | base64 -d >"$work/$part"
    if [ ! -s "$work/$part" ]; then
        echo "the kubeconfig that kubeadm has made for the kubelet has no $part" >&2
        exit 1
    fi
done
cat "$work/certificate" "$work/key" >"$work/pair"
sync "$work/pair"
mv "$work/pair" "$store/kubelet-client-muster.pem"
# The kubelet can renew its certificate only while the current one is a link.
ln -s "$store/kubelet-client-muster.pem" "$work/link"
mv "$work/link" "$current"

# A kubeconfig that has a certificate of its own would keep the expired one.
if grep -q '^ *client-certificate-data:' "$kubeconfig"; then
    sed -E "s#^( *client-(certificate|key))-data:.*#\\1: $current#" "$kubeconfig" >"$kubeconfig.new"
    sync "$kubeconfig.new"
    mv "$kubeconfig.new" "$kubeconfig"
fi
