//! Reads the dates of a member's certificates. No private key leaves the node.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use muster_proto::v1::{Probe, Step, check::Kind};
use x509_parser::time::ASN1Time;

use super::{Distro, Place};
use crate::model::{Certificate, CertificateKind, NodeCertificates, Probes, Time};
use crate::render::{probe, step};

pub(crate) const PROBE: &str = "certificates";
/// It is not empty from the beginning of a renewal to its success. So a renewal that was cut short
/// is finished even by a coordinator that has lost its store.
const MARKER_FILE: &str = "/var/lib/muster-agent/renewal";
/// What the probe prints while that is so.
const UNFINISHED: &str = "unfinished";

const SAMPLES_IN_A_LIFETIME: u32 = 100;
const SHORTEST_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

/// A file that may hold a certificate, by its path from [`Distro::certificate_folder`]. One whose
/// name ends in `.conf` is a kubeconfig.
pub type CertificateFile = (&'static str, CertificateKind);

/// `known` is what the probe has found so far.
pub(crate) fn probe(
    distro: &dyn Distro,
    place: Place,
    known: Option<&NodeCertificates>,
) -> Option<Probe> {
    if !place.member {
        return None;
    }
    let folder = distro.certificate_folder(place)?;
    let script = include_str!("../../scripts/list-certificates.sh");
    let mut words = vec![
        "sh",
        "-c",
        script,
        "list-certificates",
        MARKER_FILE,
        &folder,
    ];
    let files = distro.certificate_files(place.pool);
    words.extend(files.iter().map(|(name, _)| *name));
    let command = Kind::Command(step::argv(&words, 30));
    Some(probe::new(PROBE, command, interval_ms(known)))
}

/// A kubelet replaces a short certificate often, and an old sample would show it as expired.
fn interval_ms(known: Option<&NodeCertificates>) -> u32 {
    let lifetimes = known
        .into_iter()
        .flat_map(|known| &known.list)
        .map(|it| it.ends.since(it.begins));
    let interval = match lifetimes.min() {
        Some(lifetime) => {
            (lifetime / SAMPLES_IN_A_LIFETIME).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)
        }
        None => LONGEST_INTERVAL,
    };
    u32::try_from(interval.as_millis()).unwrap_or(u32::MAX)
}

/// Returns `None` while the probe has no answer. Only `files` are looked for, so a node cannot
/// make up names, or swell the list.
pub(crate) fn parse(files: &[CertificateFile], probes: Probes) -> Option<NodeCertificates> {
    let text = probes.found(PROBE)?;
    let read = |&(name, kind): &CertificateFile| {
        let mut lines = text.lines().filter_map(|line| line.split_once(' '));
        let (_, encoded) = lines.find(|(file, _)| *file == name)?;
        let (begins, ends) = validity(encoded)?;
        Some(Certificate {
            name,
            kind,
            begins,
            ends,
        })
    };
    Some(NodeCertificates {
        list: files.iter().filter_map(read).collect(),
        has_unfinished_renewal: text.lines().next() == Some(UNFINISHED),
    })
}

fn validity(encoded: &str) -> Option<(Time, Time)> {
    // A file from another system may end its lines with carriage returns.
    let der = STANDARD.decode(encoded.replace('\r', "")).ok()?;
    let (_, certificate) = x509_parser::parse_x509_certificate(&der).ok()?;
    let time = |at: ASN1Time| Time(u64::try_from(at.timestamp()).unwrap_or(0) * 1000);
    let validity = certificate.validity();
    Some((time(validity.not_before), time(validity.not_after)))
}

/// Surrounds the steps of a renewal with those that note it on the node's disk.
pub(super) fn marked_as_renewal(steps: Vec<Step>) -> Vec<Step> {
    let mark = |text: &str| vec![step::file(MARKER_FILE, text.to_owned(), 0o644)];
    [mark("begun\n"), steps, mark("")].concat()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use muster_proto::v1::ProbeValue;
    use muster_proto::v1::probe_value::Outcome;

    use super::*;

    fn parsed(outcome: Outcome, text: &str) -> Option<NodeCertificates> {
        let value = ProbeValue {
            outcome: outcome.into(),
            text: text.to_owned(),
            ..ProbeValue::default()
        };
        let values = BTreeMap::from([(PROBE.to_owned(), value)]);
        parse(&[("a.crt", CertificateKind::Leaf)], Probes(&values))
    }

    #[test]
    fn a_probe_that_failed_is_unknown_and_what_is_no_certificate_is_left_out() {
        assert_eq!(parsed(Outcome::Error, "no such folder"), None);
        for text in ["", "a.crt", "a.crt !!", "a.crt QUJD\nb.crt QUJD"] {
            assert_eq!(parsed(Outcome::Found, text), Some(Default::default()));
        }
        let unfinished = parsed(Outcome::Found, "unfinished\n").unwrap();
        assert!(unfinished.has_unfinished_renewal);
    }

    #[test]
    fn only_short_certificates_are_read_more_than_once_a_minute() {
        let interval_for = |seconds: u64| {
            let certificate = Certificate {
                name: "a.crt",
                kind: CertificateKind::SelfRenewing,
                begins: Time(0),
                ends: Time(seconds * 1000),
            };
            interval_ms(Some(&NodeCertificates {
                list: vec![certificate],
                has_unfinished_renewal: false,
            }))
        };
        assert_eq!([60, 1000].map(interval_for), [5000, 10_000]);
        assert_eq!(interval_for(365 * 86_400), interval_ms(None));
    }
}
