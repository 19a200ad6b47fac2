//! Keeps the revoked keys on the servers' disks too, so that a coordinator without its store learns them again.

use muster_proto::v1::{Probe, Report, Step};
use muster_proto::{Digest, NodeName};

use super::{Enrolled, Planner};
use crate::model::{Probes, Retired, Time};
use crate::render::{probe, step};
use crate::spec::Role;

const FILE: &str = "/var/lib/muster-agent/revoked";
const PROBE: &str = "revoked";
/// An autoscaler retires keys without end, and its machines are destroyed, not switched off.
const KEPT: usize = 1000;

pub(super) fn probe() -> Probe {
    probe::read(PROBE, FILE)
}

impl Planner {
    /// Nothing is written before what is there has been read.
    pub(super) fn revocation_step(&self, server: Enrolled) -> Option<Step> {
        server.node.probes().known(PROBE)?;
        let mut retired = Vec::from_iter(&self.retired);
        retired.sort_by_key(|(_, retired)| std::cmp::Reverse(retired.at));
        let lines = retired
            .iter()
            .take(KEPT)
            .map(|(key, retired)| format!("{key} {} {}\n", retired.name, retired.at.0));
        (!retired.is_empty()).then(|| step::file(FILE, String::from_iter(lines), 0o600))
    }

    /// A machine that comes with a lost store's certificate gets no plan before a server has had its say.
    pub(super) fn may_have_been_removed(&self, it: Enrolled) -> bool {
        it.node.returning
            && !self.knows_revocations
            && !it.pool.is_infrastructure()
            && self.spec().expected(Role::Etcd) > 0
    }

    /// Only a server is believed, since it could take any node out of the cluster anyway.
    pub(super) fn learn_revocations(&mut self, from: &NodeName, report: &Report, now: Time) {
        let is_news = |it: Enrolled| {
            it.pool.is_server() && it.node.probes().0.get(PROBE) != report.probes.get(PROBE)
        };
        let Some(text) = Probes(&report.probes)
            .known(PROBE)
            .filter(|_| self.enrolled(from).is_some_and(is_news))
        else {
            return;
        };
        if !std::mem::replace(&mut self.knows_revocations, true) {
            let returning = self.all().filter(|it| it.node.returning).map(|it| it.name.clone());
            self.dirty.extend(Vec::from_iter(returning));
        }
        let text = text.unwrap_or_default();
        let entry = |line: &str| match Vec::from_iter(line.split(' '))[..] {
            [key, name, at] => Some((
                key.parse::<Digest>().ok()?,
                name.parse::<NodeName>().ok()?,
                Time(at.parse().ok()?),
            )),
            _ => None,
        };
        for (key, name, at) in text.lines().take(KEPT).filter_map(entry) {
            if self.retired.contains_key(&key) {
                continue;
            }
            // It was taken out of the cluster when it was removed, and its name may be another's now.
            if let Some(back) = self.names.get(&key).cloned() {
                self.retire(&back, false, now);
            }
            self.note_retired(key, Retired { name, at: at.min(now), inherited: true });
            self.applicants.remove(&key);
        }
    }
}
