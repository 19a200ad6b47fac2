#!/bin/sh
# Makes the snapshot $2, for RKE2 or k3s to restore, from the snapshot or stopped database $1. Its
# revision is bumped by $3 and marked compacted, but only if the machine has etcdutl: the distros
# have no option for that, and do not bring the program.
set -eu
umask 077
source=$1 target=$2 bump=$3
work=$target.preparing
database=$work/member/snap/db

# An earlier try may have gone on from here, and replaced the database.
[ ! -e "$target" ] || exit 0

# A database is made of whole pages. Only a snapshot has a hash after them.
size=$(wc -c <"$source")
is_snapshot() {
    [ $((size % 512)) != 0 ]
}

mkdir -p "${target%/*}"
rm -rf "$work"
trap 'rm -rf "$work"' EXIT
if command -v etcdutl >/dev/null; then
    set -- --data-dir="$work" --bump-revision="$bump" --mark-compacted
    is_snapshot || set -- "$@" --skip-hash-check
    if ! etcdutl snapshot restore "$source" "$@"; then
        echo "etcdutl could not bump the revision; install that of the cluster's etcd release, or remove it to go on without a bump" >&2
        exit 1
    fi
else
    echo "this server has no etcdutl, so etcd's revision is not bumped"
    if is_snapshot; then
        ln "$source" "$target"
        exit 0
    fi
    mkdir -p "${database%/*}"
    cp "$source" "$database"
fi

sum=$(sha256sum "$database")
for byte in $(echo "${sum%% *}" | sed 's/../& /g'); do
    printf %b "\\0$(printf %o "0x$byte")"
done >>"$database"
sync
mv "$database" "$target"
