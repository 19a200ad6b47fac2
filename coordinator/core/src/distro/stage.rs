//! How far a node has come with founding or joining, by a word that lives with the cluster's data.

use crate::model::{DiskEpoch, Epoch, Membership, Probes};

/// Every distro reads its stage file by the probe of this name.
pub const PROBE: &str = "stage";

/// Followed by the digest of the settings that it was begun with.
pub const FOUNDING: &str = "founding";
pub const FOUNDED: &str = "founded";
/// This and the words below are followed by an epoch, unless that is the first.
pub const JOINING: &str = "joining";
pub const MEMBER: &str = "member";
pub const RESTORING: &str = "restoring";
/// Its epoch is the one that has superseded the server's data.
pub const SUPERSEDED: &str = "superseded";

/// The stage file's line for a word that is followed by an epoch.
pub fn in_epoch(word: &str, epoch: Epoch) -> String {
    if epoch.is_first() {
        word.to_owned()
    } else {
        format!("{word} {epoch}")
    }
}

/// Returns `None` if the stage file has not been read, or cannot be understood.
pub fn epoch(probes: Probes) -> Option<DiskEpoch> {
    parse_epoch(probes.known(PROBE)?.unwrap_or_default())
}

/// A node without a stage was started by someone else, and so before any restore.
fn parse_epoch(stage: &str) -> Option<DiskEpoch> {
    let words: Vec<_> = stage.split_whitespace().collect();
    match words[..] {
        [] | [FOUNDING | FOUNDED, ..] | [JOINING | MEMBER] => Some(DiskEpoch::In(Epoch::FIRST)),
        [JOINING | MEMBER, epoch] => epoch.parse().ok().map(DiskEpoch::In),
        [RESTORING, epoch] => epoch.parse().ok().map(DiskEpoch::Restoring),
        [SUPERSEDED, epoch] => epoch.parse().ok().map(DiskEpoch::SupersededBy),
        _ => None,
    }
}

/// Refuses a word of a later release, or a damaged one, since it must not pass for [`MEMBER`].
pub fn check(stage: Option<&str>) -> Result<(), String> {
    let Some(stage) = stage else { return Ok(()) };
    if !stage.trim().is_empty() && parse_epoch(stage).is_some() {
        return Ok(());
    }
    Err(format!(
        "muster's stage file beside its Kubernetes settings is damaged, or of a later release; \
         if the node has joined the cluster, write `{MEMBER}` into it, and then the epoch if \
         that in `muster status -o json` is not 0"
    ))
}

/// For a node that has Kubernetes data. `None` if that data has no CA and no stage explains it.
pub fn membership(stage: Option<&str>, ca: Option<&str>, kubelet: bool) -> Option<Membership> {
    let mut words = stage.unwrap_or_default().split_whitespace();
    match (words.next(), super::ca_in(ca)) {
        (Some(word @ (FOUNDING | FOUNDED)), ca) => {
            let settings = words.next().and_then(|digest| digest.parse().ok());
            Some(Membership::Founding {
                ca,
                finished: word == FOUNDED,
                settings,
            })
        }
        (Some(JOINING | RESTORING | SUPERSEDED), ca) => Some(Membership::Joining { ca, kubelet }),
        (_, ca) => ca.map(|ca| Membership::Member { ca }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_epoch_is_read_back_as_it_was_written_and_a_damaged_one_is_never_the_first() {
        let later: Epoch = "7".parse().unwrap();
        let read = |word, epoch| parse_epoch(&in_epoch(word, epoch));
        assert_eq!(
            read(MEMBER, Epoch::FIRST),
            Some(DiskEpoch::In(Epoch::FIRST))
        );
        assert_eq!(read(JOINING, later), Some(DiskEpoch::In(later)));
        assert_eq!(read(RESTORING, later), Some(DiskEpoch::Restoring(later)));
        assert!(read(SUPERSEDED, later).unwrap().of_data() < later);
        for damaged in ["member 7x", "superseded", "member 7 8"] {
            assert!(check(Some(damaged)).is_err(), "{damaged}");
        }
    }
}
