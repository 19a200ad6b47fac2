#!/bin/sh
# Has a server's kubelet talk to the endpoint instead of its own API, until it is next restarted.
# Usage: ENDPOINT_URL OWN_API_URL RUNNING_VERSION
#
# A kubelet deletes a static pod's mirror before it starts the new pod. Its own API hangs while the
# server's etcd is replaced, and so would keep that etcd down for 40 s more.
set -eu
endpoint=$1 own_api=$2 running_version=$3
file=/etc/kubernetes/kubelet.conf

leave_as_it_is() {
    echo "The kubelet is left as it is, since $1."
    exit 0
}

server=$(kubectl config view --kubeconfig="$file" --minify --output='jsonpath={.clusters[0].cluster.server}')
[ "$server" = "$own_api" ] || leave_as_it_is "it does not use this server's API"
# No kubelet may be newer than an API server.
[ "$(kubelet --version)" = "Kubernetes $running_version" ] || leave_as_it_is "its program has been replaced"
# New flags may be ones that only the next kubelet knows. The kubelet makes this socket when it starts.
socket=/var/lib/kubelet/pod-resources/kubelet.sock
[ -e "$socket" ] || leave_as_it_is "it is not known when it started"
for settings in /etc/default/kubelet /etc/sysconfig/kubelet /etc/conf.d/kubelet \
    /etc/systemd/system/kubelet.service /etc/systemd/system/kubelet.service.d/* \
    /etc/kubernetes/kubelet.conf.d/* /var/lib/kubelet/config.yaml /var/lib/kubelet/kubeadm-flags.env; do
    # shellcheck disable=SC3013 # dash, bash and BusyBox all have it.
    if [ "$settings" -nt "$socket" ]; then
        leave_as_it_is "$settings has changed since it started"
    fi
done
kubectl --kubeconfig="$file" --server="$endpoint" --request-timeout=5s get --raw /readyz >/dev/null ||
    leave_as_it_is "the endpoint does not answer"

# Each version of the file replaces the other whole. A power cut in between leaves the one with the
# endpoint, which works too.
work=$(mktemp -d /etc/kubernetes/.muster-XXXXXX)
cp -p "$file" "$work/own"
trap 'mv "$work/own" "$file"; rm -rf "$work"' EXIT
cp -p "$file" "$work/detour"
cluster=$(kubectl config view --kubeconfig="$file" --minify --output='jsonpath={.clusters[0].name}')
kubectl config set "clusters.$cluster.server" "$endpoint" --kubeconfig="$work/detour" >/dev/null
sync "$work/own" "$work/detour"
mv "$work/detour" "$file"

if [ -d /run/systemd/system ]; then
    systemctl try-restart kubelet
else
    rc-service --ifstarted kubelet restart
fi

# A kubelet that is healthy has read its kubeconfig, and never reads it again.
for _ in $(seq 60); do
    sleep 1
    if kubectl --kubeconfig=/dev/null --server=http://127.0.0.1:10248 --request-timeout=2s \
        get --raw /healthz >/dev/null 2>&1; then
        echo "The kubelet talks to $endpoint until its next restart."
        exit 0
    fi
done
echo "the kubelet is not healthy a minute after its restart; check its log" >&2
exit 1
