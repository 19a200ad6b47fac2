//! When the certificates of Kubernetes and etcd end.

use muster_proto::v1::{self, CertificateList};

use crate::model::{Certificate, CertificateKind, Time};
use crate::planner::Planner;
use crate::planner::context::{Context, EnrolledNode};
use crate::planner::operations::renewal;
use crate::spec::Renew;

impl Planner {
    /// Every certificate of every member that has reported its own.
    pub fn certificates(&self, now: Time) -> CertificateList {
        let cx = self.context();
        let mut list = CertificateList {
            automatic: cx.spec().certificates.renew == Renew::Automatic,
            now_ms: now.0,
            ..CertificateList::default()
        };
        let mut nodes = Vec::from_iter(cx.nodes());
        nodes.sort_by_key(|node| (!node.pool.is_server(), &node.state.record.pool));
        for node in nodes {
            let known = certificates_of(node);
            let is_member = node.record.running.is_some() || cx.has_cluster_data(node);
            if known.is_empty() && is_member {
                list.unknown.push(node.name.to_string());
            }
            let described = known.iter().map(|it| describe(cx, node, it, now));
            list.certificates.extend(described);
        }
        list
    }
}

/// Of each kind, the certificate in the whole cluster that ends first.
pub(super) fn first_to_end(cx: &Context, now: Time) -> Vec<v1::Certificate> {
    let mut firsts: [Option<(EnrolledNode, &Certificate)>; CertificateKind::ALL.len()] =
        Default::default();
    for node in cx.nodes() {
        for certificate in certificates_of(node) {
            let first = &mut firsts[certificate.kind as usize];
            if first.is_none_or(|(_, first)| certificate.ends < first.ends) {
                *first = Some((node, certificate));
            }
        }
    }
    let known = firsts.into_iter().flatten();
    known
        .map(|(node, certificate)| describe(cx, node, certificate, now))
        .collect()
}

/// Every certificate that this node has reported.
pub(super) fn of_node(cx: &Context, node: EnrolledNode, now: Time) -> Vec<v1::Certificate> {
    certificates_of(node)
        .iter()
        .map(|certificate| describe(cx, node, certificate, now))
        .collect()
}

fn certificates_of(node: EnrolledNode<'_>) -> &[Certificate] {
    match &node.state.observed().certificates {
        Some(certificates) => &certificates.list,
        None => &[],
    }
}

fn describe(
    cx: &Context,
    node: EnrolledNode,
    certificate: &Certificate,
    now: Time,
) -> v1::Certificate {
    let renewal = match certificate.kind {
        CertificateKind::Leaf => renewal::planned_for(cx, node, now),
        CertificateKind::Ca | CertificateKind::SelfRenewing => None,
    };
    v1::Certificate {
        node: node.name.to_string(),
        pool: node.record.pool.to_string(),
        name: certificate.name.to_owned(),
        kind: certificate.kind.as_str().to_owned(),
        ends_ms: certificate.ends.0,
        renewal_ms: renewal.map_or(0, |at| at.0),
    }
}
