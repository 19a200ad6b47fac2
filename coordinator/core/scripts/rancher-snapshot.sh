#!/bin/sh
# Has the RKE2 or k3s program $1, with the data folder $2, save its etcd to the file $3. The server
# token's password goes to the file $4, in the same folder.
set -eu
umask 077
program=$1 data=$2 file=$3 token_file=$4
folder=${file%/*}

fail() {
    echo "$1" >&2
    exit 1
}

# A power cut or a killed agent leaves its files behind.
for leftover in "$folder"/* "$folder/.metadata"; do
    [ "$leftover" = "$file" ] || [ "$leftover" = "$token_file" ] || rm -rf "$leftover"
done

# etcd is on the same disk, and must not run out of space.
needed_kib=$(du -k "$data/server/db/etcd/member/snap/db" | awk '{ print $1 * 2 }')
free_kib=$(df -Pk "$folder" | awk 'NR == 2 { print $4 }')
if [ "$free_kib" -lt "${needed_kib:?etcd has no database}" ]; then
    fail "cannot save etcd: $folder has $free_kib KiB free, and needs $needed_kib KiB, which is twice the database"
fi

# The server chooses the file's name, and may put a folder of metadata beside this one.
trap 'rm -rf "$folder/saving" "$folder/.metadata"' EXIT
mkdir "$folder/saving"
# The command also reads the server's config. It refuses an option that it meets under two names,
# so these have the names of the config's keys.
"$program" etcd-snapshot save --data-dir="$data" --etcd-snapshot-dir="$folder/saving" \
    --etcd-snapshot-compress=false --etcd-s3=false

# The command succeeds even if the server could not read etcd.
set -- "$folder"/saving/*
if [ $# != 1 ] || [ ! -s "$1" ] || [ "${1%.part}" != "$1" ]; then
    fail "${program##*/} saved no snapshot; the log of its service says why"
fi
mv "$1" "$file"
sed 's/^K10[0-9a-f]*::[^:]*://' "$data/server/token" >"$token_file"
