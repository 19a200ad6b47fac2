//! Where a node stands and what it does next. Execution and status both read this one answer.

pub(crate) mod activity;
pub(crate) mod condition;
mod member;
pub(super) mod readiness;
mod unmanaged;
pub(super) mod workers_only;

use muster_proto::v1::Phase;
use muster_proto::{Digest, NodeName};

use super::assignment::{drift, target};
use super::context::{Context, EnrolledNode};
use super::formation::founding;
use super::membership::credentials::Joiner;
use super::membership::joining;
use super::observed::health;
use super::operations::renewal::warnings;
use super::operations::requests;
use super::operations::steps::{self, Advance};
use super::{hardware, hooks, jobs, restoration};
use crate::model::{Intent, Membership, Reason, Time};
use crate::spec::Pool;

pub(crate) enum Standing {
    Ready,
    Halted(Halt),
    /// The coordinator has something to do for the node now.
    Due(Move),
}

/// Why a node does not go on, and the phase that it is shown in meanwhile.
pub(crate) struct Halt {
    pub phase: Phase,
    pub reason: Reason,
}

pub(crate) enum Move {
    Found,
    /// The node runs a job of its own.
    Run(Intent),
    /// The node needs a credential to join with.
    Mint(Joiner),
    Label,
    Uncordon,
    /// The node's etcd member, which has this id, is to be removed.
    LeaveEtcd(u64),
    Advance(Advance),
    /// A node that is being removed has nothing left to stop.
    FinishRemoval,
    /// A dead node of this name is in the way.
    CleanUp(NodeName),
}

impl Halt {
    pub fn new(phase: Phase, reason: Reason) -> Self {
        Self { phase, reason }
    }

    pub fn of_maintenance(cx: &Context, node: EnrolledNode) -> Self {
        let is_drained = !cx.operations.awaits_drain(node.name)
            && (requests::can_drain(cx) || !node.pool.is_in_cluster());
        let reason = if is_drained {
            Reason::Maintenance(node.name.clone())
        } else {
            Reason::UndrainedMaintenance(node.name.clone())
        };
        Self::new(Phase::Configured, reason)
    }

    pub fn failed(node: &NodeName, what: &str, detail: &str) -> Self {
        let reason = Reason::Failed {
            node: node.clone(),
            what: what.to_owned(),
            detail: detail.to_owned(),
        };
        Self::new(Phase::Failed, reason)
    }
}

/// Most reasons are something to wait for.
impl From<Reason> for Halt {
    fn from(reason: Reason) -> Self {
        let phase = match reason {
            Reason::Inspecting => Phase::Applying,
            Reason::NotAdopted(_) => Phase::Pending,
            Reason::AgentTooOld(_) | Reason::PlanTooLarge { .. } => Phase::Failed,
            _ => Phase::Waiting,
        };
        Self { phase, reason }
    }
}

impl Standing {
    pub fn reason(self) -> Reason {
        match self {
            Self::Halted(halt) => halt.reason,
            Self::Ready | Self::Due(_) => Reason::Inspecting,
        }
    }

    /// Whether nothing more is to be done for the node.
    pub fn is_at_goal(&self) -> bool {
        matches!(
            self,
            Self::Ready
                | Self::Halted(Halt {
                    phase: Phase::Configured,
                    ..
                })
        )
    }
}

pub(crate) fn of(cx: &Context, node: EnrolledNode, now: Time) -> Standing {
    if let Some(step) = cx.operations.step_of(node.name) {
        return steps::next_move(cx, node, step, now).map_or_else(Standing::Halted, Standing::Due);
    }
    if let Some(next) = restoration::next_move(cx, node, now) {
        return next.map_or_else(Standing::Halted, Standing::Due);
    }
    if cx.operations.is_in_maintenance(node.name) {
        return Standing::Halted(Halt::of_maintenance(cx, node));
    }
    let standing = readiness::check(cx, node)
        .and_then(|()| hardware::standing::check_before_work(cx, node))
        .and_then(|()| once_prepared(cx, node, now))
        .unwrap_or_else(Standing::Halted);
    if !standing.is_at_goal() {
        return standing;
    }
    if let Err(halt) = hardware::standing::check_at_work(cx, node, now) {
        return Standing::Halted(halt);
    }
    if let Some(drift) = drift::reason(node) {
        return Standing::Halted(drift.into());
    }
    if let Some(hook) = hooks::awaited_by(cx, node) {
        let pools: Vec<_> = hook.after.iter().map(|pool| format!("`{pool}`")).collect();
        let reason = Reason::HookAwaits {
            hook: hook.name.clone(),
            pools: pools.join(", "),
        };
        return Standing::Halted(reason.into());
    }
    standing
}

/// The phase at which `muster wait` is content with a node of this pool.
pub(crate) fn goal(cx: &Context, pool: &Pool) -> Phase {
    if cx.spec().starts_kubernetes() && !pool.roles.is_empty() {
        Phase::Ready
    } else {
        Phase::Configured
    }
}

/// The standing of a node that has applied its plan. It goes by what the node's disk says.
pub(super) fn once_prepared(cx: &Context, node: EnrolledNode, now: Time) -> Result<Standing, Halt> {
    if cx.lifecycle().is_none() || !node.pool.is_in_cluster() {
        unmanaged::check(cx, node)?;
        return Ok(Standing::Ready);
    }
    if cx.config.is_workers_only() {
        return workers_only::standing(cx, node, now)
            .map_err(|halt| warnings::explain(cx, node, halt, now));
    }
    let next = match node.membership() {
        Membership::Unknown => return Err(Reason::Inspecting.into()),
        Membership::Member { ca } | Membership::Joining { ca: Some(ca), .. }
            if cx.formation.is_foreign(ca) =>
        {
            return Err(Reason::Foreign {
                node: node.name.clone(),
                ca: ca.short(),
            }
            .into());
        }
        Membership::Member { .. } => {
            return member::standing(cx, node, now)
                .map_err(|halt| warnings::explain(cx, node, halt, now));
        }
        Membership::Founding { ca: Some(ca), .. } if Some(ca) == cx.identity() => {
            Move::Run(Intent::Confirm)
        }
        _ if cx.formation.is_founder(node.name) => founders_move(cx, node)?,
        Membership::Founding { .. }
            if cx.identity().is_some() || cx.formation.founder().is_some() =>
        {
            Move::Run(Intent::SetAside)
        }
        Membership::Blank | Membership::Founding { .. } | Membership::Joining { .. } => {
            jobs::node::check_retry(cx, node.name, now)?;
            joining::next_move(cx, node, now)?
        }
    };
    jobs::node::check_retry(cx, node.name, now)?;
    Ok(Standing::Due(next))
}

fn founders_move(cx: &Context, founder: EnrolledNode) -> Result<Move, Reason> {
    match founder.membership() {
        // It has finished and is not confirmed yet, for one of these two reasons.
        Membership::Founding { finished: true, .. } => {
            founding::check_no_cluster_among(cx, cx.nodes())?;
            Err(health::etcd_down(founder))
        }
        Membership::Founding { settings, .. } if settings != founding_digest(cx, founder) => {
            Ok(Move::Run(Intent::SetAside))
        }
        Membership::Blank | Membership::Founding { .. } => Ok(Move::Found),
        Membership::Unknown => Err(Reason::Inspecting),
        Membership::Joining { .. } | Membership::Member { .. } => {
            Err(Reason::ClusterExists(founder.name.clone()))
        }
    }
}

fn founding_digest(cx: &Context, founder: EnrolledNode) -> Option<Digest> {
    Some(
        cx.lifecycle()?
            .founding_digest(&target::of(cx, founder).ok()?),
    )
}
