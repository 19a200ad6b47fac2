#!/usr/bin/env bash
# Makes container images from the binaries in SCRATCH/bin, under the names that kubeadm expects,
# as docker-archive files in SCRATCH/archives. The end of this file lists the images that it knows.
# Usage: archives.sh ROOT SCRATCH KUBERNETES_VERSION IMAGE...
set -euo pipefail

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
root=$1 scratch=$2 version=$3
shift 3
# The names that kubeadm 1.34 asks for by default. The programs behind them are older.
default_etcd=registry.k8s.io/etcd:3.6.5-0
default_coredns=registry.k8s.io/coredns/coredns:v1.12.1
architecture=$(dpkg --print-architecture)
mkdir "$scratch/archives" "$scratch/layers"
cd "$scratch/layers"

# Copies the files of ROOT that stdin lists, and follows links. Usage: copy_from_root FOLDER
copy_from_root() {
    sort -u | chroot "$root" tar --create --dereference --absolute-names --files-from=- |
        tar --extract --directory="$1" --absolute-names --transform='s,^/,,'
}

# Every image starts from one layer: busybox, and the parts of glibc that Go programs link to.
mkdir -p base/{bin,etc,tmp}
chmod 1777 base/tmp
install "$root/bin/busybox" base/bin
chroot base /bin/busybox --install -s /bin
chroot "$root" ldd /usr/bin/etcdctl | grep -o '/[^ ]*' >libraries
libc=$(grep '/libc\.so' libraries)
printf '%s\n' "${libc%/*}"/{libresolv.so.2,libpthread.so.0,libdl.so.2} >>libraries
copy_from_root base <libraries
tar --create --file=base.tar --directory=base .

# Usage: archive NAME:TAG COMMAND_AS_A_JSON_MEMBER LAYER...
archive() {
    local tag=$1 command=$2 layer digest files='' digests=''
    shift 2
    for layer; do
        digest=$(sha256sum <"$layer")
        files+=${files:+,}\"$layer\"
        digests+=${digests:+,}\"sha256:${digest:0:64}\"
    done
    cat >config.json <<END
{
  "architecture": "$architecture",
  "os": "linux",
  "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/bin"], $command},
  "rootfs": {"type": "layers", "diff_ids": [$digests]}
}
END
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$tag\"], \"Layers\": [$files]}]" \
        >manifest.json
    tar --create --force-local --file="../archives/${tag##*/}.tar" \
        manifest.json config.json "$@"
}

# Makes an image of the base layer and a folder. Usage: archive_folder FOLDER NAME:TAG COMMAND
archive_folder() {
    tar --create --file="$1.tar" --directory="$1" .
    archive "$2" "$3" base.tar "$1.tar"
}

# The image also gets whatever is already in the folder PROGRAM. Usage: archive_program PROGRAM TAG
archive_program() {
    install -D "../bin/$1" "$1/usr/local/bin/$1"
    archive_folder "$1" "registry.k8s.io/$1:$2" "\"Cmd\": [\"$1\"]"
}

# kube-proxy writes its rules by running iptables. Usage: add_iptables FOLDER
add_iptables() {
    local program=/usr/sbin/xtables-nft-multi name
    mkdir "$1"
    {
        printf '%s\n' "$program" "/usr${libc%/*}/xtables"
        chroot "$root" ldd "$program" | grep -o '/[^ ]*'
        echo "${libc%/*}/libm.so.6"
    } | copy_from_root "$1"
    for name in ip{,6}tables{,-save,-restore}; do
        ln -s "$program" "$1/usr/sbin/$name"
    done
}

for image; do
    case $image in
    kube-apiserver | kube-controller-manager | kube-scheduler)
        archive_program "$image" "v$version"
        ;;
    kube-proxy)
        add_iptables kube-proxy
        archive_program kube-proxy "v$version"
        ;;
    etcd)
        etcd_version=$(chroot "$root" etcdctl version | sed -n 's/^etcdctl version: //p')
        install -D --target-directory=etcd/usr/local/bin ../bin/etcd{ctl,utl}
        archive_program etcd "$etcd_version-0"
        ;;
    etcd-under-default-name)
        install -D ../bin/etcd default-etcd/opt/etcd
        install -D "$here/entrypoints/etcd.sh" default-etcd/usr/local/bin/etcd
        install ../bin/etcd{ctl,utl} default-etcd/usr/local/bin
        archive_folder default-etcd "$default_etcd" '"Cmd": ["etcd"]'
        ;;
    coredns)
        install -D ../bin/coredns coredns/usr/local/bin/coredns
        install "$here/entrypoints/coredns.sh" coredns/coredns
        archive_folder coredns "$default_coredns" '"Entrypoint": ["/coredns"]'
        ;;
    pause)
        install -D "$here/entrypoints/pause.sh" pause/pause
        archive_folder pause registry.k8s.io/pause:3.10.1 '"Entrypoint": ["/pause"]'
        ;;
    busybox)
        archive localhost/busybox:lab '"Cmd": ["sh"]' base.tar
        ;;
    *)
        echo "lab: there is no recipe for the image $image" >&2
        exit 1
        ;;
    esac
done
