//! The certificates of Kubernetes and etcd as a table, and as one line of the status.

use std::collections::HashMap;

use muster_core::model::CertificateKind;
use muster_proto::v1::{Certificate, CertificateList, Phase};

use super::status::{Extent, first_of};
use super::{Cell, Screen, age, coloured, dim, plain, timestamp};

pub fn render(mut screen: Screen, list: &CertificateList, extent: Extent) -> String {
    // A date that is cut would be of no use.
    screen.width = None;
    let shown = match extent {
        Extent::Everything => Vec::from_iter(&list.certificates),
        Extent::OneScreen => first_in_each_pool(&list.certificates),
    };
    if shown.is_empty() {
        screen.line(&[plain("No certificate is known.")]);
    } else {
        let heading = ["POOL", "NODE", "CERTIFICATE", "ENDS", "LEFT", "RENEWAL"];
        screen.table(&heading, shown.iter().map(|it| row(it, list.now_ms)));
    }
    screen.gap();
    if shown.len() < list.certificates.len() {
        let note =
            "Each is shown for the node of its pool on which it ends first; `-o wide` shows all.";
        screen.line(&[dim(note)]);
    }
    if !list.unknown.is_empty() {
        let names = match extent {
            Extent::Everything => list.unknown.join(", "),
            Extent::OneScreen => first_of(list.unknown.iter().cloned(), list.unknown.len()),
        };
        screen.line(&[plain(format!("Those of {names} are unknown."))]);
    }
    screen.finish()
}

fn first_in_each_pool(certificates: &[Certificate]) -> Vec<&Certificate> {
    let mut firsts = Vec::new();
    let mut positions = HashMap::new();
    for certificate in certificates {
        let key = (&certificate.pool, &certificate.name);
        let position = *positions.entry(key).or_insert(firsts.len());
        match firsts.get_mut(position) {
            None => firsts.push(certificate),
            Some(first) if certificate.ends_ms < first.ends_ms => *first = certificate,
            Some(_) => {}
        }
    }
    firsts
}

fn row(certificate: &Certificate, now_ms: u64) -> Vec<Cell> {
    let left = if certificate.ends_ms <= now_ms {
        coloured("expired", Phase::Failed)
    } else {
        plain(age(now_ms, certificate.ends_ms))
    };
    let renewal = match certificate.renewal_ms {
        0 if is_of_kind(certificate, CertificateKind::Ca) => "never".to_owned(),
        0 if is_of_kind(certificate, CertificateKind::SelfRenewing) => "by its kubelet".to_owned(),
        0 => "manual".to_owned(),
        at_ms if at_ms <= now_ms => "due".to_owned(),
        at_ms => format!("in {}", age(now_ms, at_ms)),
    };
    vec![
        plain(&certificate.pool),
        plain(&certificate.node),
        plain(&certificate.name),
        plain(timestamp(certificate.ends_ms)),
        left,
        plain(renewal),
    ]
}

fn is_of_kind(certificate: &Certificate, kind: CertificateKind) -> bool {
    certificate.kind == kind.as_str()
}

/// Says when the first CA and the first other certificate end, if any is known.
pub fn summary(firsts: &[Certificate], now_ms: u64) -> Option<String> {
    let (cas, others): (Vec<_>, Vec<_>) = firsts
        .iter()
        .partition(|it| is_of_kind(it, CertificateKind::Ca));
    let clause = |what: &str, certificates: Vec<&Certificate>| {
        let ends_ms = certificates.iter().map(|it| it.ends_ms).min()?;
        Some(if ends_ms <= now_ms {
            format!("first {what} expired {} ago", age(ends_ms, now_ms))
        } else {
            format!("first {what} ends in {}", age(now_ms, ends_ms))
        })
    };
    let clauses = [clause("certificate", others), clause("CA", cas)];
    let clauses = Vec::from_iter(clauses.into_iter().flatten());
    (!clauses.is_empty()).then(|| clauses.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW_MS: u64 = 1_800_000_000_000;
    const DAY_MS: u64 = 86_400_000;

    fn certificate(node: &str, name: &str, kind: CertificateKind, ends_ms: u64) -> Certificate {
        Certificate {
            node: node.to_owned(),
            pool: "heads".to_owned(),
            name: name.to_owned(),
            kind: kind.as_str().to_owned(),
            ends_ms,
            renewal_ms: 0,
        }
    }

    #[test]
    fn each_certificate_is_shown_for_the_node_on_which_it_ends_first() {
        let list = CertificateList {
            certificates: vec![
                certificate("a", "ca.crt", CertificateKind::Ca, NOW_MS + 900 * DAY_MS),
                certificate("a", "api.crt", CertificateKind::Leaf, NOW_MS + DAY_MS),
                certificate("b", "api.crt", CertificateKind::Leaf, NOW_MS - DAY_MS),
            ],
            unknown: vec!["c".to_owned()],
            automatic: false,
            now_ms: NOW_MS,
        };
        let shown = |extent| render(Screen::new(Some(40), 10, false), &list, extent);
        assert_eq!(
            shown(Extent::OneScreen),
            "POOL   NODE  CERTIFICATE  ENDS                  LEFT     RENEWAL\n\
             heads  a     ca.crt       2029-07-03T08:00:00Z  900d 0h  never\n\
             heads  b     api.crt      2027-01-14T08:00:00Z  expired  manual\n\
             \n\
             Each is shown for the node of its pool on which it ends first; `-o wide` shows all.\n\
             Those of c are unknown.\n"
        );
        assert_eq!(shown(Extent::Everything).matches("api.crt").count(), 2);
        assert_eq!(
            summary(&list.certificates, NOW_MS).unwrap(),
            "first certificate expired 1d 0h ago, first CA ends in 900d 0h"
        );
        assert_eq!(summary(&[], NOW_MS), None);
    }
}
