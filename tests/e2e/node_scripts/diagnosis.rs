//! The script with which a node looks at its own services, disks and static pods.

use super::Folder;

const SYSTEMCTL: &str = "#!/bin/sh\nfor unit; do :; done\ncat \"state/$unit\"\n";
const JOURNALCTL: &str = "#!/bin/sh\nfor unit; do :; done\ncat \"log/${unit#*=}\"\n";
/// Has the lines of the file `space` as its table of blocks, and those of `inodes` as the other.
const DF: &str =
    "#!/bin/sh\necho Filesystem\nif [ \"$1\" = -Pk ]; then cat space; else cat inodes; fi\n";
const RUNNING: &str = "LoadState=loaded\nSubState=running\n";

fn healthy() -> Folder {
    let folder = Folder::with(&[
        ("bin/systemctl", SYSTEMCTL),
        ("bin/journalctl", JOURNALCTL),
        ("bin/df", DF),
        ("run/systemd/system/mark", ""),
        ("var/lib/kubelet/config.yaml", ""),
        ("var/log/mark", ""),
        ("space", "a 900000 1 899999\nb 900000 1 899999\n"),
        ("inodes", "a 5000 1 4999\nb 0 0 0\n"),
        ("state/containerd", RUNNING),
        ("state/kubelet", RUNNING),
        ("log/kubelet.service", ""),
    ]);
    folder.add_process(10, 1, &["kube-controller"]);
    folder
}

fn diagnose(folder: &Folder) -> String {
    let folders = "/var/lib/kubelet /var/lib/absent /var/log";
    let arguments = [
        "containerd kubelet",
        folders,
        "kube-controller-manager kube-scheduler",
        "",
    ];
    folder.run("diagnose.sh", &arguments).ok()
}

#[test]
fn a_healthy_machine_prints_nothing_and_a_full_disk_is_named_by_its_folder() {
    let folder = healthy();
    assert_eq!(diagnose(&folder), "");
    folder.write("space", "a 900000 1 899999\nb 900000 899999 1\n");
    assert_eq!(diagnose(&folder), "full\t/var/log\t\t\n");

    let folder = healthy();
    folder.write("inodes", "a 5000 5000 0\nb 0 0 0\n");
    assert_eq!(diagnose(&folder), "full\t/var/lib/kubelet\t\t\n");
}

#[test]
fn a_service_has_stopped_or_exits_with_its_last_complaint_unless_kubeadm_has_not_set_it_up() {
    let folder = healthy();
    folder.write("state/containerd", "LoadState=loaded\nSubState=dead\n");
    folder.write("state/kubelet", "LoadState=loaded\nSubState=auto-restart\n");
    let log = "E1230 05:13:02.515209 510 run.go:72] \"command failed\" err=\"unknown\tflag\"\n\
               Usage:\n      --fail-swap-on   Makes it fail with an error\n";
    folder.write("log/kubelet.service", log);
    assert_eq!(
        diagnose(&folder),
        "stopped\tcontainerd\t\t\nexiting\tkubelet\t\"command failed\" err=\"unknown flag\"\t\n"
    );

    folder.write("state/containerd", "LoadState=not-found\nSubState=dead\n");
    std::fs::remove_file(folder.path("var/lib/kubelet/config.yaml")).unwrap();
    assert_eq!(diagnose(&folder), "");
}

#[test]
fn a_pod_that_does_not_run_has_the_kubelets_reason_or_its_own_last_complaint() {
    let folder = healthy();
    let complains = |pod: &str, reason: &str| {
        let line = format!(
            r#"E1230 pod_workers.go:1324] "Error syncing pod, skipping" err="failed to \"StartContainer\" for \"{pod}\" with {reason}" pod="kube-system/{pod}-head" podUID="1""#
        );
        folder.write("log/kubelet.service", &(line + "\n"));
    };
    complains("kube-controller-manager", "CrashLoopBackOff: long ago");
    assert_eq!(diagnose(&folder), "");

    complains(
        "kube-scheduler",
        r#"ImagePullBackOff: \"Back-off pulling image\""#,
    );
    assert_eq!(
        diagnose(&folder),
        "pod\tkube-scheduler\tImagePullBackOff: \\\"Back-off pulling image\\\"\"\t\n"
    );

    let log = "var/log/pods/kube-system_kube-scheduler-head_1/kube-scheduler/3.log";
    folder.write(log, "2026-12-30T05:13:02.5Z stderr F Error: unknown flag\n2026-12-30T05:13:02.6Z stderr F Bye\n");
    complains("kube-scheduler", "CrashLoopBackOff: back-off 10s");
    assert_eq!(
        diagnose(&folder),
        format!("pod\tkube-scheduler\tCrashLoopBackOff: Error: unknown flag\t/{log}\n")
    );
}

#[test]
fn rke2s_kubelet_is_quoted_from_its_own_log_and_openrcs_services_from_theirs() {
    let folder = healthy();
    folder.write("state/rke2-agent", RUNNING);
    folder.write(
        "log/rke2-agent.service",
        "level=error msg=\"Kubelet exited: exit status 1\"\n",
    );
    folder.write("var/kubelet.log", "Error: unknown flag\n");
    let of_rke2 = || {
        folder
            .run("diagnose.sh", &["rke2-agent", "", "", "/var/kubelet.log"])
            .ok()
    };
    assert_eq!(of_rke2(), "exiting\tkubelet\tError: unknown flag\t\n");
    folder.add_process(11, 1, &["kubelet"]);
    assert_eq!(of_rke2(), "");

    let alpine = Folder::with(&[
        (
            "bin/rc-service",
            "#!/bin/sh\necho ' * status: crashed'\nexit 32\n",
        ),
        (
            "var/log/k3s.log",
            "time=\"2026-12-30T05:13:02Z\" level=fatal msg=\"no token\"\n",
        ),
    ]);
    let said = alpine.run("diagnose.sh", &["k3s", "", "", ""]).ok();
    assert_eq!(said, "exiting\tk3s\tlevel=fatal msg=\"no token\"\t\n");
}
