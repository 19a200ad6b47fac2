//! What the status says of a node's certificates.

use super::timing::WARNING;
use super::{check, is_wanted, planned_for, timing_of};
use crate::model::{Certificate, CertificateKind, CertificateTrouble, Reason, Time};
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::observed::health;
use crate::planner::standing::Halt;

/// The most pressing thing to say of the certificates of a node that has no rollout step.
pub(crate) fn remark(cx: &Context, node: EnrolledNode, now: Time) -> Option<Reason> {
    let timing = timing_of(node, now)?;
    let expired = timing.certificates.expired(now);
    let ending = |kind| {
        let first = timing.certificates.first_to_end(kind);
        first.filter(|it: &Certificate| it.ends.since(now) < WARNING)
    };
    let trouble = if let Some(ca) = expired.filter(|it| it.kind == CertificateKind::Ca) {
        CertificateTrouble::CaExpired(ca)
    } else if is_wanted(cx, node, now) {
        match check(cx, node, now) {
            Ok(()) => CertificateTrouble::Queued,
            Err(Reason::Certificates(trouble)) => trouble,
            Err(why) => CertificateTrouble::Waits(Box::new(why)),
        }
    } else if let Some(detail) = timing.failure() {
        CertificateTrouble::GivenUp {
            node: node.name.clone(),
            detail: detail.to_owned(),
        }
    } else if let Some(certificate) = timing.not_extended() {
        CertificateTrouble::NotExtended(certificate)
    } else if let Some(certificate) = expired {
        CertificateTrouble::Expired(certificate)
    } else if let Some(leaf) = ending(CertificateKind::Leaf)
        && planned_for(cx, node, now).is_none()
    {
        CertificateTrouble::Ends(leaf)
    } else if let Some(certificate) = timing.late_kubelet(now) {
        CertificateTrouble::KubeletIsLate(certificate)
    } else {
        CertificateTrouble::CaEnds(ending(CertificateKind::Ca)?)
    };
    Some(trouble.into())
}

/// Names an expired certificate in place of the trouble that follows from it. The date alone never
/// halts a node that works, since it is the coordinator's clock that may be wrong.
pub(crate) fn explain(cx: &Context, node: EnrolledNode, halt: Halt, now: Time) -> Halt {
    if cx.operations.has_step(node.name) {
        return halt;
    }
    let of_expired = |node: EnrolledNode| {
        timing_of(node, now)?.certificates.expired(now)?;
        remark(cx, node, now)
    };
    let of_a_server = || {
        health::listed_nodes(cx, now).err()?;
        cx.servers()
            .filter(|server| !cx.operations.has_step(server.name))
            .find_map(|server| Some(of_expired(server)?.behind(server.name)))
    };
    of_expired(node)
        .or_else(of_a_server)
        .map_or(halt, Halt::from)
}
