#!/bin/sh
# Runs a server's `kubeadm join`, and restarts its kubelet once the server's own API can serve it.
# Usage: NODE OWN_API_URL COMMAND...
#
# Since Kubernetes 1.33, that kubelet talks to this API, and starts some seconds before it. Its tries
# to get a certificate, to register and to make its CSINode would each back off, by up to 20 s.
set -eu
node=$1 own_api=$2
shift 2

"$@" &
join=$!

is_joining() {
    kill -0 "$join" 2>/dev/null
}

ask_own_api() {
    kubectl --kubeconfig=/etc/kubernetes/admin.conf --server="$own_api" --request-timeout=10s \
        get --raw "$1" >/dev/null 2>&1
}

restart_kubelet() {
    if [ -d /run/systemd/system ]; then
        systemctl try-restart kubelet
    else
        rc-service --ifstarted kubelet restart
    fi
}

while is_joining; do
    # The API cannot serve before its etcd has started, and that is far cheaper to ask. It knows the
    # kubelet's token once its caches are filled, which is a second before all of it is ready.
    if [ -e /var/lib/etcd/member ] && ask_own_api /readyz/informer-sync; then
        if ! ask_own_api "/api/v1/nodes/$node"; then
            echo "The API is up and the Node is not registered, so the kubelet is restarted."
            # The join is sound without this.
            restart_kubelet || true
        fi
        break
    fi
    sleep 0.2
done
wait "$join"
