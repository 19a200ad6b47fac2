//! When a node's certificates are to be renewed, as pure functions of their dates.

use std::time::Duration;

use crate::model::{Certificate, CertificateKind, NodeCertificates, PastRenewal, Time};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Operators are warned this long before a certificate ends that muster will not renew.
pub(super) const WARNING: Duration = DAY.saturating_mul(90);
/// A leaf is renewed when half of its life is left, but never sooner than this before its end.
const LONGEST_LEAD: Duration = DAY.saturating_mul(120);
/// A kubelet renews its own certificate by the time that a tenth of its life is left. It is late
/// when only this part is left.
const LATE_PART: u32 = 20;

/// A node's certificates, and its last renewal.
#[derive(Clone, Copy)]
pub(crate) struct Timing<'a> {
    pub certificates: &'a NodeCertificates,
    last: Option<&'a PastRenewal>,
}

impl<'a> Timing<'a> {
    pub fn new(
        certificates: &'a NodeCertificates,
        last: Option<&'a PastRenewal>,
        now: Time,
    ) -> Self {
        // A renewal in the future was noted by a clock that was wrong.
        let last = last.filter(|last| last.at <= now);
        Self { certificates, last }
    }

    /// When the next renewal is due by the dates alone. There is none that would not help.
    pub fn due(self) -> Option<Time> {
        self.renewable()
            .filter(|certificate| !self.has_outlasted_renewal(*certificate))
            .map(|certificate| self.due_for(certificate))
            .min()
    }

    /// A certificate that the last renewal should have extended, and did not.
    pub fn not_extended(self) -> Option<Certificate> {
        self.renewable()
            .find(|certificate| self.has_outlasted_renewal(*certificate))
    }

    /// Why the last renewal was given up, unless its work has been done since.
    pub fn failure(self) -> Option<&'a str> {
        let is_undone = self.certificates.has_unfinished_renewal || self.not_extended().is_some();
        self.last?.failure.as_deref().filter(|_| is_undone)
    }

    /// The certificate that a kubelet should have renewed by now.
    pub fn late_kubelet(self, now: Time) -> Option<Certificate> {
        let certificate = self
            .certificates
            .first_to_end(CertificateKind::SelfRenewing)?;
        let lifetime = certificate.ends.since(certificate.begins);
        (certificate.ends.since(now) < lifetime / LATE_PART).then_some(certificate)
    }

    fn renewable(self) -> impl Iterator<Item = Certificate> {
        [CertificateKind::Leaf, CertificateKind::SelfRenewing]
            .into_iter()
            .filter_map(move |kind| self.certificates.first_to_end(kind))
    }

    fn has_outlasted_renewal(self, certificate: Certificate) -> bool {
        self.last.is_some_and(|last| {
            let is_same = certificate.kind == CertificateKind::Leaf
                && last.replaced == Some(certificate.ends);
            is_same || certificate.ends <= last.at
        })
    }

    fn due_for(self, certificate: Certificate) -> Time {
        if certificate.kind == CertificateKind::SelfRenewing {
            return certificate.ends;
        }
        // By the beginning that its issuer has set back, a short one would be due again at once.
        let issued = self
            .last
            .map_or(certificate.begins, |last| last.at.max(certificate.begins));
        let lifetime = certificate.ends.since(issued);
        issued + (lifetime - (lifetime / 2).min(LONGEST_LEAD))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MINUTE: u64 = 60_000;
    const DAY: u64 = 24 * 60 * MINUTE;

    fn having(kind: CertificateKind, begins: u64, ends: u64) -> NodeCertificates {
        let certificate = Certificate {
            name: "a.crt",
            kind,
            begins: Time(begins),
            ends: Time(ends),
        };
        NodeCertificates {
            list: vec![certificate],
            has_unfinished_renewal: false,
        }
    }

    /// `last` is the time of the last renewal, and the end of what that replaced.
    fn due(begins: u64, ends: u64, last: Option<(u64, u64)>, now: u64) -> Option<u64> {
        let last = last.map(|(at, replaced)| PastRenewal {
            at: Time(at),
            replaced: Some(Time(replaced)),
            failure: None,
        });
        let certificates = having(CertificateKind::Leaf, begins, ends);
        let timing = Timing::new(&certificates, last.as_ref(), Time(now));
        assert_eq!(timing.not_extended().is_some(), timing.due().is_none());
        timing.due().map(|due| due.0)
    }

    #[test]
    fn a_leaf_is_due_at_half_of_its_life_and_at_most_120_days_before_its_end() {
        assert_eq!(due(0, 10 * MINUTE, None, 0), Some(5 * MINUTE));
        assert_eq!(due(0, 365 * DAY, None, 0), Some(245 * DAY));
        assert_eq!(due(0, 3650 * DAY, None, 0), Some(3530 * DAY));
    }

    #[test]
    fn a_beginning_that_was_set_back_does_not_make_a_new_certificate_due() {
        let renewed = Some((60 * MINUTE, 61 * MINUTE));
        assert_eq!(due(0, 64 * MINUTE, renewed, 60 * MINUTE), Some(62 * MINUTE));
    }

    #[test]
    fn a_renewal_that_left_the_end_as_it_was_or_in_the_past_is_not_repeated() {
        let renewed = Some((300 * DAY, 365 * DAY));
        assert_eq!(due(300 * DAY, 365 * DAY, renewed, 400 * DAY), None);
        assert_eq!(due(0, 299 * DAY, renewed, 400 * DAY), None);
    }

    #[test]
    fn a_renewal_by_a_clock_that_was_ahead_does_not_keep_the_next_from_coming() {
        let renewed = Some((900 * DAY, 364 * DAY));
        assert_eq!(due(0, 365 * DAY, renewed, DAY), Some(245 * DAY));
    }

    #[test]
    fn a_ca_is_never_due_and_a_kubelets_own_certificate_only_at_its_end() {
        let ca = having(CertificateKind::Ca, 0, DAY);
        assert_eq!(Timing::new(&ca, None, Time(0)).due(), None);

        let kubelet = having(CertificateKind::SelfRenewing, 0, 100 * DAY);
        let timing = Timing::new(&kubelet, None, Time(0));
        assert_eq!(timing.due(), Some(Time(100 * DAY)));
        let is_late = |day: u64| timing.late_kubelet(Time(day * DAY)).is_some();
        assert_eq!([90, 96].map(is_late), [false, true]);
    }
}
