#!/bin/sh
# Points the node's kubeconfigs at the URL $1, except those that use its own API at the URL $2.
# With $3, the kubelet's goes to that URL instead, which is a balancer on the node's loopback.
# Each is changed in a copy, which then replaces it, so a crash cannot leave half a kubeconfig.
set -eu
endpoint=$1 own_api=$2 local_balancer=${3:-}
copy=$(mktemp /etc/kubernetes/.muster-XXXXXX)
trap 'rm -f "$copy"' EXIT

# No server's certificate names the loopback address, and kubeadm puts this name into every one. So
# a kubelet can move to its balancer and back, whatever the servers have been through so far.
certified_name=kubernetes

is_on_loopback() {
    case $1 in
    https://127.0.0.1:*) return 0 ;;
    *) return 1 ;;
    esac
}

set_server_with_kubectl() {
    cluster=$(kubectl config view --kubeconfig="$file" --minify --output='jsonpath={.clusters[0].name}')
    server=$(kubectl config view --kubeconfig="$file" --minify --output='jsonpath={.clusters[0].cluster.server}')
    kubectl config set "clusters.$cluster.server" "$url" --kubeconfig="$copy"
    if [ "$url" = "$local_balancer" ]; then
        kubectl config set "clusters.$cluster.tls-server-name" "$certified_name" --kubeconfig="$copy"
    elif is_on_loopback "$server"; then
        kubectl config unset "clusters.$cluster.tls-server-name" --kubeconfig="$copy"
    fi
}

# A worker need not have kubectl. Its kubelet has written the file, with one server on a line of
# its own, and a file in any other form is refused.
set_server_without_kubectl() {
    servers=0
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in
        '    server: https://'*)
            servers=$((servers + 1))
            server=${line#*server: }
            echo "    server: $url"
            [ "$url" != "$local_balancer" ] || echo "    tls-server-name: $certified_name"
            ;;
        "    tls-server-name: $certified_name") ;;
        *) printf '%s\n' "$line" ;;
        esac
    done <"$file" >"$copy"
    if [ "$servers" != 1 ]; then
        echo "$file is not as the kubelet wrote it; install kubectl, which can change any kubeconfig" >&2
        exit 1
    fi
}

for name in kubelet.conf admin.conf super-admin.conf; do
    file=/etc/kubernetes/$name
    [ -e "$file" ] || continue
    url=$endpoint
    if [ "$name" = kubelet.conf ] && [ -n "$local_balancer" ]; then
        url=$local_balancer
    fi
    cp -p "$file" "$copy"
    if command -v kubectl >/dev/null; then
        set_server_with_kubectl
    else
        set_server_without_kubectl
    fi
    if [ "$server" != "$own_api" ] && [ "$server" != "$url" ]; then
        sync "$copy"
        mv "$copy" "$file"
    fi
done
