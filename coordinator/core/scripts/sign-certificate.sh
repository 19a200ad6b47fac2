#!/bin/sh
# Has the CertificateSigningRequest $1, whose manifest is the file $2, approved and signed. The file
# $3 gets two lines of Base64: the API's CA, and the certificate. The other words are kubectl's.
set -eu
name=$1 manifest=$2 result=$3
shift 3

ca=$("$@" config view --raw --flatten '--output=jsonpath={.clusters[0].cluster.certificate-authority-data}')
"$@" create --validate=false --filename "$manifest"
# If this fails, Kubernetes deletes the request by itself later.
trap '"$@" delete certificatesigningrequest "$name" --wait=false >/dev/null 2>&1 || :' EXIT
"$@" certificate approve "$name"

for _ in $(seq 30); do
    certificate=$("$@" get certificatesigningrequest "$name" '--output=jsonpath={.status.certificate}')
    if [ -n "$certificate" ]; then
        printf '%s\n' "$ca" "$certificate" >"$result"
        exit 0
    fi
    sleep 1
done
echo "the request was approved but not signed; check that kube-controller-manager runs, and has the CA's key" >&2
exit 1
