//! The script that saves a kubeadm server's etcd.

use std::os::unix::fs::symlink;

use muster_tests::programs::Ran;

use super::{Folder, RECORDS};

const DATABASE: &str = "var/lib/etcd/member/snap/db";
const ETCDCTL: &str = "proc/20/root/usr/local/bin/etcdctl";

/// A server with a database of 100 KiB. Process 20 is its etcd, and process 10 only looks like it.
fn server(free_kib: u32) -> Folder {
    let df = format!("#!/bin/sh\necho heading\necho disk 900 700 {free_kib} 80% mount\n");
    let folder = Folder::with(&[
        (DATABASE, "data"),
        ("bin/du", "#!/bin/sh\necho 100 db\n"),
        ("bin/df", &df),
        (ETCDCTL, RECORDS),
        (
            "proc/10/root/usr/local/bin/etcdctl",
            "#!/bin/sh\necho another >>calls\n",
        ),
        ("proc/10/fd/3", "data"),
        ("proc/20/fd/0", ""),
        ("work/new.db", ""),
        ("work/old.db.part", "left by a power cut"),
    ]);
    for id in [10, 20] {
        let flag = "--peer-cert-file=/etc/kubernetes/pki/etcd/peer.crt";
        folder.add_process(id, 1, &["etcd", flag]);
    }
    symlink(folder.path(DATABASE), folder.path("proc/20/fd/7")).unwrap();
    folder
}

fn save(folder: &Folder, encryption_config: &str) -> Ran {
    folder.run("kubeadm-snapshot.sh", &["work/new.db", encryption_config])
}

#[test]
fn etcd_is_saved_by_the_etcdctl_of_its_own_image_and_leftovers_are_deleted() {
    let folder = server(200);
    save(&folder, "").ok();
    assert_eq!(
        folder.read("calls"),
        "etcdctl --endpoints=https://127.0.0.1:2379 --cacert=/etc/kubernetes/pki/etcd/ca.crt \
         --cert=/etc/kubernetes/pki/etcd/healthcheck-client.crt \
         --key=/etc/kubernetes/pki/etcd/healthcheck-client.key snapshot save work/new.db\n"
    );
    assert_eq!(folder.listing("work"), ["new.db="]);
}

#[test]
fn etcd_is_not_saved_without_room_or_etcdctl_or_a_running_etcd() {
    save(&server(199), "").fails(1, "has 199 KiB free, and needs 200 KiB");

    let folder = server(200);
    std::fs::remove_file(folder.path(ETCDCTL)).unwrap();
    save(&folder, "").fails(1, "cannot find etcdctl");
    std::fs::remove_dir_all(folder.path("proc/20")).unwrap();
    save(&folder, "").fails(1, "cannot find a running etcd");
    assert_eq!(folder.read("calls"), "");
}

#[test]
fn an_encrypted_etcd_is_not_saved_without_its_keys() {
    let folder = server(200);
    save(&folder, "/etc/keys.yaml").ok();

    folder.write(
        "etc/kubernetes/manifests/kube-apiserver.yaml",
        "    - --encryption-provider-config=/etc/keys.yaml\n",
    );
    for path in ["", "/etc/keys.yaml"] {
        save(&folder, path).fails(1, "cannot be restored without its keys");
    }
    folder.write("etc/keys.yaml", "keys");
    save(&folder, "/etc/keys.yaml").ok();
}
