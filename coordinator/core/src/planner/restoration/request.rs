//! `cluster restore` and `cluster recover`: what is refused, and what an operator is asked to confirm.

use std::time::{Duration, SystemTime};

use muster_proto::{Digest, NodeName};

use super::{beginning, is_superseded, newest_survivor};
use crate::model::{ClusterCa, Membership, Seen, Snapshot, Time};
use crate::planner::apply::frozen;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::health;
use crate::planner::{Declined, Planner};
use crate::spec::Role;

/// Where the data of a new epoch comes from.
#[derive(Clone, Debug)]
pub enum RestoreSource {
    /// The caller must have verified it.
    Snapshot(Box<Snapshot>),
    Survivor(NodeName),
}

/// What a restore or a recovery would do.
#[derive(Clone, Debug)]
pub struct RestorePreview {
    /// Sentences for the operator. What is lost comes first.
    pub consequences: Vec<String>,
    /// Stands for the cluster as the operator was shown it. [`Planner::restore_cluster`] needs it.
    pub confirmation: Digest,
}

/// A request that can be carried out.
pub(super) struct Checked<'a> {
    pub source: &'a RestoreSource,
    pub ca: ClusterCa,
    /// The connected servers whose data is set aside.
    pub replaced: Vec<EnrolledNode<'a>>,
    /// The servers that are not connected.
    pub absent: Vec<EnrolledNode<'a>>,
}

impl Planner {
    /// Keeps blank servers from founding a cluster. Call this with the first `apply`, if a restore
    /// is to follow it.
    pub fn await_restore(&mut self) {
        self.context.formation.await_restore();
    }

    /// Whether some servers have had no time to say what is on their disks. A restore that began
    /// now would take them for lost.
    pub fn awaits_servers(&self, now: Time) -> bool {
        let cx = &self.context;
        let is_unread = |node: &EnrolledNode| node.observed().membership == Ok(Membership::Unknown);
        let read = cx.with_role(Role::Etcd).filter(|node| !is_unread(node));
        let is_short = read.count() < cx.spec().expected(Role::Etcd) as usize;
        cx.servers()
            .any(|node| node.is_connected() && is_unread(&node))
            || (cx.has_just_started(now) && is_short)
    }

    /// The number of the spec that was applied for a restore which has not begun. That spec may
    /// still be replaced by any other.
    pub fn spec_for_restore(&self) -> Option<u64> {
        let cx = &self.context;
        cx.formation
            .awaits_restore()
            .then(|| cx.config.generation())
    }

    /// Changes nothing.
    pub fn preview_restore(
        &self,
        source: &RestoreSource,
        now: Time,
    ) -> Result<RestorePreview, Declined> {
        let request = check(&self.context, source, now)?;
        Ok(RestorePreview {
            consequences: consequences(&self.context, &request, now),
            confirmation: confirmation(&self.context, &request),
        })
    }

    /// Begins a restore or a recovery. It replaces one that is under way.
    pub fn restore_cluster(
        &mut self,
        source: &RestoreSource,
        confirmed: Digest,
        now: Time,
    ) -> Result<String, Declined> {
        let cx = &self.context;
        let request = check(cx, source, now)?;
        if confirmed != confirmation(cx, &request) {
            let why = "the servers have changed since you were asked, so nothing was done; run the command again";
            return Err(Declined(why.to_owned()));
        }
        let actions = beginning::begin(cx, request, now);
        self.execute(actions, now);
        Ok(match source {
            RestoreSource::Snapshot(snapshot) => format!(
                "the cluster is being restored from the snapshot {}; `muster wait` follows that",
                snapshot.name
            ),
            RestoreSource::Survivor(name) => {
                format!("the cluster is being recovered from {name}; `muster wait` follows that")
            }
        })
    }
}

fn check<'a>(
    cx: &'a Context,
    source: &'a RestoreSource,
    now: Time,
) -> Result<Checked<'a>, Declined> {
    if cx.lifecycle().is_none() || cx.config.is_workers_only() {
        let why = "muster does not run this cluster's servers, so it cannot bring them back";
        return Err(Declined(why.to_owned()));
    }
    let (ca, survivor) = match source {
        RestoreSource::Snapshot(snapshot) => (check_snapshot(cx, snapshot)?, None),
        RestoreSource::Survivor(name) => (check_survivor(cx, name, now)?, Some(name)),
    };
    let is_replaced = |server: &EnrolledNode| {
        let has_data = server.record.seen == Seen::In(ca.id) || is_superseded(cx, *server);
        has_data && server.is_connected() && Some(server.name) != survivor
    };
    Ok(Checked {
        source,
        replaced: cx.servers().filter(is_replaced).collect(),
        absent: cx.servers().filter(|it| !it.is_connected()).collect(),
        ca,
    })
}

fn check_snapshot(cx: &Context, snapshot: &Snapshot) -> Result<ClusterCa, Declined> {
    let refuse = |why: String| Err(Declined(format!("the snapshot {} {why}", snapshot.name)));
    let spec = cx.spec();
    if snapshot.cluster != spec.name || snapshot.distro != spec.kubernetes.distro {
        return refuse(format!(
            "is of the {} cluster {}, and this is the {} cluster {}; choose another with `muster snapshot list`",
            snapshot.distro, snapshot.cluster, spec.kubernetes.distro, spec.name
        ));
    }
    if let Some(present) = other_cluster(cx, snapshot.ca.id) {
        return refuse(format!(
            "is of another cluster (CA {}) than these machines are in (CA {}); choose another with `muster snapshot list`. \
             To put it in the place of their cluster, shut their servers down and run `muster cluster refound` first",
            snapshot.ca.id.short(),
            present.short()
        ));
    }
    if snapshot.foundation != spec.foundation() {
        return refuse(
            "was made with other CIDRs than the spec has; put the earlier ones back".to_owned(),
        );
    }
    if let Err(why) = frozen::check_snapshot(spec, snapshot) {
        return refuse(why);
    }
    // An API server reads the data of its own minor version, and of the one before.
    let made_by = &snapshot.version;
    if let Some(wanted) = &spec.kubernetes.version
        && (wanted.major != made_by.major
            || !(made_by.minor..=made_by.minor + 1).contains(&wanted.minor))
    {
        return refuse(format!(
            "was made by Kubernetes {made_by}, and the spec's {wanted} cannot use it; \
             it needs the same minor version or the next one"
        ));
    }
    if let Some(distro) = cx.lifecycle()
        && let Err(why) =
            distro.can_restore(spec, cx.config.inputs(), cx.config.secrets(), snapshot)
    {
        return refuse(why);
    }
    Ok(snapshot.ca.clone())
}

/// The cluster that the store or the machines are in, if that is not the one with this CA.
fn other_cluster(cx: &Context, ca: Digest) -> Option<Digest> {
    if let Some(known) = cx.formation.expected_identity() {
        return (known != ca).then_some(known);
    }
    // A worker could claim any CA, so it counts only while no machine has the snapshot's.
    let on_disk = |node: EnrolledNode| match node.record.seen {
        Seen::In(on_disk) if !cx.formation.is_foreign(on_disk) => Some(on_disk),
        Seen::In(_) | Seen::Outside | Seen::Never => None,
    };
    let of_server = cx.servers().filter_map(on_disk).find(|other| *other != ca);
    let of_all: Vec<_> = cx.nodes().filter_map(on_disk).collect();
    if of_all.contains(&ca) {
        of_server
    } else {
        of_all.first().copied()
    }
}

fn check_survivor(cx: &Context, name: &NodeName, now: Time) -> Result<ClusterCa, Declined> {
    let survivor = cx.node(name).ok_or_else(|| Declined::unknown_node(name))?;
    let refuse = |why: &str| Err(Declined(format!("{name} {why}")));
    if !survivor.pool.has(Role::Etcd) {
        return refuse("runs no etcd; name one of the etcd nodes that `muster status` lists");
    }
    if !survivor.is_connected() {
        return refuse("is not connected; start it, or name another etcd node");
    }
    let has_whole_data = survivor.has_joined() || super::servers::has_been_member(survivor);
    let ca = survivor.observed().server().ca.clone();
    let Some(ca) = ca.filter(|ca| has_whole_data && !cx.formation.is_foreign(ca.id)) else {
        return refuse(
            "does not have this cluster's data; name another etcd node, or use `muster cluster restore`",
        );
    };

    let has_quorum =
        |node: &EnrolledNode| cx.has_cluster_data(*node) && health::etcd_is_healthy(cx, *node, now);
    // A restore that cannot finish may have a healthy etcd, and this is the way back from it.
    if cx.restorations.under_way().is_none()
        && let Some(healthy) = cx.with_role(Role::Etcd).find(has_quorum)
    {
        return Err(Declined(format!(
            "etcd on {} has a quorum, so there is nothing to recover; `muster node remove` takes a dead member out",
            healthy.name
        )));
    }
    if !survivor.observed().server().has_asked_etcd {
        return refuse("has not asked its etcd yet; run the command again in a moment");
    }
    Ok(ca)
}

fn confirmation(cx: &Context, request: &Checked) -> Digest {
    let source = match request.source {
        RestoreSource::Snapshot(snapshot) => snapshot.name.as_str(),
        RestoreSource::Survivor(name) => name.as_str(),
    };
    let keys: Vec<_> = request
        .replaced
        .iter()
        .map(|it| it.record.key.to_string())
        .collect();
    Digest::of(format!(
        "{source} {} {}",
        cx.formation.epoch(),
        keys.join(" ")
    ))
}

fn consequences(cx: &Context, request: &Checked, now: Time) -> Vec<String> {
    let mut sentences = match request.source {
        RestoreSource::Snapshot(snapshot) => losses_of_restore(cx, snapshot, now),
        RestoreSource::Survivor(name) => losses_of_recovery(cx, name),
    };
    let names = |servers: &[EnrolledNode]| {
        let names: Vec<_> = servers.iter().map(|server| server.name.as_str()).collect();
        names.join(", ")
    };
    if !request.replaced.is_empty() {
        sentences.push(format!(
            "These servers are stopped, with their pods, and join again: {}. Their data is set aside in /var/lib/muster-set-aside.",
            names(&request.replaced)
        ));
    }
    if !request.absent.is_empty() {
        sentences.push(format!(
            "These servers are not connected, and new machines may take their places: {}.",
            names(&request.absent)
        ));
    }
    sentences.push(
        "A server that comes back with the former data is stopped, and is in none of muster's load balancers. \
         Take the former servers out of any other load balancer."
            .to_owned(),
    );
    if cx
        .nodes()
        .any(|node| cx.operations.has_consent(node.name) || cx.operations.has_step(node.name))
    {
        sentences.push(
            "The rollout, and any removal or reset that is under way, is called off.".to_owned(),
        );
    }
    sentences
}

fn losses_of_restore(cx: &Context, snapshot: &Snapshot, now: Time) -> Vec<String> {
    let taken = SystemTime::UNIX_EPOCH + Duration::from_millis(snapshot.taken.0);
    let age = Duration::from_secs(now.since(snapshot.taken).as_secs());
    let mut sentences = vec![format!(
        "Every change to the cluster since {} ({} ago) is lost, and pods that were made since then are stopped.",
        humantime::format_rfc3339_seconds(taken),
        humantime::format_duration(age)
    )];
    if cx.observer().is_some() {
        sentences.push(
            "The cluster's API works now, and is down until the restore has ended.".to_owned(),
        );
    }
    if let Some(endpoint) = &cx.view().endpoint
        && *endpoint != snapshot.endpoint
    {
        sentences.push(format!(
            "The endpoint was {} and is now {endpoint}. Workers that still use the former one need `muster apply --yes` afterwards.",
            snapshot.endpoint
        ));
    }
    sentences
}

fn losses_of_recovery(cx: &Context, name: &NodeName) -> Vec<String> {
    let mut sentences = vec![format!(
        "{name} becomes etcd's only member. Every write that it has not applied is lost, even if the other members had accepted it."
    )];
    let Some(survivor) = cx.node(name) else {
        return sentences;
    };
    let revision = |node: EnrolledNode| node.observed().server().etcd_revision;
    if is_superseded(cx, survivor) {
        sentences.push("Its data is from before the last restore or recovery, so all that was written since is lost too.".to_owned());
    } else if revision(survivor).is_none() {
        sentences.push("Its etcd has not said which revision it has. If etcd has not run since a crash, the last writes before that may be lost too.".to_owned());
    }
    if let Some(newest) = newest_survivor(cx)
        && (revision(newest) > revision(survivor) || is_superseded(cx, survivor))
    {
        sentences.push(format!(
            "{} has newer data, so `--from {}` would lose less.",
            newest.name, newest.name
        ));
    }
    sentences
}
