//! The scripts around kubectl, which all distros share.

use super::Folder;

/// A kubectl that records its verb and runs the given shell commands for it.
fn kubectl(cases: &str) -> Folder {
    let program = format!("#!/bin/sh\necho \"$*\" >\"call-$1\"\ncase $1 in {cases} esac\n");
    Folder::with(&[("bin/kubectl", &program)])
}

#[test]
fn a_failed_drain_passes_only_if_the_api_says_that_the_node_is_gone() {
    let drain = |get: &str| {
        let refuse = r#"echo 'Error from server (NotFound): nodes "n1" not found' >&2; exit 1"#;
        kubectl(&format!("drain) {refuse} ;; get) {get} ;;")).run("drain.sh", &["n1", "kubectl"])
    };
    drain(":").ok();
    drain("echo node/n1").fails(1, "NotFound");
    drain("exit 1").fails(1, "NotFound");

    let drained = kubectl("get) exit 1 ;;");
    drained.run("drain.sh", &["n1", "kubectl"]).ok();
    assert!(
        drained
            .read("call-drain")
            .starts_with("drain n1 --ignore-daemonsets")
    );
}

#[test]
fn a_blocked_drain_names_each_pod_that_is_in_the_way_once() {
    let blocked = "echo 'error when evicting pods/a (will retry after 5s): budget'";
    let cases = format!(
        "drain) echo node/n1 cordoned; {blocked}; {blocked}; echo pod/b evicted; exit 1 ;; \
         get) echo node/n1 ;;"
    );
    let ran = kubectl(&cases).run("drain.sh", &["n1", "kubectl"]);
    assert_eq!(ran.code, Some(1));
    assert_eq!(ran.stderr, "error when evicting pods/a: budget\n");
}

#[test]
fn a_taint_is_taken_only_off_the_nodes_that_have_it() {
    let arguments = ["gpu:NoSchedule", "a b c d", "kubectl"];
    let taints = "get) echo a gpu:NoSchedule; echo b gpu:NoExecute; echo c gpu:NoSchedule ;;";
    let some = kubectl(taints);
    some.run("untaint.sh", &arguments).ok();
    assert!(
        some.read("call-get")
            .starts_with("get nodes a b c d --ignore-not-found")
    );
    assert_eq!(some.read("call-taint"), "taint nodes a c gpu:NoSchedule-\n");

    let none = kubectl("get) echo b gpu:NoExecute ;;");
    none.run("untaint.sh", &arguments).ok();
    assert_eq!(none.read("call-taint"), "");

    let fails = "echo not found >&2; exit 1";
    kubectl(&format!("get) {fails} ;;"))
        .run("untaint.sh", &arguments)
        .fails(1, "not found");
    let refuses = kubectl(&format!("{taints} taint) {fails} ;;"));
    refuses.run("untaint.sh", &arguments).fails(1, "not found");
}

#[test]
fn the_write_check_applies_a_lease_with_the_time_and_fails_when_kubectl_does() {
    let folder = kubectl("apply) cat >lease; echo applied ;; *) exit 7 ;;");
    folder.write("bin/date", "#!/bin/sh\necho 2030-01-02T03:04:05.000000Z\n");
    assert_eq!(folder.run("renew-lease.sh", &["kubectl", "apply"]).ok(), "");
    let lease: serde_json::Value = serde_json::from_str(&folder.read("lease")).unwrap();
    assert_eq!(lease["kind"], "Lease");
    assert_eq!(lease["spec"]["renewTime"], "2030-01-02T03:04:05.000000Z");
    assert_eq!(
        folder.run("renew-lease.sh", &["kubectl", "other"]).code,
        Some(7)
    );
}

#[test]
fn a_signing_request_is_awaited_and_deleted_whether_or_not_it_is_signed() {
    let sign = |cases: &str| {
        let folder = kubectl(&format!("config) printf CA ;; {cases}"));
        let arguments = ["muster-1", "request", "signed", "kubectl"];
        let ran = folder.run("sign-certificate.sh", &arguments);
        let deletion = folder.read("call-delete");
        assert!(deletion.starts_with("delete certificatesigningrequest muster-1"));
        (ran, folder.read("signed"))
    };
    let (ran, signed) = sign("get) if [ -e asked ]; then printf CRT; fi; touch asked ;;");
    ran.ok();
    assert_eq!(signed, "CA\nCRT\n");

    sign("").0.fails(1, "kube-controller-manager");
    let refuses = "certificate) echo forbidden >&2; exit 1 ;;";
    sign(refuses).0.fails(1, "forbidden");
}

#[test]
fn only_the_nodes_passwords_are_forgotten_and_a_failed_list_is_a_failure() {
    const SCRIPT: &str = "rancher-forget-node-passwords.sh";
    let folder = kubectl(
        "get) echo secret/a.node-password.k3s; echo secret/k3s-serving; echo secret/b.node-password.k3s ;;",
    );
    folder.run(SCRIPT, &["kubectl"]).ok();
    assert_eq!(
        folder.read("call-delete"),
        "delete --ignore-not-found --wait=false secret/a.node-password.k3s secret/b.node-password.k3s\n"
    );
    assert_eq!(
        kubectl("get) exit 1 ;;").run(SCRIPT, &["kubectl"]).code,
        Some(1)
    );
}
