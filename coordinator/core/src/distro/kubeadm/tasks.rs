//! The steps for each intent. Credentials reach kubeadm in files on a tmpfs, which go when the task ends.
//!
//! kubeadm's phases can be repeated, so a founding or join that was cut short is run again over
//! what it left, and nothing has to be deleted first.

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Step, Text, check::Kind};
use muster_proto::{NodeName, PoolName};
use serde_json::{Value, json};

use super::config::{self, API_VERSION, INIT};
use super::{ADMIN_KUBECONFIG, ETCD_DATA, LABELS_ANNOTATION, STAGE_FILE, observe, stage};
use crate::distro::{Target, api_labels_digest, labels};
use crate::model::{Credential, Intent, TaskRecord};
use crate::render::addons::Rendered;
use crate::render::step::{self, StepExt};
use crate::render::{API_PORT, kubeconfig, probe, settings};
use crate::spec::Role;

const ENDPOINT_SECONDS: u32 = 5 * 60;
/// kubeadm's own time-outs add up to less. With the wait for the endpoint, it fits a token's life.
const KUBEADM_SECONDS: u32 = 15 * 60;
const API_CALL_SECONDS: u32 = 120;

pub fn steps(target: &Target, task: &TaskRecord) -> Vec<Step> {
    let scratch = Scratch(&task.id);
    match &task.intent {
        Intent::Found(credential) => found(target, &scratch, credential),
        Intent::Confirm => vec![mark(stage::MEMBER)],
        Intent::Join { credential, resume, registered } => {
            join(target, &scratch, credential, *resume, *registered)
        }
        Intent::SetAside => set_aside(target, &scratch.aside()),
        Intent::Reset => {
            let delete = step::command(
                "delete-data",
                &["rm", "-rf", "--", &scratch.aside()],
                API_CALL_SECONDS,
            );
            set_aside(target, &scratch.aside()).into_iter().chain([delete]).collect()
        }
        Intent::Mint(credential) => mint(target, &scratch, credential),
        Intent::Evict { node, member } => {
            let from_etcd = member.map(|id| {
                step::http(
                    "remove-etcd-member",
                    observe::etcd_request("remove", json!({"ID": id.to_string()}).to_string()),
                )
            });
            from_etcd
                .into_iter()
                .chain([kubectl(
                    target,
                    "delete-node",
                    &["delete", "node", node.as_str(), "--ignore-not-found", "--wait=false"],
                )])
                .collect()
        }
        Intent::Label { pool, nodes } => label(target, pool, nodes),
    }
}

/// One task's own paths, by its id.
struct Scratch<'a>(&'a str);

impl Scratch<'_> {
    fn path(&self, name: &str) -> String {
        format!("/run/muster-agent/{}-{name}", self.0)
    }

    fn file(&self, name: &str, text: &str, credential: &Credential) -> Step {
        step::file(&self.path(name), Text::marking(text, &credential.secrets()), 0o600).transient()
    }

    fn aside(&self) -> String {
        format!("/var/lib/muster-set-aside/{}", self.0)
    }
}

fn mark(stage: &str) -> Step {
    step::file(STAGE_FILE, format!("{stage}\n"), 0o644)
}

fn kubectl(target: &Target, name: &str, words: &[&str]) -> Step {
    step::run(name, observe::kubectl(target.address, words, API_CALL_SECONDS))
}

/// kubeadm does not sync what it writes, and the stage must never be ahead of the data on disk.
fn sync() -> Step {
    step::command("sync", &["sync", "-f", "/etc/kubernetes", "/var/lib/kubelet"], KUBEADM_SECONDS)
}

fn token(credential: &Credential) -> String {
    format!("{}.{}", credential.token_id, credential.token_secret.expose())
}

/// The part of an `InitConfiguration` that registers a credential.
fn registering(credential: &Credential) -> Value {
    let ttl = format!("{}s", Credential::LIFETIME.as_secs());
    let mut init = json!({"bootstrapTokens": [{"token": token(credential), "ttl": ttl, "description": "made by muster"}]});
    if let Some(key) = credential.certificate_key() {
        init["certificateKey"] = json!(key.expose());
    }
    init
}

fn found(target: &Target, scratch: &Scratch, credential: &Credential) -> Vec<Step> {
    let mut extra = registering(credential);
    // The plan has run it, and it would refuse the leftovers of an earlier try.
    extra["skipPhases"] = json!(["preflight"]);
    let config = scratch.path("init.yaml");
    let mut init = vec![
        "kubeadm",
        "init",
        "--config",
        &config,
        "--skip-token-print",
        "--skip-certificate-key-print",
    ];
    init.extend(credential.certificate_key().map(|_| "--upload-certs"));
    vec![
        mark(&format!("{} {}", stage::FOUNDING, config::founding_digest(target))),
        scratch.file(
            "init.yaml",
            &settings::documents(&config::init_documents(target, &extra)),
            credential,
        ),
        step::command("kubeadm-init", &init, KUBEADM_SECONDS).once(),
        sync(),
        mark(stage::FOUNDED),
    ]
}

fn join(
    target: &Target,
    scratch: &Scratch,
    credential: &Credential,
    resume: bool,
    registered: bool,
) -> Vec<Step> {
    let server = target.pool.has(Role::ControlPlane);
    let endpoint = target.endpoint.with_port(API_PORT);
    // Discovery by file pins the CA, and does not wait for the cluster to sign its cluster-info.
    let discovery = kubeconfig::document(
        target.spec.name.as_str(),
        &json!({"server": format!("https://{endpoint}"), "certificate-authority": scratch.path("ca.crt")}),
        "muster-join",
        &json!({"token": token(credential)}),
    );
    let mut extra = json!({"discovery": {"file": {"kubeConfigPath": scratch.path("discovery.yaml")}, "tlsBootstrapToken": token(credential)}});
    if let Some(key) = credential.certificate_key().filter(|_| server) {
        extra["controlPlane"] = json!({"certificateKey": key.expose()});
    }
    // kubeadm refuses to start a kubelet whose Node is Ready already.
    let skipped = [
        ("preflight", server || resume),
        ("kubelet-start", registered),
        ("kubelet-wait-bootstrap", registered),
    ];
    extra["skipPhases"] =
        skipped.iter().filter(|(_, skip)| *skip).map(|(phase, _)| json!(phase)).collect();
    let mut config = config::join(target);
    settings::merge(&mut config, &extra);

    let reason =
        format!("the API does not answer at {endpoint}; check the load balancer and the firewall");
    let run = step::command(
        "kubeadm-join",
        &["kubeadm", "join", "--config", &scratch.path("join.yaml")],
        KUBEADM_SECONDS,
    )
    .once();
    vec![
        step::wait("endpoint", probe::api_at(target.endpoint), reason, ENDPOINT_SECONDS),
        mark(stage::JOINING),
        scratch.file("ca.crt", target.ca.map_or("", |ca| &ca.pem), credential),
        scratch.file("discovery.yaml", &discovery, credential),
        scratch.file("join.yaml", &settings::yaml(&config), credential),
        run,
        sync(),
        mark(stage::MEMBER),
    ]
}

fn mint(target: &Target, scratch: &Scratch, credential: &Credential) -> Vec<Step> {
    let mut init = registering(credential);
    settings::merge(
        &mut init,
        &json!({"apiVersion": API_VERSION, "kind": INIT, "localAPIEndpoint": {"advertiseAddress": target.address}}),
    );
    let path = scratch.path("token.yaml");
    let source = ["--config", &path, "--kubeconfig", ADMIN_KUBECONFIG];
    let upload = [
        "kubeadm",
        "init",
        "phase",
        "upload-certs",
        "--upload-certs",
        "--skip-certificate-key-print",
    ];
    let mut steps = vec![
        scratch.file(
            "token.yaml",
            &settings::documents(&[init, config::cluster(target)]),
            credential,
        ),
        step::command(
            "create-token",
            &[&["kubeadm", "token", "create"], &source[..]].concat(),
            API_CALL_SECONDS,
        )
        .once(),
    ];
    steps.extend(credential.certificate_key().map(|_| {
        step::command("upload-certs", &[&upload[..], &source].concat(), API_CALL_SECONDS)
    }));
    steps
}

/// The stage file stays until a later task rewrites it, so a crash in between is still recognised.
fn set_aside(target: &Target, aside: &str) -> Vec<Step> {
    // With admin.conf gone, `kubeadm reset` does not try to reach any cluster.
    let keys = ["admin.conf", "super-admin.conf", "pki"]
        .map(|name| step::rename(&format!("/etc/kubernetes/{name}"), &format!("{aside}/{name}")));
    let join = config::join(target);
    let socket = join[config::REGISTRATION]["criSocket"]
        .as_str()
        .map(|socket| format!("--cri-socket={socket}"));
    let mut reset = vec!["kubeadm", "reset", "--force", "--skip-phases=remove-etcd-member"];
    reset.extend(socket.as_deref());
    let reset = step::command("kubeadm-reset", &reset, KUBEADM_SECONDS);
    let rest = [reset.once(), step::rename(ETCD_DATA, &format!("{aside}/etcd"))];
    [step::service("kubelet", Verb::Stop)].into_iter().chain(keys).chain(rest).collect()
}

fn label(target: &Target, pool: &PoolName, nodes: &[NodeName]) -> Vec<Step> {
    let Some(pool) = target.spec.pools.get(pool) else { return Vec::new() };
    let annotation = format!("{LABELS_ANNOTATION}={}", api_labels_digest(pool).unwrap_or_default());
    let set = |verb, pairs: &[String]| {
        let words = [verb, "--overwrite", "nodes"]
            .into_iter()
            .chain(nodes.iter().map(NodeName::as_str))
            .chain(pairs.iter().map(String::as_str));
        kubectl(target, verb, &words.collect::<Vec<_>>())
    };
    vec![set("label", &labels(pool, false)), set("annotate", &[annotation])]
}

/// Server-side, since the client's way keeps a copy in an annotation, which a large CRD overflows.
pub fn addon(target: &Target, id: &str, Rendered { addon, manifests, .. }: &Rendered) -> Vec<Step> {
    let mut steps = Vec::new();
    for (index, manifest) in manifests.iter().enumerate() {
        let path = Scratch(id).path(&format!("manifest-{index}.yaml"));
        let apply = [
            "apply",
            "--server-side",
            "--force-conflicts",
            "--field-manager=muster",
            "--filename",
            &path,
        ];
        steps.extend([
            step::file(&path, manifest.clone(), 0o600).transient(),
            kubectl(target, &format!("apply-{index}"), &apply),
        ]);
    }
    for condition in &addon.ready {
        let (resource, awaited) = (&condition.resource, format!("--for={}", condition.awaited));
        let namespace =
            format!("--namespace={}", condition.namespace.as_deref().unwrap_or("default"));
        // Asked again and again, since `kubectl wait` gives up at once on what does not exist yet.
        let ask = observe::kubectl(
            target.address,
            &["wait", resource, &awaited, &namespace, "--timeout=5s"],
            API_CALL_SECONDS,
        );
        let reason = format!("waiting for {resource} to have {}", condition.awaited);
        steps.push(step::wait(resource, Kind::Command(ask), reason, addon.timeout.seconds));
    }
    steps
}
