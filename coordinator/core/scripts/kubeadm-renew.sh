#!/bin/sh
# Has kubeadm renew a server's certificates and kubeconfigs, by the settings in the file $1.
set -eu
settings=$1
cd /etc/kubernetes
copies=pki/.muster-before-renewal

# kubeadm writes each file in place, and makes each certificate after the old one. So a crash can
# leave an empty file that stops every later renewal, unless there is a copy.
umask 077
mkdir -p "$copies/pki/etcd"
for file in ./*.conf pki/*.crt pki/etcd/*.crt; do
    if [ -s "$file" ]; then
        cp -p "$file" "$copies/$file"
    elif [ -e "$file" ] && [ -s "$copies/$file" ]; then
        cp -p "$copies/$file" "$file"
    fi
done
sync -f .

# A server that muster did not start may lack the file. kubeadm then asks the cluster.
if [ -e "$settings" ]; then
    kubeadm certs renew all --config "$settings"
else
    kubeadm certs renew all
fi
sync -f .
rm -rf "$copies"
