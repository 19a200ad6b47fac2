//! The steps for each intent. Credentials reach kubeadm in files on a tmpfs, which go when the task ends.
//!
//! kubeadm's phases can be repeated, so a founding or join that was cut short is run again over
//! what it left, and nothing has to be deleted first.

use muster_proto::v1::service_step::Verb;
use muster_proto::v1::{Interruption, Step, Text};
use serde_json::{Value, json};

use super::config::{self, API_VERSION, INIT};
use super::restart::Order;
use super::{
    ADMIN_KUBECONFIG, ETCD_DATA, STAGE_FILE, api_of, certificates, observe, restart, restore,
};
use crate::distro::api::CALL_SECONDS;
use crate::distro::{Target, aside_dir, delete_aside, scratch_path, stage};
use crate::model::{Credential, Intent, TaskRecord};
use crate::render::step::{self, StepExt};
use crate::render::{API_PORT, kubeconfig, probe, settings};
use crate::spec::Role;

const ENDPOINT_SECONDS: u32 = 5 * 60;
/// kubeadm's own time-outs add up to less. With the wait for the endpoint, it fits a token's life.
pub const KUBEADM_SECONDS: u32 = 15 * 60;

pub fn steps(target: &Target, task: &TaskRecord) -> Vec<Step> {
    let scratch = Scratch(&task.id);
    match &task.intent {
        Intent::Found(credential) => found(target, &scratch, credential),
        Intent::Confirm => vec![mark(stage::MEMBER)],
        Intent::Join {
            credential,
            resume,
            registered,
        } => {
            let earlier = EarlierJoin {
                has_begun: *resume,
                has_registered: *registered,
            };
            join(target, &scratch, credential, earlier)
        }
        Intent::SetAside => set_aside(target, &aside_dir(&task.id)),
        Intent::Reset => [
            set_aside(target, &aside_dir(&task.id)),
            vec![delete_aside(&task.id)],
        ]
        .concat(),
        Intent::Mint(credential) => mint(target, &scratch, credential),
        Intent::Evict { node, member } => {
            let mut steps = Vec::from_iter(member.map(remove_member));
            steps.push(api_of(target.address).delete_node(node));
            steps
        }
        Intent::Dismiss { member, .. } => vec![remove_member(*member)],
        Intent::Restart { from, leads } => {
            let order = if *leads { Order::First } else { Order::Later };
            restart::steps(target, &task.id, from.as_ref(), order)
        }
        Intent::Renew(renewal) => certificates::renew(target, &task.id, &renewal.method),
        Intent::Stop => stop(target, &aside_dir(&task.id)),
        Intent::Label { .. } | Intent::Uncordon(_) => {
            api_of(target.address).cluster_job(&task.intent)
        }
        Intent::Supersede(epoch) => restore::supersede(&task.id, *epoch),
        Intent::Restore {
            epoch,
            snapshot,
            revision_bump,
        } => restore::NewEpoch::new(target, &task.id, *epoch, *revision_bump).restore(snapshot),
        Intent::Recover {
            epoch,
            revision_bump,
        } => restore::NewEpoch::new(target, &task.id, *epoch, *revision_bump).recover(),
        Intent::Reconnect { epoch, registered } => {
            let mut steps = Vec::new();
            // A kubelet registers its Node only when it starts. Its pods run on meanwhile.
            if !registered {
                steps.push(step::service("kubelet", Verb::Restart));
            }
            steps.push(mark(&stage::in_epoch(stage::MEMBER, *epoch)));
            steps
        }
    }
}

pub fn interruption(intent: &Intent) -> Interruption {
    match intent {
        // Each of these leaves the node or the cluster worse off when it is only half done.
        Intent::Found(_)
        | Intent::Join { .. }
        | Intent::SetAside
        | Intent::Reset
        | Intent::Mint(_) => Interruption::FinishTask,
        // These can be run again from their start, but `kubeadm upgrade` must not be killed.
        Intent::Confirm
        | Intent::Evict { .. }
        | Intent::Dismiss { .. }
        | Intent::Restart { .. }
        | Intent::Renew(_)
        | Intent::Stop
        | Intent::Supersede(_)
        | Intent::Restore { .. }
        | Intent::Recover { .. }
        | Intent::Reconnect { .. }
        | Intent::Label { .. }
        | Intent::Uncordon(_) => Interruption::FinishStep,
    }
}

/// The kubelet is stopped last, because it is what stops the static pods.
fn stop(target: &Target, aside: &str) -> Vec<Step> {
    let script = include_str!("../../../scripts/kubeadm-stop.sh");
    let role = if target.place.pool.is_server() {
        "server"
    } else {
        "worker"
    };
    vec![
        step::service("kubelet", Verb::Disable),
        step::script("stop-static-pods", script, &[aside, role], CALL_SECONDS),
        step::service("kubelet", Verb::Stop),
    ]
}

fn remove_member(id: u64) -> Step {
    step::http(
        "remove-etcd-member",
        observe::etcd_request("remove", json!({"ID": id.to_string()}).to_string()),
    )
}

/// Makes the temporary files of the task with this id.
struct Scratch<'a>(&'a str);

impl Scratch<'_> {
    fn path(&self, name: &str) -> String {
        scratch_path(self.0, name)
    }

    fn file(&self, name: &str, text: &str, credential: &Credential) -> Step {
        step::file(
            &self.path(name),
            Text::marking(text, &credential.secrets()),
            0o600,
        )
        .transient()
    }
}

pub fn mark(stage: &str) -> Step {
    step::file(STAGE_FILE, format!("{stage}\n"), 0o644)
}

/// kubeadm does not sync what it writes, and the stage must never be ahead of the data on disk.
pub fn sync() -> Step {
    step::command(
        "sync",
        &["sync", "-f", "/etc/kubernetes", "/var/lib/kubelet"],
        KUBEADM_SECONDS,
    )
}

pub(super) fn token(credential: &Credential) -> String {
    format!(
        "{}.{}",
        credential.token_id,
        credential.token_secret.expose()
    )
}

/// The part of an `InitConfiguration` that registers a credential.
fn registering(credential: &Credential) -> Value {
    let ttl = format!("{}s", Credential::LIFETIME.as_secs());
    let token = json!({"token": token(credential), "ttl": ttl, "description": "made by muster"});
    let mut init = json!({"bootstrapTokens": [token]});
    if let Some(key) = credential.certificate_key() {
        init["certificateKey"] = json!(key.expose());
    }
    init
}

fn found(target: &Target, scratch: &Scratch, credential: &Credential) -> Vec<Step> {
    let mut extra = registering(credential);
    // The plan has run the preflight, which would refuse the leftovers of an earlier try. The other
    // two phases are steps of their own below.
    extra["skipPhases"] = json!(["preflight", "certs", "kubeconfig"]);
    let documents = config::init_documents(target, &extra);
    let init_config = scratch.path("init.yaml");
    let own_api_config = scratch.path("own-api.yaml");
    let phase = |name: &str, phase: &str, config: &str| {
        let words = ["kubeadm", "init", "phase", phase, "all", "--config", config];
        step::command(name, &words, KUBEADM_SECONDS)
    };
    let mut init = vec![
        "kubeadm",
        "init",
        "--config",
        &init_config,
        "--skip-token-print",
        "--skip-certificate-key-print",
    ];
    if credential.certificate_key().is_some() {
        init.push("--upload-certs");
    }
    vec![
        mark(&format!(
            "{} {}",
            stage::FOUNDING,
            config::founding_digest(target)
        )),
        scratch.file("init.yaml", &settings::documents(&documents), credential),
        phase("kubeadm-certificates", "certs", &init_config),
        // Some load balancers drop a server's calls to itself, and the founder is the only server.
        // So its kubeconfigs use its own API server.
        restart::config_file(&own_api_config, &config::own_api_documents(target)),
        phase("kubeadm-kubeconfigs", "kubeconfig", &own_api_config),
        step::command("kubeadm-init", &init, KUBEADM_SECONDS).once(),
        // kubeadm has copied the founder's own address from admin.conf into cluster-info.
        restart::announce_endpoint(target, &[restart::CLUSTER_INFO]),
        sync(),
        mark(stage::FOUNDED),
    ]
}

/// How far an earlier try at a join has come.
#[derive(Clone, Copy)]
struct EarlierJoin {
    has_begun: bool,
    /// The node's Node is Ready already.
    has_registered: bool,
}

fn join(
    target: &Target,
    scratch: &Scratch,
    credential: &Credential,
    earlier: EarlierJoin,
) -> Vec<Step> {
    let server = target.place.pool.has(Role::ControlPlane);
    let endpoint = target.endpoint.with_port(API_PORT);
    // Discovery by file pins the CA, and does not wait for the cluster to sign its cluster-info.
    let discovery = kubeconfig::document(
        target.place.spec.name.as_str(),
        &json!({"server": format!("https://{endpoint}"), "certificate-authority": scratch.path("ca.crt")}),
        "muster-join",
        &json!({"token": token(credential)}),
    );
    let mut extra = json!({
        "discovery": {
            "file": {"kubeConfigPath": scratch.path("discovery.yaml")},
            "tlsBootstrapToken": token(credential),
        },
    });
    if server && let Some(key) = credential.certificate_key() {
        extra["controlPlane"] = json!({"certificateKey": key.expose()});
    }
    let mut skipped = Vec::new();
    // A server's plan has run the preflight, which would also refuse an earlier try's leftovers.
    if server || earlier.has_begun {
        skipped.push("preflight");
    }
    // kubeadm refuses to start a kubelet whose Node is Ready already.
    if earlier.has_registered {
        skipped.extend(["kubelet-start", "kubelet-wait-bootstrap"]);
    }
    extra["skipPhases"] = json!(skipped);
    let mut config = config::join(target);
    settings::merge(&mut config, &extra);

    let reason =
        format!("the API does not answer at {endpoint}; check the load balancer and the firewall");
    let mut steps = vec![
        step::wait(
            "endpoint",
            probe::api_at(target.endpoint),
            reason,
            ENDPOINT_SECONDS,
        ),
        mark(&stage::in_epoch(stage::JOINING, target.epoch)),
        scratch.file("ca.crt", target.ca.map_or("", |ca| &ca.pem), credential),
        scratch.file("discovery.yaml", &discovery, credential),
        scratch.file("join.yaml", &settings::yaml(&config), credential),
        run_join(target, &scratch.path("join.yaml")).once(),
    ];
    steps.extend(restart::move_kubelet_to_local_balancer(target));
    steps.extend([sync(), mark(&stage::in_epoch(stage::MEMBER, target.epoch))]);
    steps
}

fn run_join(target: &Target, join_config: &str) -> Step {
    let name = "kubeadm-join";
    let command = ["kubeadm", "join", "--config", join_config];
    if !target.place.pool.has(Role::ControlPlane) {
        return step::command(name, &command, KUBEADM_SECONDS);
    }
    let script = include_str!("../../../scripts/kubeadm-join-server.sh");
    let own_api = config::own_api(target);
    let arguments = [&[target.place.name.as_str(), &own_api], &command[..]].concat();
    step::script(name, script, &arguments, KUBEADM_SECONDS)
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
            CALL_SECONDS,
        )
        .once(),
    ];
    if credential.certificate_key().is_some() {
        steps.push(step::command(
            "upload-certs",
            &[&upload[..], &source].concat(),
            CALL_SECONDS,
        ));
    }
    steps
}

/// The stage file stays until a later task rewrites it, so a crash in between is still recognised.
fn set_aside(target: &Target, aside: &str) -> Vec<Step> {
    // With admin.conf gone, `kubeadm reset` does not try to reach any cluster.
    let keys = ["admin.conf", "super-admin.conf", "pki"].map(|name| {
        step::rename(
            &format!("/etc/kubernetes/{name}"),
            &format!("{aside}/{name}"),
        )
    });
    let join = config::join(target);
    let socket = join[config::REGISTRATION]["criSocket"]
        .as_str()
        .map(|socket| format!("--cri-socket={socket}"));
    let mut reset = vec![
        "kubeadm",
        "reset",
        "--force",
        "--skip-phases=remove-etcd-member",
    ];
    reset.extend(socket.as_deref());

    let mut steps = vec![step::service("kubelet", Verb::Stop)];
    steps.extend(keys);
    steps.push(step::command("kubeadm-reset", &reset, KUBEADM_SECONDS).once());
    steps.push(step::rename(ETCD_DATA, &format!("{aside}/etcd")));
    steps
}
