#!/bin/sh
# Writes the kubeconfig $2, with which a kubelet whose certificate has expired asks for a new one.
# It has the server that the kubelet uses now, and refers to the token in the file $1.
set -eu
token_file=$1 bootstrap=$2
kubeconfig=/etc/kubernetes/kubelet.conf

server=$(sed -n 's/^ *server: *//p' "$kubeconfig")
case $server in
'' | *[[:space:]]*)
    echo "$kubeconfig does not name exactly one server; \`muster node reset\` has the node join afresh" >&2
    exit 1
    ;;
esac

umask 077
cat >"$bootstrap" <<END
apiVersion: v1
kind: Config
clusters:
- name: cluster
  cluster:
    server: $server
    certificate-authority: /etc/kubernetes/pki/ca.crt
users:
- name: bootstrap
  user:
    tokenFile: $token_file
contexts:
- name: bootstrap
  context: {cluster: cluster, user: bootstrap}
current-context: bootstrap
END
