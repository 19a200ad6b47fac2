//! Follows what a node waits for, from node to node, to the one at the root.

use std::fmt;

use muster_proto::NodeName;
use muster_proto::v1::Phase;

use super::rows::Row;
use crate::model::{CertificateTrouble, Reason, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::hooks;
use crate::planner::membership::etcd;
use crate::planner::observed::health;
use crate::planner::standing::condition::{self, Condition};
use crate::spec::Role;

/// Something that a node waits for, and that in its turn waits for another node.
#[derive(Clone, Copy, PartialEq)]
enum Service {
    Api,
    Founding,
    Quorum,
    Etcd,
    EarlierJoin,
    Rollout,
    Renewal,
    ClusterHook,
    Restore,
    Endpoint,
}

/// One wait: for a node, or for a service that waits for that node.
#[derive(Clone, PartialEq)]
struct Link {
    through: Option<Service>,
    node: NodeName,
}

pub(super) struct Chain {
    subject: NodeName,
    links: Vec<Link>,
    /// The clause about the last node, which waits for no further one.
    end: String,
    /// The node whose output tells most.
    pub root: NodeName,
    pub command: Option<String>,
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Api => "the API",
            Self::Founding => "the founding",
            Self::Quorum => "etcd's quorum",
            Self::Etcd => "etcd",
            Self::EarlierJoin => "its turn",
            Self::Rollout => "the rollout",
            Self::Renewal => "the renewal of its certificates",
            Self::ClusterHook => "a cluster hook",
            Self::Restore => "the cluster's return",
            Self::Endpoint => "the endpoint",
        })
    }
}

impl Chain {
    pub fn of(cx: &Context, row: &Row, now: Time) -> Self {
        if let Some(node) = row.node {
            return follow(cx, node, now);
        }
        let command = match &row.reason {
            Some(reason) if row.status.phase() == Phase::Pending => reason.command(row.name),
            _ => None,
        };
        Self {
            subject: row.name.clone(),
            links: Vec::new(),
            end: format!("{}: {}", row.name, row.status.summary),
            root: row.name.clone(),
            command,
        }
    }

    /// Whether the trouble lies with another node.
    pub fn is_consequence(&self) -> bool {
        !self.links.is_empty()
    }

    /// Whether two nodes wait for the same, though perhaps for reasons that read differently.
    pub fn waits_like(&self, other: &Self) -> bool {
        self.is_consequence() && self.links == other.links && self.end == other.end
    }

    /// The parts of one sentence.
    pub fn clauses(&self) -> Vec<String> {
        let mut clauses = Vec::new();
        let mut subject = self.subject.as_str();
        for Link { through, node } in &self.links {
            if let Some(service) = through {
                clauses.push(format!("{subject} waits for {service}"));
                subject = "which";
            }
            clauses.push(format!("{subject} waits for {node}"));
            subject = "which";
        }
        clauses.push(self.end.clone());
        clauses
    }
}

fn follow(cx: &Context, first: EnrolledNode, now: Time) -> Chain {
    let mut links: Vec<Link> = Vec::new();
    let mut node = first;
    let mut current = condition::of(cx, node, now);
    while let Some(link) = current
        .reason
        .as_ref()
        .and_then(|reason| awaited(cx, node, reason, now))
    {
        let is_circle = link.node == *first.name || links.iter().any(|it| it.node == link.node);
        let Some(next) = cx.node(&link.node) else {
            break;
        };
        let next_condition = condition::of(cx, next, now);
        // A node that has nothing to say of itself is better described by the one that waits for it.
        if is_circle || next_condition.reason.is_none() {
            break;
        }
        links.push(link);
        node = next;
        current = next_condition;
    }

    let Condition { phase, reason } = current;
    let end = match &reason {
        None => format!("{} is {phase}", first.name),
        Some(reason) if links.is_empty() => format!("{}: {}", first.name, reason.summary()),
        Some(reason @ (Reason::Failed { .. } | Reason::StepRetried { .. })) => {
            format!("where {}", reason.summary())
        }
        Some(reason) => format!("which is {phase}: {}", reason.summary()),
    };
    let root = match &reason {
        Some(Reason::ChoreFailed { node: runner, .. }) => runner.clone(),
        _ => node.name.clone(),
    };
    let command = reason.and_then(|reason| reason.command(node.name));
    Chain {
        subject: first.name.clone(),
        links,
        end,
        root,
        command,
    }
}

/// The node that a reason says to wait for, if it names or implies one.
fn awaited(cx: &Context, node: EnrolledNode, reason: &Reason, now: Time) -> Option<Link> {
    let offline = |role| cx.with_role(role).filter(|other| !other.is_connected());
    let lost_member = |role| {
        Some(
            offline(role)
                .find(|it| cx.has_cluster_data(*it))?
                .name
                .clone(),
        )
    };
    let through = |service, node| {
        Some(Link {
            through: Some(service),
            node,
        })
    };
    match reason {
        Reason::Behind { node, .. }
        | Reason::FounderSilent(node)
        | Reason::ApiDown { node, .. }
        | Reason::NotObserved { node, .. } => through(Service::Api, node.clone()),
        Reason::Diagnosed(diagnosis) | Reason::TaskHindered { diagnosis, .. }
            if diagnosis.lies_with_endpoint() =>
        {
            let mut balancers = cx.with_role(Role::LoadBalancer);
            let down = balancers.find(|balancer| !balancer.observed().serves_api)?;
            through(Service::Endpoint, down.name.clone())
        }
        Reason::BeingRestoredOn(node) => through(Service::Restore, node.clone()),
        Reason::NoServers => through(Service::Api, lost_member(Role::ControlPlane)?),
        Reason::TooFewToFound { .. } => {
            through(Service::Founding, offline(Role::Etcd).next()?.name.clone())
        }
        Reason::NoBackend(_) => awaited(cx, node, &health::listed_nodes(cx, now).err()?, now),
        Reason::EtcdDown { node: down, .. } if down == node.name => {
            let has_quorum = etcd::view(cx, now).is_ok()
                && cx
                    .with_role(Role::Etcd)
                    .any(|other| health::etcd_is_healthy(cx, other, now));
            if has_quorum {
                None
            } else {
                through(Service::Quorum, lost_member(Role::Etcd)?)
            }
        }
        Reason::EtcdDown { node, .. } => through(Service::Etcd, node.clone()),
        // These hold the name of an etcd member, which need not be a node's.
        Reason::MemberUnhealthy(member) | Reason::CannotSpare(member) => {
            through(Service::Etcd, member.parse().ok()?)
        }
        Reason::TurnOf(member) => through(Service::EarlierJoin, member.parse().ok()?),
        Reason::AfterTurnOf(node)
        | Reason::PoolDegraded(node)
        | Reason::RolloutHalted(node)
        | Reason::ServerBehind(node) => through(Service::Rollout, node.clone()),
        Reason::Certificates(CertificateTrouble::After(node)) => {
            through(Service::Renewal, node.clone())
        }
        Reason::StillBackend(node)
        | Reason::AwaitsStopOf(node)
        | Reason::UnknownToHolder(node)
        | Reason::ChoreFailed { node, .. } => Some(Link {
            through: None,
            node: node.clone(),
        }),
        Reason::HookAwaits { .. } => through(
            Service::ClusterHook,
            hooks::holding_up(cx, node)?.name.clone(),
        ),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(subject: &str, links: &[(Option<Service>, &str)]) -> Chain {
        let link = |(through, node): &(_, &str)| Link {
            through: *through,
            node: node.parse().unwrap(),
        };
        Chain {
            subject: subject.parse().unwrap(),
            links: links.iter().map(link).collect(),
            end: "which is off".to_owned(),
            root: subject.parse().unwrap(),
            command: None,
        }
    }

    #[test]
    fn a_chain_reads_as_one_sentence_and_is_like_another_whatever_its_subject() {
        let links = [(Some(Service::Rollout), "head"), (None, "lb")];
        assert_eq!(
            chain("a", &links).clauses().join(", "),
            "a waits for the rollout, which waits for head, which waits for lb, which is off"
        );
        assert!(chain("a", &links).waits_like(&chain("b", &links)));
        assert!(!chain("a", &links).waits_like(&chain("a", &links[1..])));
        assert!(!chain("a", &[]).waits_like(&chain("b", &[])));
    }
}
