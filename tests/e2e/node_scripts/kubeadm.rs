//! The scripts of kubeadm's nodes.

use std::os::unix::fs::PermissionsExt;

use super::{FAILS, Folder, RECORDS};

const ENDPOINT: &str = "https://new.example:6443";
const OWN_API: &str = "https://[fd00::2]:6443";

/// Stands for kubectl. Its kubeconfigs are one line with the cluster's name, `=` and the server,
/// and its ConfigMaps are files in `maps`. It fails once for each file in `outages`.
const KUBECTL: &str = r#"#!/bin/sh
for word; do
    case $word in
    --kubeconfig=* | --patch-file=* | --from-file=*) file=${word##*=} ;;
    esac
done
case "$*" in
'config view'*'.name}') IFS== read -r name _ <"$file" && echo "$name" ;;
'config view'*'.server}') IFS== read -r _ server <"$file" && echo "$server" ;;
'config '*set*tls-server-name*) echo "$2 $3${5:+ $4}" >>names ;;
'config set'*) name=${3#clusters.} && echo "${name%.server}=$4" >"$file" ;;
'get configmap'*)
    for outage in outages/*; do [ ! -e "$outage" ] || { rm "$outage"; exit 1; }; done
    [ ! -e "maps/$3" ] || cat "maps/$3"
    ;;
'create configmap'*) cat "$file" ;;
'patch configmap'*) cat "$file" >"maps/$3" && echo "$3 $4" >>patched ;;
*) exit 1 ;;
esac
"#;

#[test]
fn the_api_certificate_is_replaced_only_once_kubeadm_has_made_a_new_one() {
    let renew = |kubeadm: &str| {
        let folder = Folder::with(&[
            ("bin/kubeadm", kubeadm),
            ("etc/kubernetes/pki/ca.crt", "CA"),
            ("etc/kubernetes/pki/ca.key", "CA key"),
            ("etc/kubernetes/pki/apiserver.crt", "old"),
            ("etc/kubernetes/pki/apiserver.key", "old key"),
            (
                "etc/kubernetes/pki/work/apiserver.crt",
                "of a try that was killed",
            ),
        ]);
        let ran = folder.run(
            "kubeadm-certificate.sh",
            &["config", "/etc/kubernetes/pki/work"],
        );
        (ran.code, folder.listing("etc/kubernetes/pki").join(", "))
    };
    let signs = "#!/bin/sh\nset -e\ncd /etc/kubernetes/pki/work\n[ ! -e apiserver.crt ]\n\
                 printf 'by %s' \"$(cat ca.key)\" >apiserver.crt\nprintf 'new key' >apiserver.key\n";
    let new = "apiserver.crt=by CA key, apiserver.key=new key, ca.crt=CA, ca.key=CA key";
    assert_eq!(renew(signs), (Some(0), new.to_owned()));
    let old = "apiserver.crt=old, apiserver.key=old key, ca.crt=CA, ca.key=CA key";
    assert_eq!(renew(FAILS), (Some(1), old.to_owned()));
}

#[test]
fn the_endpoint_is_announced_in_the_config_maps_that_exist_and_lack_it() {
    let folder = Folder::with(&[
        ("bin/kubectl", KUBECTL),
        ("maps/nameless", "=https://old.example:6443\n"),
        ("maps/named", "default=https://old.example:6443\n"),
        ("maps/current", &format!("default={ENDPOINT}\n")),
        ("outages/1", ""),
        ("outages/2", ""),
    ]);
    let mut arguments = vec![ENDPOINT];
    for name in ["nameless", "missing", "current", "named"] {
        arguments.extend(["space", name, "key"]);
    }
    folder.run("kubeadm-announce.sh", &arguments).ok();
    assert_eq!(
        folder.read("patched"),
        "nameless --namespace=space\nnamed --namespace=space\n"
    );
    assert_eq!(folder.read("maps/nameless"), format!("={ENDPOINT}\n"));
    assert_eq!(folder.read("maps/named"), format!("default={ENDPOINT}\n"));
    assert_eq!(folder.listing("run"), [""; 0]);
}

#[test]
fn kubeconfigs_get_the_new_endpoint_unless_they_use_the_nodes_own_api() {
    let folder = Folder::with(&[
        ("bin/kubectl", KUBECTL),
        (
            "etc/kubernetes/kubelet.conf",
            &format!("default={OWN_API}\n"),
        ),
        (
            "etc/kubernetes/admin.conf",
            "my.cluster=https://old.example:6443\n",
        ),
    ]);
    let admin = folder.path("etc/kubernetes/admin.conf");
    std::fs::set_permissions(&admin, PermissionsExt::from_mode(0o640)).unwrap();
    folder.run("kubeadm-endpoint.sh", &[ENDPOINT, OWN_API]).ok();
    let expected = [
        format!("admin.conf=my.cluster={ENDPOINT}\n"),
        format!("kubelet.conf=default={OWN_API}\n"),
    ];
    assert_eq!(folder.listing("etc/kubernetes"), expected);
    assert_eq!(crate::mode(&admin), 0o640);
}

#[test]
fn without_kubectl_only_a_kubeconfig_in_the_kubelets_own_form_is_changed() {
    const FILE: &str = "etc/kubernetes/kubelet.conf";
    let with_server = |url: &str| {
        format!(
            "clusters:\n- cluster:\n    certificate-authority-data: QUJD\n    server: {url}\n  \
             name: default-cluster\nusers:\n- name: a\\b\n"
        )
    };
    let folder = Folder::with(&[(FILE, &with_server("https://old.example:6443"))]);
    folder.run("kubeadm-endpoint.sh", &[ENDPOINT, OWN_API]).ok();
    assert_eq!(folder.read(FILE), with_server(ENDPOINT));

    let quoted = with_server("'https://old.example:6443'");
    let two = with_server("https://a.example\n    server: https://b.example");
    for other_form in [quoted, two] {
        folder.write(FILE, &other_form);
        folder
            .run("kubeadm-endpoint.sh", &[ENDPOINT, OWN_API])
            .fails(1, "install kubectl");
        assert_eq!(
            folder.listing("etc/kubernetes"),
            [format!("kubelet.conf={other_form}")]
        );
    }
}

#[test]
fn only_the_kubelet_moves_to_the_nodes_own_balancer_and_there_expects_a_certified_name() {
    const LOCAL: &str = "https://127.0.0.1:6444";
    const FILE: &str = "etc/kubernetes/kubelet.conf";
    let move_there = |folder: &Folder| {
        folder
            .run("kubeadm-endpoint.sh", &[ENDPOINT, OWN_API, LOCAL])
            .ok()
    };
    let move_back = |folder: &Folder| folder.run("kubeadm-endpoint.sh", &[ENDPOINT, OWN_API]).ok();

    let at_endpoint = format!("c={ENDPOINT}\n");
    let server = Folder::with(&[
        ("bin/kubectl", KUBECTL),
        (FILE, &at_endpoint),
        ("etc/kubernetes/admin.conf", &at_endpoint),
    ]);
    move_there(&server);
    assert_eq!(server.read(FILE), format!("c={LOCAL}\n"));
    assert_eq!(server.read("etc/kubernetes/admin.conf"), at_endpoint);
    move_back(&server);
    assert_eq!(server.read(FILE), at_endpoint);
    assert_eq!(
        server.read("names"),
        "set clusters.c.tls-server-name kubernetes\nunset clusters.c.tls-server-name\n"
    );

    let at_endpoint = format!("- cluster:\n    server: {ENDPOINT}\n  name: c\n");
    let worker = Folder::with(&[(FILE, &at_endpoint)]);
    for _ in 0..2 {
        move_there(&worker);
        assert_eq!(
            worker.read(FILE),
            format!(
                "- cluster:\n    server: {LOCAL}\n    tls-server-name: kubernetes\n  name: c\n"
            )
        );
    }
    move_back(&worker);
    assert_eq!(worker.read(FILE), at_endpoint);
}

/// A server whose kubelet stops nothing, and on which the user runs an etcd of their own.
fn server_with_a_dead_kubelet(kill: &str) -> Folder {
    let folder = Folder::with(&[
        ("bin/stand-in-kill", kill),
        ("etc/kubernetes/manifests/etcd.yaml", "pod"),
    ]);
    folder.add_process(
        10,
        1,
        &["etcd", "--peer-cert-file=/etc/kubernetes/pki/etcd/peer.crt"],
    );
    let flag = "--kubelet-client-certificate=/etc/kubernetes/pki/apiserver-kubelet-client.crt";
    folder.add_process(11, 1, &["kube-apiserver", flag]);
    folder.add_process(12, 1, &["etcd", "--peer-cert-file=/certificates/peer.crt"]);
    folder
}

#[test]
fn a_servers_stop_ends_kubeadms_etcd_and_no_other_and_fails_while_it_runs() {
    let obedient = server_with_a_dead_kubelet(&format!("{RECORDS}rm -r \"proc/$3\"\n"));
    obedient.run("kubeadm-stop.sh", &["aside", "server"]).ok();
    assert_eq!(obedient.listing("aside"), ["etcd.yaml=pod"]);
    assert_eq!(
        obedient.read("calls"),
        "stand-in-kill -s TERM 10\nstand-in-kill -s TERM 11\n"
    );

    let stuck = server_with_a_dead_kubelet(RECORDS);
    stuck
        .run("kubeadm-stop.sh", &["aside", "server"])
        .fails(1, "still runs");
    assert!(stuck.read("calls").ends_with("stand-in-kill -s KILL 11\n"));

    let superseded = server_with_a_dead_kubelet(&format!("{RECORDS}rm -r \"proc/$3\"\n"));
    superseded.write("etc/kubernetes/manifests/own.yaml", "the user's");
    let scheduler = [
        "kube-scheduler",
        "--kubeconfig=/etc/kubernetes/scheduler.conf",
    ];
    superseded.add_process(13, 1, &scheduler);
    superseded
        .run("kubeadm-stop.sh", &["aside", "at-once"])
        .ok();
    assert_eq!(superseded.listing("aside"), ["etcd.yaml=pod"]);
    assert!(superseded.read("calls").ends_with("TERM 13\n"));

    let worker = server_with_a_dead_kubelet(RECORDS);
    worker.run("kubeadm-stop.sh", &["aside", "worker"]).ok();
    assert_eq!(worker.read("calls"), "");
}

#[test]
fn the_kubelet_gets_a_service_unless_it_has_one_that_reads_kubeadms_flags() {
    const UNIT: &str = "etc/systemd/system/kubelet.service";
    let unit_after = |present: &str| {
        let systemctl = format!("{RECORDS}[ \"$1\" != cat ] || cat {UNIT}\n");
        let folder = Folder::with(&[
            ("bin/systemctl", &systemctl),
            ("bin/kubelet", ""),
            (UNIT, present),
        ]);
        folder
            .run(
                "kubelet-service.sh",
                &["systemd", "ExecStart=@KUBELET@ $FLAGS"],
            )
            .ok();
        assert!(folder.read("calls").ends_with("systemctl daemon-reload\n"));
        folder.read(UNIT)
    };
    assert_eq!(
        unit_after("ExecStart=kubelet"),
        "ExecStart=/bin/kubelet $FLAGS"
    );
    assert_eq!(
        unit_after("File=kubeadm-flags.env"),
        "File=kubeadm-flags.env"
    );

    let openrc = Folder::with(&[("etc/init.d/other", "")]);
    openrc
        .run("kubelet-service.sh", &["openrc", "command=@KUBELET@"])
        .ok();
    assert_eq!(
        openrc.read("etc/init.d/kubelet"),
        "command=/usr/bin/kubelet"
    );
    assert_eq!(crate::mode(&openrc.path("etc/init.d/kubelet")), 0o755);
}

#[test]
fn no_program_is_replaced_unless_all_of_them_run() {
    let (runs, cannot_run) = ("#!/bin/true\n", "#!/lib/no-such-loader\n");
    let with_kubelet = |kubelet| {
        let old = [("bin/kubeadm", "old"), ("bin/kubelet", "old")];
        Folder::with(&[&old[..], &[("new/kubeadm", runs), ("new/kubelet", kubelet)]].concat())
    };
    let arguments = ["new", "kubeadm", "kubelet"];
    let untouched = ["kubeadm=old", "kubelet=old"];

    let broken = with_kubelet(cannot_run);
    broken
        .run("replace-programs.sh", &arguments)
        .fails(1, "the downloaded kubelet cannot run");
    assert_eq!(broken.listing("bin"), untouched);

    let working = with_kubelet(runs);
    working
        .run(
            "replace-programs.sh",
            &[&["--only-try"], &arguments[..]].concat(),
        )
        .ok();
    assert_eq!(working.listing("bin"), untouched);
    working.run("replace-programs.sh", &arguments).ok();
    assert_eq!(working.listing("bin"), working.listing("new"));
}
