//! The steps of a restore and of a recovery. Each task can be run again from its start.
//!
//! Both have etcdutl make a new etcd cluster of one member, from a snapshot or from the server's own
//! database. That has a new cluster id, so the members from before cannot take part in it.

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Step, check::Kind};
use serde_json::{Value, json};

use super::snapshot::{KEY_FILES, encryption_config_path};
use super::tasks::{KUBEADM_SECONDS, mark, sync};
use super::{ADMIN_KUBECONFIG, ETCD_DATA, SETTINGS_FILE, api_of, config, restart};
use crate::distro::api::CALL_SECONDS;
use crate::distro::{Target, aside_dir, scratch_path, stage};
use crate::model::{Epoch, Snapshot};
use crate::render::step::{self, StepExt};

const KUBERNETES_DIR: &str = "/etc/kubernetes";
const ETCD_DIR: &str = "/var/lib/etcd";
/// It is on the file system of etcd's data, so that the new data is moved into place whole.
const WORK_DIR: &str = "/var/lib/etcd/muster-restore";
/// The snapshot's keys for encryption at rest, for an operator whose own file no longer has them.
const ENCRYPTION_COPY: &str = "/etc/kubernetes/muster/encryption-config-of-snapshot";
const ETCD_PEER_PORT: u16 = 2380;
/// This is enough to pull etcd's image, and to copy the largest database on a slow disk.
const ETCDUTL_SECONDS: u32 = 45 * 60;

/// Stops a server's part of the former cluster. The kubelet goes first, so that it starts nothing.
pub fn supersede(task: &str, epoch: Epoch) -> Vec<Step> {
    vec![
        step::service("kubelet", Verb::Disable),
        step::service("kubelet", Verb::Stop),
        stop_control_plane(task),
        sync(),
        mark(&stage::in_epoch(stage::SUPERSEDED, epoch)),
    ]
}

fn stop_control_plane(task: &str) -> Step {
    let script = include_str!("../../../scripts/kubeadm-stop.sh");
    let aside = format!("{}/manifests", aside_dir(task));
    step::script(
        "stop-control-plane",
        script,
        &[&aside, "at-once"],
        CALL_SECONDS,
    )
}

/// Runs a phase of `kubeadm init` with the settings that were last released to the node.
fn phase(words: &[&str]) -> Step {
    let command = [
        &["kubeadm", "init", "phase"],
        words,
        &["--config", SETTINGS_FILE],
    ]
    .concat();
    step::command(&format!("kubeadm-{}", words[0]), &command, KUBEADM_SECONDS)
}

/// Makes the steps by which one server begins an epoch.
pub struct NewEpoch<'a> {
    target: &'a Target<'a>,
    task: &'a str,
    epoch: Epoch,
    revision_bump: u64,
}

impl<'a> NewEpoch<'a> {
    pub fn new(target: &'a Target, task: &'a str, epoch: Epoch, revision_bump: u64) -> Self {
        Self {
            target,
            task,
            epoch,
            revision_bump,
        }
    }

    /// For a blank server.
    pub fn restore(&self, snapshot: &Snapshot) -> Vec<Step> {
        let api = api_of(self.target.address);
        let database = format!("{WORK_DIR}/snapshot.db");
        let own_api_config = scratch_path(self.task, "own-api.yaml");
        let make_kubeconfigs = [
            "kubeadm",
            "init",
            "phase",
            "kubeconfig",
            "all",
            "--config",
            &own_api_config,
        ];

        let mut steps = vec![self.mark(stage::RESTORING)];
        steps.extend(self.fetch_keys(snapshot));
        let fetch_database = step::fetch_from_snapshot(snapshot, Snapshot::ETCD_FILE, &database);
        steps.extend(fetch_database.map(|step| step.unless_exists(ETCD_DATA)));
        steps.extend([
            phase(&["certs", "all"]),
            restart::config_file(&own_api_config, &config::own_api_documents(self.target)),
            step::command("kubeadm-kubeconfigs", &make_kubeconfigs, KUBEADM_SECONDS),
            phase(&["kubelet-start"]),
        ]);
        steps.extend(self.make_etcd_data(&[&database]));
        steps.extend(self.start_control_plane());

        // A Node of this name in the snapshot may be another machine's, with that one's provider id.
        steps.extend([
            step::service("kubelet", Verb::Stop),
            api.delete_node(self.target.place.name),
        ]);
        steps.extend(self.forget_former_control_plane());
        steps.extend([
            phase(&["upload-config", "all", "--kubeconfig", ADMIN_KUBECONFIG]),
            phase(&["mark-control-plane"]),
            phase(&["kubelet-finalize", "all"]),
            restart::announce_endpoint(self.target, &[restart::CLUSTER_INFO, restart::KUBE_PROXY]),
            sync(),
            self.mark(stage::MEMBER),
        ]);
        steps
    }

    /// For a server that has the cluster's data. What etcd has applied is in its database.
    pub fn recover(&self) -> Vec<Step> {
        let database = format!("{ETCD_DATA}/snap/db");
        let mut steps = vec![
            self.mark(stage::RESTORING),
            step::service("kubelet", Verb::Stop),
            stop_control_plane(self.task),
            step::service("kubelet", Verb::Enable),
            step::service("kubelet", Verb::Start),
        ];
        // Only a snapshot ends with a hash.
        steps.extend(self.make_etcd_data(&[&database, "--skip-hash-check"]));
        steps.extend(self.start_control_plane());
        steps.push(step::service("kubelet", Verb::Stop));
        steps.extend(self.forget_former_control_plane());
        steps.extend([sync(), self.mark(stage::MEMBER)]);
        steps
    }

    fn mark(&self, word: &str) -> Step {
        mark(&stage::in_epoch(word, self.epoch))
    }

    fn fetch_keys(&self, snapshot: &Snapshot) -> Vec<Step> {
        let fetch = |name: &str, path: &str| step::fetch_from_snapshot(snapshot, name, path);
        let mut steps = Vec::new();
        for name in KEY_FILES {
            steps.extend(fetch(name, &format!("{KUBERNETES_DIR}/{name}")));
        }
        steps.extend(fetch(Snapshot::ENCRYPTION_FILE, ENCRYPTION_COPY));
        // A file that is there already is the operator's, and may have newer keys as well.
        if let Some(path) = encryption_config_path(self.target) {
            steps.extend(fetch(Snapshot::ENCRYPTION_FILE, &path).map(|it| it.unless_exists(&path)));
        }
        steps
    }

    /// The host has no etcdutl, so the kubelet runs the one in etcd's image, with any runtime.
    fn make_etcd_data(&self, source: &[&str]) -> [Step; 2] {
        let pod_file = scratch_path(self.task, "etcdutl.json");
        let pod_name = format!("muster-restore-{}", self.task);
        let output = format!("{WORK_DIR}/{}", self.task);
        let pod = self.etcdutl_pod(&pod_name, source, &output);

        let epoch = self.epoch.to_string();
        let aside = aside_dir(self.task);
        let arguments = [&pod_file, &pod_name, &output, &epoch, &aside].map(String::as_str);
        let script = include_str!("../../../scripts/kubeadm-restore-etcd.sh");
        [
            step::file(&pod_file, pod.to_string(), 0o600).transient(),
            step::script("restore-etcd", script, &arguments, ETCDUTL_SECONDS),
        ]
    }

    /// The second container starts only if the first has succeeded, which the script can see
    /// without an API. The script also fills in the images.
    fn etcdutl_pod(&self, name: &str, source: &[&str], output: &str) -> Value {
        let node = self.target.place.name;
        let address = self
            .target
            .addresses
            .first()
            .unwrap_or(&self.target.address);
        let peer_url = format!(
            "https://{}",
            std::net::SocketAddr::new(*address, ETCD_PEER_PORT)
        );
        let flags = [
            format!("--data-dir={output}"),
            format!("--name={node}"),
            format!("--initial-cluster={node}={peer_url}"),
            format!("--initial-advertise-peer-urls={peer_url}"),
            format!("--initial-cluster-token=muster-{}", self.epoch),
            format!("--bump-revision={}", self.revision_bump),
            "--mark-compacted".to_owned(),
        ];
        let mut command = [&["etcdutl", "snapshot", "restore"], source].concat();
        command.extend(flags.iter().map(String::as_str));
        let container = |name: &str, command: &[&str]| {
            json!({
                "name": name,
                "command": command,
                "imagePullPolicy": "IfNotPresent",
                "volumeMounts": [{"name": "etcd", "mountPath": ETCD_DIR}],
            })
        };
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "kube-system"},
            "spec": {
                "restartPolicy": "Never",
                "hostNetwork": true,
                "priorityClassName": "system-node-critical",
                "initContainers": [container("restore", &command)],
                "containers": [container("done", &["etcdutl", "version"])],
                "volumes": [{"name": "etcd", "hostPath": {"path": ETCD_DIR}}],
            },
        })
    }

    /// A kubelet that has not seen an API since it started never forgets a static pod, and so would
    /// not start another of the same name. That is why it is restarted.
    fn start_control_plane(&self) -> [Step; 4] {
        let readyz =
            api_of(self.target.address).call(&["--request-timeout=5s", "get", "--raw=/readyz"], 30);
        let reason = "waiting for the API server to be ready with the restored data".to_owned();
        [
            phase(&["etcd", "local"]),
            phase(&["control-plane", "all"]),
            step::service("kubelet", Verb::Restart),
            step::wait("api", Kind::Command(readyz), reason, KUBEADM_SECONDS).of_service("kubelet"),
        ]
    }

    /// The kubelet must be stopped. When it starts again, it lists its own static pods anew.
    fn forget_former_control_plane(&self) -> [Step; 3] {
        let api = api_of(self.target.address);
        // `kubeadm join` finds etcd by these pods, and must not add a member to the former cluster.
        let pods = [
            "delete",
            "pods",
            "--namespace=kube-system",
            "--selector=tier=control-plane",
            "--force",
            "--wait=false",
        ];
        // The new controllers would otherwise wait for the former ones' leases to run out.
        let leases = [
            "delete",
            "leases",
            "--namespace=kube-system",
            "kube-controller-manager",
            "kube-scheduler",
            "--ignore-not-found",
        ];
        [
            api.step("delete-mirror-pods", &pods).retried(2),
            api.step("delete-leases", &leases).retried(2),
            step::service("kubelet", Verb::Start),
        ]
    }
}
