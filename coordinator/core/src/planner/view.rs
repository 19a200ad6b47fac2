//! The small view of the whole cluster that assignments depend on. It is made from the servers and
//! load balancers alone, so its cost does not grow with the workers.

use std::net::IpAddr;
use std::time::Duration;

use muster_proto::{Digest, Host, NodeName};

use super::context::{Context, EnrolledNode};
use super::floating::{self, Floating};
use super::local_balancer::Following;
use super::observed::{Check, health};
use super::{Planner, balancer, formation, restoration};
use crate::distro::pod_network;
use crate::model::{Epoch, Reason, Time};
use crate::render::haproxy::Backends;
use crate::render::probe::Pace;
use crate::spec::Role;

/// How long the cluster is watched closely after anything has happened.
const EAGER_FOR: Duration = Duration::from_secs(120);
/// How long an observer keeps the job though it cannot list the Nodes, so that its error is seen.
const OBSERVER_TRIAL: Duration = Duration::from_secs(20);

#[derive(Clone, Default, PartialEq)]
pub(crate) struct View {
    pub endpoint: Option<Host>,
    pub identity: Option<Digest>,
    pub epoch: Epoch,
    pub founder: Option<NodeName>,
    /// Why nobody may found the cluster, while there is none.
    pub unfounded: Option<Reason>,
    /// Why etcd takes no writes: most members are lost, or a restore is under way.
    pub lost_quorum: Option<Reason>,
    /// The server that lists the Nodes and runs the cluster's jobs.
    pub observer: Option<NodeName>,
    /// Whether a list has come from that server since it became the observer.
    pub observer_has_listed: bool,
    pub backends: Backends,
    pub floating: Floating,
    /// The address of the founder, or of a member of its etcd.
    pub etcd_peer: Option<IpAddr>,
    pub pace: Pace,
    /// Whether every server in the cluster was set up with pod traffic that follows `node-cidrs`.
    pub pods_follow_node_cidrs: bool,
}

/// The present view, and the times that the next one depends on.
#[derive(Clone)]
pub(crate) struct Survey {
    view: View,
    observer_since: Time,
    last_activity: Time,
}

impl View {
    /// Whether workers' assignments can differ between the two views. A join token may name the CA.
    fn differs_for_workers(&self, other: &Self) -> bool {
        self.endpoint != other.endpoint
            || self.identity != other.identity
            || self.epoch != other.epoch
            || self.pods_follow_node_cidrs != other.pods_follow_node_cidrs
    }
}

impl Survey {
    pub fn new(now: Time) -> Self {
        Self {
            view: View::default(),
            observer_since: now,
            last_activity: now,
        }
    }

    pub fn view(&self) -> &View {
        &self.view
    }

    pub fn note_activity(&mut self, now: Time) {
        self.last_activity = now;
    }

    fn pace(&self, now: Time) -> Pace {
        if self.last_activity.is_within(EAGER_FOR, now) {
            Pace::Eager
        } else {
            Pace::Idle
        }
    }

    fn is_observer_on_trial(&self, now: Time) -> bool {
        self.observer_since.is_within(OBSERVER_TRIAL, now)
    }

    fn replace(&mut self, view: View, now: Time) {
        if view.observer != self.view.observer {
            self.observer_since = now;
        }
        self.view = view;
    }
}

impl Planner {
    /// Settles the founding, makes the view again, and marks the nodes that a change affects.
    pub(super) fn update_view(&mut self, now: Time) {
        let endpoint = endpoint(&self.context);
        let founding = formation::founding::decide(&self.context, now);
        self.execute(founding.actions, now);
        // A server of an earlier epoch may have shown the CA, and must be in no view.
        self.run(restoration::decide, now);

        let cx = &mut self.context;
        if cx.identity().is_some() && cx.lifecycle().is_some() {
            cx.formation.fix_endpoint(endpoint.clone());
        }
        if cx.formation.is_adopted() && formation::founding::a_server_agrees_with_spec(cx) {
            cx.formation.accept_spec();
        }

        let view = survey(cx, endpoint, founding.obstacle, now);
        if view == *cx.view() {
            return;
        }
        if view.differs_for_workers(cx.view()) {
            cx.fleet.invalidate_all();
            cx.rosters.invalidate();
        }
        if view.backends != cx.view().backends {
            cx.fleet.invalidate_where(|node| {
                node.planned()
                    .is_some_and(|planned| planned.following != Following::Nothing)
            });
        }
        if view.observer != cx.view().observer {
            cx.fleet.wake_blocked();
        }
        cx.fleet.invalidate_infrastructure();
        cx.survey.replace(view, now);
    }
}

fn survey(cx: &Context, endpoint: Option<Host>, unfounded: Option<Reason>, now: Time) -> View {
    let observer = choose_observer(cx, now);
    let observer_has_listed = observer == cx.view().observer
        && cx
            .node_list
            .listed_at()
            .is_some_and(|at| at > cx.survey.observer_since);
    let mut members = cx.infrastructure().filter(|node| node.has_joined());
    View {
        endpoint,
        identity: cx.identity(),
        epoch: cx.formation.epoch(),
        founder: cx.formation.founder().cloned(),
        unfounded,
        lost_quorum: restoration::check_none_under_way(cx).err().or_else(|| {
            health::find_lost_quorum(cx, now).map(|why| restoration::name_survivor(cx, why))
        }),
        observer,
        observer_has_listed,
        backends: balancer::backends(cx),
        floating: floating::survey(cx),
        etcd_peer: choose_etcd_peer(cx),
        pace: cx.survey.pace(now),
        // A new node must tunnel over the same network as those that are there.
        pods_follow_node_cidrs: members.all(|node| node.journal_has(pod_network::STEP)),
    }
}

fn endpoint(cx: &Context) -> Option<Host> {
    let spec = cx.spec();
    let foreign = spec.kubernetes.join.as_ref().map(|url| &url.host);
    let of_spec = spec.endpoint.named();
    if let Some(named) = foreign.or(of_spec.as_ref()).or(cx.formation.endpoint()) {
        return Some(named.clone());
    }
    cx.with_role(spec.endpoint_role()?)
        .find_map(|node| node.record.address)
        .map(Host::Ip)
}

pub(super) fn known_endpoint(cx: &Context) -> Result<&Host, Reason> {
    let role = cx.spec().endpoint_role().unwrap_or(Role::LoadBalancer);
    cx.view().endpoint.as_ref().ok_or(Reason::NoEndpoint(role))
}

/// A change is written to the other servers' disks, so a peer stays for as long as it works.
fn choose_etcd_peer(cx: &Context) -> Option<IpAddr> {
    let has_data =
        |node: &EnrolledNode| cx.formation.is_founder(node.name) || cx.has_cluster_data(*node);
    let drawbacks = |node: &EnrolledNode| {
        let is_working = cx.is_member(*node) && node.observed().server().etcd_is_healthy;
        let is_present_peer = node.record.address == cx.view().etcd_peer;
        [
            !is_working,
            !node.is_connected(),
            cx.operations.has_step(node.name),
            !is_present_peer,
        ]
    };
    cx.with_role(Role::Etcd)
        .filter(has_data)
        .min_by_key(drawbacks)?
        .record
        .address
}

/// Stays with one server while that serves, since each change costs a gap in the view.
fn choose_observer(cx: &Context, now: Time) -> Option<NodeName> {
    cx.lifecycle()?;
    restoration::check_none_under_way(cx).ok()?;
    let serves = |node: &EnrolledNode| cx.is_member(*node) && node.observed().serves_api;
    let mut able: Vec<_> = cx.with_role(Role::ControlPlane).filter(serves).collect();

    // One that is about to be stopped hands over first.
    let stays = |node: &EnrolledNode| !cx.operations.is_out_of_service(node.name);
    if able.iter().any(stays) {
        able.retain(stays);
    }
    // One that cannot list the Nodes hands over to the next by name, if that one might.
    if let Some(current) = able.iter().position(|node| cx.is_observer(node.name)) {
        able.rotate_left(current);
    }
    let might_list = |node: &&EnrolledNode| {
        cx.survey.is_observer_on_trial(now)
            || cx.node_list.fresh(now).is_some()
            || !matches!(node.observed().server().listing, Check::Failed(_))
    };
    able.iter()
        .find(might_list)
        .or(able.first())
        .map(|node| node.name.clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_is_watched_closely_for_a_while_after_each_activity() {
        let mut survey = Survey::new(Time(0));
        let later = Time(0) + EAGER_FOR;
        assert_eq!(survey.pace(later), Pace::Idle);
        survey.note_activity(later);
        assert_eq!(survey.pace(later), Pace::Eager);
    }

    #[test]
    fn only_a_new_observer_gets_a_new_trial() {
        let mut survey = Survey::new(Time(0));
        let later = Time(0) + OBSERVER_TRIAL;
        survey.replace(
            View {
                pace: Pace::Idle,
                ..View::default()
            },
            later,
        );
        assert!(!survey.is_observer_on_trial(later));
        survey.replace(
            View {
                observer: "head".parse().ok(),
                ..View::default()
            },
            later,
        );
        assert!(survey.is_observer_on_trial(later));
    }
}
