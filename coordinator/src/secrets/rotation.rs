//! The stages of a rotation, as functions from one secrets file to the next. The operator's command
//! makes each file, and the coordinator takes it only if it follows from its own.

use std::collections::BTreeSet;

use muster_proto::trust::Bundle;
use muster_proto::{Digest, Secret, secret};
use serde::{Deserialize, Serialize};

use super::{ROTATED_VERSION, Secrets, password};
use crate::pki::{self, KeyAndCertificate, PkiError};

/// What a rotation replaces.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Subject {
    /// This replaces the other two as well, since a token names the CA and the CA signs the
    /// coordinator's certificate.
    Ca,
    Coordinator,
    Tokens,
}

/// The last stage, which drops the old keys, leaves no rotation in the file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Stage {
    /// The new keys are accepted, and nothing is made with them yet
    TrustBoth,
    /// Whatever is made has the new keys, and the old ones still work
    UseNew,
}

impl Subject {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ca => "ca",
            Self::Coordinator => "coordinator",
            Self::Tokens => "tokens",
        }
    }
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::TrustBoth => "trust-both",
            Self::UseNew => "use-new",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct KeySet {
    pub ca: KeyAndCertificate,
    pub coordinator: KeyAndCertificate,
    #[serde(with = "secret::exposed")]
    pub token_key: Secret,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) struct Rotation {
    subject: Subject,
    stage: Stage,
    /// The keys that are accepted beside the active ones: the new ones in the first stage, and the
    /// old ones in the second. Those that are not rotated are the same in both sets.
    other: KeySet,
}

/// What is kept of the keys that rotations have dropped, whether they were finished or undone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub(super) struct Former {
    /// Set once the CA of `muster init` has been dropped.
    first_ca: Option<Digest>,
    cas: BTreeSet<Digest>,
    coordinator_certificates: BTreeSet<Digest>,
    /// These admit no machine. They open the backups and snapshots of their time.
    token_keys: Vec<FormerTokenKey>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct FormerTokenKey(#[serde(with = "secret::exposed")] Secret);

impl Former {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    pub fn token_keys(&self) -> impl Iterator<Item = &Secret> {
        self.token_keys.iter().map(|key| &key.0)
    }
}

impl Secrets {
    /// The rotation that is under way.
    pub fn rotation(&self) -> Option<(Subject, Stage)> {
        self.rotation.as_ref().map(|it| (it.subject, it.stage))
    }

    /// Whether a rotation has ever begun.
    pub fn is_rotated(&self) -> bool {
        self.rotation.is_some() || !self.former.is_empty()
    }

    pub(super) fn active(&self) -> KeySet {
        KeySet {
            ca: self.ca.clone(),
            coordinator: self.coordinator.clone(),
            token_key: self.token_key.clone(),
        }
    }

    pub(super) fn other(&self) -> Option<&KeySet> {
        self.rotation.as_ref().map(|rotation| &rotation.other)
    }

    /// The file for the first stage. A rotation that is under way stays as it is.
    pub fn begin_rotation(&self, subject: Subject) -> Result<Self, PkiError> {
        let mut other = self.active();
        match subject {
            Subject::Ca => {
                (other.ca, other.coordinator) = pki::generate()?;
                other.token_key = password();
            }
            Subject::Coordinator => other.coordinator = self.authority()?.new_coordinator()?,
            Subject::Tokens => other.token_key = password(),
        }
        let mut next = self.clone();
        next.version = ROTATED_VERSION;
        next.rotation.get_or_insert(Box::new(Rotation {
            subject,
            stage: Stage::TrustBoth,
            other,
        }));
        Ok(next)
    }

    /// Without a rotation, this is the same file.
    pub fn at_stage(&self, stage: Stage) -> Self {
        let mut next = self.clone();
        if let Some(rotation) = next.rotation.as_mut().filter(|it| it.stage != stage) {
            rotation.stage = stage;
            std::mem::swap(&mut next.ca, &mut rotation.other.ca);
            std::mem::swap(&mut next.coordinator, &mut rotation.other.coordinator);
            std::mem::swap(&mut next.token_key, &mut rotation.other.token_key);
        }
        next
    }

    /// Drops the keys that are not active. That finishes a rotation from its second stage, and
    /// undoes it from its first.
    pub fn end_rotation(&self) -> Result<Self, PkiError> {
        let mut next = self.clone();
        let Some(rotation) = next.rotation.take() else {
            return Ok(next);
        };
        let Rotation { stage, other, .. } = *rotation;
        let former = &mut next.former;
        if other.ca != self.ca {
            former.cas.insert(other.ca.fingerprint()?);
            if stage == Stage::UseNew {
                former.first_ca = Some(self.first_ca()?);
            }
        }
        if other.coordinator != self.coordinator {
            let certificate = other.coordinator.fingerprint()?;
            former.coordinator_certificates.insert(certificate);
        }
        if other.token_key != self.token_key {
            former.token_keys.push(FormerTokenKey(other.token_key));
        }
        Ok(next)
    }

    /// Whether a coordinator with this file may take that one. Once a rotation has begun, each such
    /// file holds a new key, so a thief who has only the old ones can neither undo nor finish it.
    pub fn may_become(&self, next: &Self) -> Result<bool, PkiError> {
        let mut at_start = next.at_stage(Stage::TrustBoth);
        if self.rotation.is_some() {
            return Ok(self.at_stage(Stage::TrustBoth) == at_start || self.end_rotation()? == *next);
        }
        at_start.rotation = None;
        at_start.version = self.version;
        Ok(at_start == *self)
    }

    /// What the nodes are to accept.
    pub fn bundle(&self) -> Result<Bundle, PkiError> {
        Ok(Bundle {
            cas: [self.old_ca()?, self.new_ca()?].into(),
            former_cas: self.former.cas.clone(),
            former_certificates: self.former.coordinator_certificates.clone(),
        })
    }

    /// The CA from before the rotation. Without one, this and the next are the active CA.
    pub fn old_ca(&self) -> Result<Digest, PkiError> {
        self.at_stage(Stage::TrustBoth).ca.fingerprint()
    }

    pub fn new_ca(&self) -> Result<Digest, PkiError> {
        self.at_stage(Stage::UseNew).ca.fingerprint()
    }

    /// The CA of `muster init`, by which the cluster is known across rotations.
    pub(crate) fn first_ca(&self) -> Result<Digest, PkiError> {
        self.former.first_ca.map_or_else(|| self.old_ca(), Ok)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SUBJECTS: [Subject; 3] = [Subject::Ca, Subject::Coordinator, Subject::Tokens];

    fn text(secrets: &Secrets) -> String {
        secrets.to_text().unwrap().expose().to_owned()
    }

    #[test]
    fn each_stage_follows_from_the_one_before_and_none_is_skipped() {
        for subject in SUBJECTS {
            let before = Secrets::generate().unwrap();
            let first = before.begin_rotation(subject).unwrap();
            let second = first.at_stage(Stage::UseNew);
            let finished = second.end_rotation().unwrap();
            let undone = first.end_rotation().unwrap();
            let files = [&before, &first, &second, &finished, &undone];
            let allowed = files.map(|own| {
                let next = (0..files.len()).filter(|next| own.may_become(files[*next]).unwrap());
                Vec::from_iter(next)
            });
            let expected: [&[usize]; 5] = [&[0, 1, 2], &[1, 2, 4], &[1, 2, 3], &[3], &[4]];
            assert_eq!(allowed, expected, "{subject:?}");

            let rival = before.begin_rotation(subject).unwrap();
            assert!(!first.may_become(&rival).unwrap());
            assert!(!first.may_become(&rival.end_rotation().unwrap()).unwrap());
            for file in files {
                assert_eq!(Secrets::parse(&text(file)).unwrap(), *file);
                assert_eq!(file.first_ca().unwrap(), before.old_ca().unwrap());
            }
        }
    }

    #[test]
    fn a_finished_rotation_keeps_no_old_private_key_and_accepts_no_old_token_key() {
        let before = Secrets::generate().unwrap();
        let second = before.begin_rotation(Subject::Ca).unwrap();
        let finished = second.at_stage(Stage::UseNew).end_rotation().unwrap();
        for key in before.private_keys() {
            assert!(!text(&finished).contains(key.expose().lines().nth(1).unwrap()));
        }
        let is_old = |key: &Secret| *key == before.token_key;
        assert!(!finished.accepted_token_keys().any(is_old));
        assert!(finished.all_token_keys().any(is_old));
        assert_eq!(finished.join, before.join);
    }

    #[test]
    fn only_a_rotated_file_has_a_version_that_the_first_release_refuses() {
        let before = Secrets::generate().unwrap();
        assert_eq!(before.active_digest().unwrap(), before.digest().unwrap());
        assert!(text(&before).contains("\"version\": 1"));
        let begun = before.begin_rotation(Subject::Tokens).unwrap();
        assert!(text(&begun.end_rotation().unwrap()).contains("\"version\": 2"));
    }
}
