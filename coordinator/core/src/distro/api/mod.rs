//! What a server does through the Kubernetes API, which is the same for every distro.

mod marks;
mod node_list;
mod signing;

use std::net::{IpAddr, SocketAddr};

use muster_proto::NodeName;
use muster_proto::v1::{CommandStep, Cue, Probe, Step, check::Kind};

use super::{NODES_PROBE, Watch};
use crate::model::{Intent, Marks, Probes};
use crate::render::probe::{self, Pace};
use crate::render::{API_PORT, step};

pub(crate) use marks::HARDWARE_TAINT;
pub use marks::{first_marks, marks, still_has};
#[allow(deprecated, reason = "it stays public under its old path")]
pub use node_list::nodes_in;
pub use node_list::{BadLine, parse_nodes};
pub(crate) use signing::SIGNING_SECONDS;

pub const CALL_SECONDS: u32 = 120;
/// A watch of the Nodes begins again after this long, in case it has stalled.
const WATCH_SECONDS: u32 = 10 * 60;
/// The probe by which the observer checks that a write gets through to etcd.
pub(crate) const WRITE_PROBE: &str = "write";
const WRITE_INTERVAL_MS: u32 = 15_000;
const FAILED_WRITE_INTERVAL_MS: u32 = 2000;
/// Holds a digest of the labels and taints that were set through the API.
const LABELS_ANNOTATION: &str = "muster/labels";
/// Says that muster has cordoned the Node, and so may uncordon it.
const CORDON_ANNOTATION: &str = "muster/cordoned";
const ANNOTATE: [&str; 3] = ["annotate", "--overwrite", "nodes"];

/// How a node reaches the API.
pub struct Api {
    /// The program, and any words that make it `kubectl`.
    pub kubectl: Vec<String>,
    pub kubeconfig: String,
    /// A server asks its own API, so that the cluster is still seen when its load balancer is down.
    pub server: Option<IpAddr>,
}

impl Api {
    pub fn url(&self) -> Option<String> {
        self.server
            .map(|server| format!("https://{}", SocketAddr::new(server, API_PORT)))
    }

    pub fn call(&self, words: &[&str], timeout_seconds: u32) -> CommandStep {
        let mut argv = self.kubectl.clone();
        argv.extend(["--kubeconfig".to_owned(), self.kubeconfig.clone()]);
        argv.extend(self.url().map(|url| format!("--server={url}")));
        argv.extend(words.iter().map(ToString::to_string));
        CommandStep {
            argv,
            timeout_seconds,
            ..CommandStep::default()
        }
    }

    pub fn step(&self, name: &str, words: &[&str]) -> Step {
        step::run(name, self.call(words, CALL_SECONDS))
    }

    /// Lists the Nodes. Only a list shows that a Node is absent or that the API still works, so a
    /// watch merely triggers an earlier list.
    pub fn nodes_probe(&self, watch: &Watch) -> Probe {
        let template = ["{{range .items}}", &node_list::row_template(), "{{end}}"].concat();
        let list = self.get_nodes(&[], &template);
        let pause_ms = |pace: Pace| 2 * pace.interval_ms();
        let mut probe = probe::new(NODES_PROBE, list, pause_ms(watch.pace));
        probe.heartbeat = true;
        if watch.listed && watch.pace == Pace::Eager {
            let command = Some(self.watch_nodes());
            probe.cue = Some(Cue {
                command,
                quiet_ms: pause_ms(Pace::Idle),
            });
        }
        probe
    }

    /// Renews a Lease of muster's own. `probes` are the node's latest values.
    pub(crate) fn write_probe(&self, probes: Probes) -> Probe {
        let apply = [
            "--request-timeout=10s",
            "apply",
            "--server-side",
            "--force-conflicts",
            "--field-manager=muster",
            "--validate=false",
            "--filename=-",
        ];
        let script = include_str!("../../../scripts/renew-lease.sh");
        let command = through_script("renew-lease", script, &[], self.call(&apply, 15));
        let has_failed = probes
            .first_error(&[WRITE_PROBE])
            .is_some_and(|error| !is_denial(error));
        let interval = if has_failed {
            FAILED_WRITE_INTERVAL_MS
        } else {
            WRITE_INTERVAL_MS
        };
        probe::new(WRITE_PROBE, Kind::Command(command), interval)
    }

    /// Prints the names of the Nodes that have work. That is any pod which has not ended, apart
    /// from those of DaemonSets and those in `kube-system`.
    pub(crate) fn nodes_with_work(&self) -> Kind {
        let template = concat!(
            "--output=go-template={{range .items}}{{$isWork := true}}",
            r#"{{range .metadata.ownerReferences}}{{if eq .kind "DaemonSet" "Node"}}{{$isWork = false}}{{end}}{{end}}"#,
            r#"{{if and $isWork .spec.nodeName}}{{.spec.nodeName}}{{"\n"}}{{end}}{{end}}"#,
        );
        let words = [
            "get",
            "pods",
            "--all-namespaces",
            "--field-selector=status.phase!=Succeeded,status.phase!=Failed,metadata.namespace!=kube-system",
            template,
        ];
        let script = include_str!("../../../scripts/distinct-lines.sh");
        Kind::Command(through_script(
            "nodes-with-work",
            script,
            &[],
            self.call(&words, CALL_SECONDS),
        ))
    }

    /// Prints the line of one Node. Its own kubelet's credentials are enough.
    pub fn node(&self, name: &NodeName) -> Kind {
        self.get_nodes(&[name.as_str()], &node_list::row_template())
    }

    fn get_nodes(&self, names: &[&str], template: &str) -> Kind {
        let output = format!("--output=go-template={template}");
        let mut words = vec!["--request-timeout=20s", "get", "nodes"];
        words.extend(names);
        words.push(&output);
        Kind::Command(self.call(&words, 30))
    }

    /// Prints every Node's line, and then one for each event. A deleted Node's line gets a dash, so
    /// that it differs from its last one. Above 500 Nodes, kubectl first prints other lines, which
    /// costs one more list.
    fn watch_nodes(&self) -> CommandStep {
        let output = [
            r#"--output=go-template={{if eq .type "DELETED"}}-{{end}}{{with .object}}"#,
            &node_list::row_template(),
            "{{end}}",
        ];
        let words = [
            "get",
            "nodes",
            "--watch",
            "--output-watch-events",
            &output.concat(),
        ];
        self.call(&words, WATCH_SECONDS)
    }

    pub fn delete_node(&self, node: &NodeName) -> Step {
        let words = [
            "delete",
            "node",
            node.as_str(),
            "--ignore-not-found",
            "--wait=false",
        ];
        self.step("delete-node", &words)
    }

    /// A step that runs `kubectl VERB... NODES... CHANGES...`, and is named after the verb.
    fn on_nodes(&self, verb: &[&str], nodes: &[NodeName], changes: &[String]) -> Step {
        let mut words = verb.to_vec();
        words.extend(nodes.iter().map(NodeName::as_str));
        words.extend(changes.iter().map(String::as_str));
        self.step(verb[0], &words)
    }

    /// The steps of the cluster jobs that are the same for every distro. Other intents have none.
    pub fn cluster_job(&self, intent: &Intent) -> Vec<Step> {
        match intent {
            Intent::Label {
                nodes, old, new, ..
            } => self.change_marks(nodes, old, new),
            Intent::Uncordon(nodes) => vec![
                self.on_nodes(&["uncordon"], nodes, &[]),
                self.on_nodes(&ANNOTATE, nodes, &[format!("{CORDON_ANNOTATION}-")]),
            ],
            _ => Vec::new(),
        }
    }

    #[deprecated(note = "renamed to `cluster_job`")]
    pub fn chore(&self, intent: &Intent) -> Vec<Step> {
        self.cluster_job(intent)
    }

    fn change_marks(&self, nodes: &[NodeName], old: &Marks, new: &Marks) -> Vec<Step> {
        let mut steps = Vec::new();

        let mut labels = Vec::from_iter(new.labels.iter().cloned());
        labels.extend(
            marks::removed(&old.labels, &new.labels)
                .iter()
                .map(|key| format!("{key}-")),
        );
        if !labels.is_empty() {
            steps.push(self.on_nodes(&["label", "--overwrite", "nodes"], nodes, &labels));
        }

        let taints = Vec::from_iter(new.taints.iter().cloned());
        if !taints.is_empty() {
            steps.push(self.on_nodes(&["taint", "--overwrite", "nodes"], nodes, &taints));
        }
        for taint in marks::removed_taints(old, new) {
            steps.push(self.untaint(nodes, &taint));
        }

        if old.condition.is_some() || new.condition.is_some() {
            let patch = format!("--patch={}", marks::condition_patch(new.condition.as_ref()));
            let verb = ["patch", "--subresource=status", "nodes"];
            steps.push(self.on_nodes(&verb, nodes, &[patch]));
        }

        let annotation = format!("{LABELS_ANNOTATION}={}", marks::digest(new));
        steps.push(self.on_nodes(&ANNOTATE, nodes, &[annotation]));
        steps
    }

    fn untaint(&self, nodes: &[NodeName], taint: &str) -> Step {
        let script = include_str!("../../../scripts/untaint.sh");
        let names = Vec::from_iter(nodes.iter().map(NodeName::as_str)).join(" ");
        let kubectl = self.call(&[], CALL_SECONDS);
        let command = through_script("untaint", script, &[taint, &names], kubectl);
        step::run(&format!("untaint:{taint}-"), command)
    }

    /// Evicts the Node's pods, which respects disruption budgets, for as long as that takes. With
    /// `claim`, the cordon is marked as muster's, so that muster lifts it later.
    pub fn drain(&self, node: &NodeName, claim: bool) -> Vec<Step> {
        let mut steps = Vec::new();
        if claim {
            // Unlike a name, a selector that matches no Node is no error.
            let selector = format!("--field-selector=metadata.name={node}");
            let annotation = format!("{CORDON_ANNOTATION}=true");
            steps.push(self.on_nodes(&ANNOTATE, &[], &[selector, annotation]));
        }
        let script = include_str!("../../../scripts/drain.sh");
        let drain = through_script(
            "drain",
            script,
            &[node.as_str()],
            self.call(&[], CALL_SECONDS),
        );
        let reason = "some pods are still there".to_owned();
        steps.push(step::wait("drain", Kind::Command(drain), reason, 0));
        steps
    }
}

/// Whether kubectl's error is an admission policy's verdict, which says nothing against the cluster.
///
/// A webhook chooses its own status code, so these two phrases of the API server are the only sign.
pub(crate) fn is_denial(error: &str) -> bool {
    error.contains("denied the request") || error.contains("denied request")
}

/// Runs a script, whose arguments are `arguments` and then the words of the kubectl command.
pub(super) fn through_script(
    name: &str,
    script: &str,
    arguments: &[&str],
    kubectl: CommandStep,
) -> CommandStep {
    let mut words = vec!["sh", "-c", script, name];
    words.extend(arguments);
    words.extend(kubectl.argv.iter().map(String::as_str));
    step::argv(&words, kubectl.timeout_seconds)
}
