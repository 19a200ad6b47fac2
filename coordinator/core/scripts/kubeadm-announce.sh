#!/bin/sh
# Puts the URL $1 for the endpoint into the ConfigMaps that follow it, each given as NAMESPACE/NAME.
set -eu
export KUBECONFIG=/etc/kubernetes/admin.conf
url=$1
shift
for map; do
    # The server may not have loaded its new certificate yet.
    until old=$(kubectl --request-timeout=5s get configmap --namespace="${map%/*}" "${map#*/}" --ignore-not-found --output=yaml); do sleep 1; done
    [ -z "$old" ] || printf '%s\n' "$old" | sed "s|server: https://.*|server: $url|" | kubectl replace --filename=-
done
