//! The script that gives a kubeadm server's etcd its new data.

use muster_tests::programs::Ran;

use super::Folder;

const KUBEADM: &str = "#!/bin/sh\nprintf '%s\\n' example.org/kube-proxy:1 example.org/etcd:3.6\n";
/// Stands for kubectl, and also for the kubelet that runs the pod which kubectl has printed.
const ETCDUTL_SUCCEEDS: &str = r#"#!/bin/sh
echo "$5" >>images
mkdir -p /var/lib/etcd/work/task/member /var/log/pods/kube-system_pod-head_1/done
echo new >/var/lib/etcd/work/task/member/db
touch /var/log/pods/kube-system_pod-head_1/done/0.log
"#;
const ETCDUTL_FAILS: &str = r#"#!/bin/sh
mkdir -p /var/log/pods/kube-system_pod-head_1/restore
echo 'TIME stderr F Error: expected sha256' >/var/log/pods/kube-system_pod-head_1/restore/0.log
"#;

fn server(kubectl: &str, files: &[(&str, &str)]) -> Folder {
    let programs = [
        ("bin/kubeadm", KUBEADM),
        ("bin/kubectl", kubectl),
        (
            "var/lib/kubelet/config.yaml",
            "kind: KubeletConfiguration\n",
        ),
    ];
    Folder::with(&[&programs[..], files].concat())
}

fn restore(server: &Folder) -> Ran {
    let arguments = ["pod.json", "pod", "/var/lib/etcd/work/task", "7", "aside"];
    server.run("kubeadm-restore-etcd.sh", &arguments)
}

fn data_set_aside(server: &Folder) -> Vec<String> {
    let folders = server.path("aside").read_dir().into_iter().flatten();
    let read = |folder: std::fs::DirEntry| std::fs::read_to_string(folder.path().join("member/db"));
    folders
        .map(|folder| read(folder.unwrap()).unwrap())
        .collect()
}

#[test]
fn the_former_data_is_set_aside_wherever_an_earlier_try_was_cut_short() {
    let untouched = [("var/lib/etcd/member/db", "old")];
    let between_the_moves = [("var/lib/etcd/work/former/db", "old")];
    let after_the_moves = [
        ("var/lib/etcd/work/former/db", "old"),
        ("var/lib/etcd/member/db", "new\n"),
        ("var/lib/etcd/member/muster-epoch", "7\n"),
    ];
    for files in [&untouched[..], &between_the_moves, &after_the_moves] {
        let server = server(ETCDUTL_SUCCEEDS, files);
        restore(&server).ok();
        assert_eq!(
            server.listing("var/lib/etcd/member"),
            ["db=new\n", "muster-epoch=7\n"]
        );
        assert_eq!(data_set_aside(&server), ["old"]);
        assert!(!server.path("var/lib/etcd/work").exists());
    }
}

#[test]
fn a_second_try_keeps_what_was_written_since_the_first() {
    let server = server(ETCDUTL_SUCCEEDS, &[]);
    restore(&server).ok();
    server.write("var/lib/etcd/member/db", "newer");
    restore(&server).ok();
    assert_eq!(server.read("var/lib/etcd/member/db"), "newer");
    assert_eq!(server.read("images"), "*=example.org/etcd:3.6\n");
    assert_eq!(server.listing("etc/kubernetes/manifests"), [""; 0]);
}

#[test]
fn a_failure_of_etcdutl_is_quoted_and_changes_nothing() {
    let server = server(ETCDUTL_FAILS, &[("var/lib/etcd/member/db", "old")]);
    restore(&server).fails(1, "expected sha256");
    assert_eq!(server.listing("var/lib/etcd/member"), ["db=old"]);
    assert_eq!(server.listing("etc/kubernetes/manifests"), [""; 0]);
}
