//! The scripts that read and renew certificates.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;

use super::{FAILS, Folder, RECORDS};

const KEY: &str = "-----BEGIN EC PRIVATE KEY-----\nS0VZ\n-----END EC PRIVATE KEY-----\n";
const SETTINGS: &str = "/etc/kubernetes/muster/kubeadm.yaml";

fn certificate(lines: &str) -> String {
    format!("-----BEGIN CERTIFICATE-----\n{lines}\n-----END CERTIFICATE-----\n")
}

fn kubeconfig_with(certificate: &str) -> String {
    format!(
        "users:\n- user:\n    client-certificate-data: {}\n    client-key-data: {}\n",
        STANDARD.encode(certificate),
        STANDARD.encode(KEY)
    )
}

#[test]
fn only_the_first_certificate_of_each_file_is_listed_and_never_a_key() {
    let folder = Folder::with(&[
        (
            "etc/k/chain.crt",
            &(certificate("QU\nJD") + &certificate("Q0E=")),
        ),
        (
            "var/key-first.pem",
            &(KEY.to_owned() + &certificate("REVG")),
        ),
        (
            "etc/k/admin.conf",
            &kubeconfig_with(&(KEY.to_owned() + &certificate("R0hJ"))),
        ),
        (
            "etc/k/kubelet.conf",
            "users:\n- user:\n    client-certificate: a.pem\n",
        ),
        (
            "etc/k/cut.pem",
            &format!("-----BEGIN CERTIFICATE-----\nQU\n{KEY}-----END CERTIFICATE-----"),
        ),
        ("var/marker", ""),
    ]);
    let files = "chain.crt /var/key-first.pem admin.conf kubelet.conf cut.pem absent.crt";
    let mut arguments = vec!["/var/marker", "/etc/k"];
    arguments.extend(files.split(' '));
    let listed = "chain.crt QUJD\n/var/key-first.pem REVG\nadmin.conf R0hJ\n";
    assert_eq!(folder.run("list-certificates.sh", &arguments).ok(), listed);

    folder.write("var/marker", "begun\n");
    assert_eq!(
        folder.run("list-certificates.sh", &arguments).ok(),
        format!("unfinished\n{listed}")
    );
}

#[test]
fn a_certificate_that_a_crash_of_kubeadm_has_emptied_is_put_back_for_the_next_renewal() {
    let folder = Folder::with(&[
        ("bin/kubeadm", "#!/bin/sh\n: >pki/etcd/peer.crt\nexit 1\n"),
        ("etc/kubernetes/muster/kubeadm.yaml", ""),
        ("etc/kubernetes/admin.conf", "admin"),
        ("etc/kubernetes/pki/etcd/peer.crt", "old"),
    ]);
    assert_eq!(folder.run("kubeadm-renew.sh", &[SETTINGS]).code, Some(1));

    let renews = "#!/bin/sh\nprintf ', then %s' \"$*\" >>pki/etcd/peer.crt\n";
    folder.write("bin/kubeadm", renews);
    folder.run("kubeadm-renew.sh", &[SETTINGS]).ok();
    assert_eq!(
        folder.read("etc/kubernetes/pki/etcd/peer.crt"),
        format!("old, then certs renew all --config {SETTINGS}")
    );
    assert_eq!(folder.listing("etc/kubernetes/pki"), ["etcd="]);
}

#[test]
fn kubeadms_api_server_is_restarted_and_neither_etcd_nor_a_users_program() {
    let server = |kill: &str| {
        let folder = Folder::with(&[("bin/stand-in-kill", &format!("{RECORDS}{kill}"))]);
        let flag = "--kubelet-client-certificate=/etc/kubernetes/pki/apiserver-kubelet-client.crt";
        folder.add_process(
            10,
            1,
            &["etcd", "--cert-file=/etc/kubernetes/pki/etcd/server.crt"],
        );
        folder.add_process(11, 1, &["kube-apiserver", flag]);
        folder.add_process(12, 1, &["kube-scheduler", "--kubeconfig=/own.conf"]);
        folder
    };
    const SCRIPT: &str = "kubeadm-restart-control-plane.sh";

    let lingering = server("[ \"$2\" = TERM ] || mv proc/11 proc/21\n");
    lingering.run(SCRIPT, &[]).ok();
    assert_eq!(
        lingering.read("calls"),
        "stand-in-kill -s TERM 11\nstand-in-kill -s KILL 11\n"
    );
    server("").run(SCRIPT, &[]).fails(1, "cannot be killed");

    let backed_off = |restart: &str| {
        let folder = server("mv proc/11 ended\n");
        folder.write("run/systemd/system/mark", "");
        folder.write("bin/systemctl", &format!("{RECORDS}{restart}"));
        folder
    };
    let mended = backed_off("mv ended proc/21\n");
    mended.run(SCRIPT, &[]).ok();
    assert_eq!(
        mended.read("calls"),
        "stand-in-kill -s TERM 11\nsystemctl try-restart kubelet\n"
    );
    backed_off("")
        .run(SCRIPT, &[])
        .fails(1, "has not been started again");
}

#[test]
fn a_servers_kubelet_gets_a_certificate_in_its_store_only_if_kubeadm_has_made_one() {
    const CURRENT: &str = "var/lib/kubelet/pki/kubelet-client-current.pem";
    let folder = Folder::with(&[
        ("bin/kubeadm", FAILS),
        ("etc/kubernetes/kubelet.conf", &kubeconfig_with("expired")),
        ("made", &kubeconfig_with(&certificate("TkVX"))),
        (CURRENT, "expired"),
    ]);
    let sign = || folder.run("kubeadm-sign-kubelet.sh", &[SETTINGS, "head"]);
    assert_eq!(sign().code, Some(1));
    folder.write("bin/kubeadm", RECORDS);
    sign().fails(1, "has no certificate");
    assert_eq!(folder.read(CURRENT), "expired");

    folder.write("bin/kubeadm", "#!/bin/sh\ncat made\n");
    assert_eq!(sign().ok(), "");
    assert_eq!(
        folder.read("calls"),
        "kubeadm kubeconfig user --org system:nodes --client-name system:node:head\n"
    );
    assert_eq!(folder.read(CURRENT), certificate("TkVX") + KEY);
    assert!(folder.path(CURRENT).is_symlink());
    assert_eq!(crate::mode(&folder.path(CURRENT)), 0o600);
    assert_eq!(
        folder.read("etc/kubernetes/kubelet.conf"),
        format!(
            "users:\n- user:\n    client-certificate: /{CURRENT}\n    client-key: /{CURRENT}\n"
        )
    );
}

#[test]
fn a_workers_kubelet_bootstraps_through_the_server_that_it_already_uses() {
    const KUBECONFIG: &str = "etc/kubernetes/kubelet.conf";
    let folder = Folder::with(&[(
        KUBECONFIG,
        "- cluster:\n    server: https://[fd00::1]:6443\n",
    )]);
    let write = || folder.run("kubeadm-bootstrap-kubelet.sh", &["/run/token", "bootstrap"]);
    write().ok();
    let written = folder.read("bootstrap");
    assert!(
        written.contains("\n    server: https://[fd00::1]:6443\n"),
        "{written}"
    );
    assert!(
        written.contains("\n    tokenFile: /run/token\n"),
        "{written}"
    );

    for other_form in ["", "server: https://a\nserver: https://b\n"] {
        folder.write(KUBECONFIG, other_form);
        write().fails(1, "exactly one server");
    }
}
