//! The scripts that spare a kubeadm server's kubelet its waits.

use super::{Folder, RECORDS};

const ENDPOINT: &str = "https://api.example:6443";
const OWN_API: &str = "https://10.0.0.2:6443";
const SOCKET: &str = "var/lib/kubelet/pod-resources/kubelet.sock";
const KUBECONFIG: &str = "etc/kubernetes/kubelet.conf";

/// Runs a join that ends with this code, once the API has been asked for the Node. That API is ready
/// when it is asked for the third time. Returns the script's code and its calls to systemctl.
fn join(is_registered: bool, code: i32) -> (Option<i32>, String) {
    let kubectl = format!(
        "#!/bin/sh\ncase $* in\n*/readyz/informer-sync) echo >>asked; [ $(wc -l <asked) -ge 3 ] ;;\n\
         */nodes/head) touch looked; {is_registered} ;;\nesac\n"
    );
    let kubeadm = format!(
        "#!/bin/sh\nmkdir -p /var/lib/etcd/member\n\
         for _ in $(seq 500); do [ -e looked ] || /bin/sleep 0.02; done\nexit {code}\n"
    );
    let folder = Folder::with(&[
        ("bin/kubectl", &kubectl),
        ("bin/kubeadm", &kubeadm),
        ("bin/systemctl", RECORDS),
        ("bin/stand-in-kill", "#!/bin/sh\nkill \"$@\"\n"),
        ("run/systemd/system/unit", ""),
    ]);
    let ran = folder.run("kubeadm-join-server.sh", &["head", OWN_API, "kubeadm"]);
    assert_eq!(folder.read("asked"), "\n\n\n");
    (ran.code, folder.read("calls"))
}

#[test]
fn a_joining_servers_kubelet_is_restarted_once_if_its_api_is_ready_before_its_node() {
    let restart = "systemctl try-restart kubelet\n".to_owned();
    assert_eq!(join(false, 0), (Some(0), restart.clone()));
    assert_eq!(join(false, 3), (Some(3), restart));
    assert_eq!(join(true, 0), (Some(0), String::new()));
}

#[test]
fn a_join_that_fails_before_its_etcd_starts_ends_the_script() {
    let folder = Folder::with(&[
        ("bin/kubeadm", "#!/bin/sh\necho refused >&2\nexit 1\n"),
        ("bin/stand-in-kill", "#!/bin/sh\nkill \"$@\"\n"),
    ]);
    folder
        .run("kubeadm-join-server.sh", &["head", OWN_API, "kubeadm"])
        .fails(1, "refused");
}

/// Its kubeconfigs are one line with the server. A request for a path fails while the file `down`
/// has that path.
const KUBECTL: &str = r#"#!/bin/sh
for word; do
    case $word in --kubeconfig=*) file=${word#*=} ;; esac
done
case "$*" in
'config view'*'.name}') echo cluster ;;
'config view'*'.server}') cat "$file" ;;
'config set clusters.cluster.server'*) printf %s "$4" >"$file" ;;
*) ! grep -qsx -e "$word" down ;;
esac
"#;

/// The file `started-with` gets the kubeconfig that the kubelet would read at its restart.
fn server() -> Folder {
    let server = Folder::with(&[
        ("bin/kubectl", KUBECTL),
        (SOCKET, ""),
        ("bin/kubelet", "#!/bin/sh\necho Kubernetes v1.33.4\n"),
        (
            "bin/rc-service",
            "#!/bin/sh\ncat /etc/kubernetes/kubelet.conf >>started-with\n",
        ),
        (KUBECONFIG, OWN_API),
    ]);
    let socket = std::fs::File::open(server.path(SOCKET)).unwrap();
    socket.set_modified(std::time::UNIX_EPOCH).unwrap();
    server
}

fn detour(server: &Folder) -> muster_tests::programs::Ran {
    server.run("kubeadm-kubelet-detour.sh", &[ENDPOINT, OWN_API, "v1.33.4"])
}

#[test]
fn a_kubelet_is_restarted_with_the_endpoint_and_gets_its_own_kubeconfig_back_whatever_happens() {
    let own = [format!("kubelet.conf={OWN_API}")];
    let healthy = server();
    detour(&healthy).ok();
    assert_eq!(healthy.read("started-with"), ENDPOINT);
    assert_eq!(healthy.listing("etc/kubernetes"), own);

    let broken = server();
    broken.write("down", "/healthz");
    detour(&broken).fails(1, "not healthy");
    assert_eq!(broken.listing("etc/kubernetes"), own);
}

#[test]
fn a_kubelet_makes_no_detour_that_is_needless_or_unsafe() {
    for (file, content, why) in [
        (
            KUBECONFIG,
            "https://127.0.0.1:6444",
            "does not use this server's API",
        ),
        (
            "bin/kubelet",
            "#!/bin/sh\necho Kubernetes v1.34.3\n",
            "has been replaced",
        ),
        (
            "etc/default/kubelet",
            "KUBELET_EXTRA_ARGS=--new",
            "has changed",
        ),
        ("down", "/readyz", "does not answer"),
    ] {
        let server = server();
        server.write(file, content);
        assert!(detour(&server).ok().contains(why));
        assert_eq!(server.read("started-with"), "");
    }
}
