//! The specs that were applied before the present one, with the files that they refer to.
//!
//! It has no secret's value. So a secret that leaves the spec leaves the store, and a rollback never
//! undoes a rotation.

use std::collections::{BTreeMap, BTreeSet};

use muster_proto::Digest;
use serde::{Deserialize, Serialize};

use super::{Applied, Content, Inputs, SourceFile, Time};

/// How a spec came to be applied. All of it is empty for a spec from the first release.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Provenance {
    /// The operator's name.
    pub by: String,
    pub at: Time,
    /// Where it differs from the spec before it.
    pub changed_keys: Vec<String>,
    /// The keys that a `--set` gave, as they were written.
    pub set_keys: Vec<String>,
    /// The number of the earlier spec that it brought back.
    pub rollback_to: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SpecHistory {
    /// The oldest is first.
    specs: Vec<EarlierSpec>,
    /// The files of all those specs' sources, apart from those that the applied spec has too.
    files: BTreeMap<Digest, SourceFile>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct EarlierSpec {
    generation: u64,
    /// It stays JSON text, so that a spec which this release would refuse cannot spoil the store.
    spec: String,
    provenance: Provenance,
    sources: BTreeMap<String, SourceDigests>,
    /// Only their names.
    secrets: BTreeSet<String>,
    artifacts: BTreeMap<String, Digest>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    packs: BTreeMap<Digest, Vec<Digest>>,
}

/// A [`Content`] whose files are in [`SpecHistory::files`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum SourceDigests {
    File(Digest),
    Folder(BTreeMap<String, Digest>),
}

/// A spec of the history, as `apply` would send it.
pub struct RecalledSpec {
    pub generation: u64,
    /// JSON, which has yet to be checked.
    pub spec: String,
    pub inputs: Inputs,
    /// The secrets that `inputs` lacks, since the applied spec no longer has them.
    pub missing_secrets: BTreeSet<String>,
    pub provenance: Provenance,
}

impl EarlierSpec {
    fn file_digests(&self) -> Vec<Digest> {
        let mut digests = Vec::new();
        for source in self.sources.values() {
            match source {
                SourceDigests::File(digest) => digests.push(*digest),
                SourceDigests::Folder(files) => digests.extend(files.values()),
            }
        }
        digests
    }
}

fn digest_of(file: &SourceFile) -> Digest {
    let executable = u8::from(file.executable);
    match &file.pushed {
        // No file with bytes of its own begins with 2 or 3 here.
        Some(pushed) => Digest::of([&[executable + 2], &pushed.sha256.as_bytes()[..]].concat()),
        None => Digest::of([&[executable], &file.bytes[..]].concat()),
    }
}

fn by_digest(inputs: &Inputs) -> BTreeMap<Digest, &SourceFile> {
    inputs.files().map(|file| (digest_of(file), file)).collect()
}

impl SpecHistory {
    const MAX_SPECS: usize = 50;
    /// The history is written whole with each new spec, and is in every backup.
    const MAX_BYTES: usize = 4 << 20;
    /// The coordinator keeps the packs of this many earlier specs, for a rollback.
    const SPECS_WITH_PACKS: usize = 5;

    pub(crate) fn kept_packs(&self) -> impl Iterator<Item = &Digest> {
        let latest = self.specs.iter().rev().take(Self::SPECS_WITH_PACKS);
        latest.flat_map(|earlier| earlier.packs.keys())
    }

    pub fn is_empty(&self) -> bool {
        self.specs.is_empty()
    }

    /// The number and provenance of each spec, from the oldest.
    pub fn entries(&self) -> impl Iterator<Item = (u64, &Provenance)> {
        self.specs
            .iter()
            .map(|earlier| (earlier.generation, &earlier.provenance))
    }

    /// Returns `None` unless that spec is kept. `present` has the applied spec's files and secrets.
    pub fn recall(&self, generation: u64, present: &Inputs) -> Option<RecalledSpec> {
        let earlier = self.specs.iter().find(|it| it.generation == generation)?;
        let mut inputs = Inputs {
            artifacts: earlier.artifacts.clone(),
            packs: earlier.packs.clone(),
            ..Inputs::default()
        };
        let present_files = by_digest(present);
        for (path, source) in &earlier.sources {
            let content = self.content(source, &present_files)?;
            inputs.sources.insert(path.clone(), content);
        }
        let mut missing_secrets = BTreeSet::new();
        for name in &earlier.secrets {
            if let Some(value) = present.secrets.get(name) {
                inputs.secrets.insert(name.clone(), value.clone());
            } else {
                missing_secrets.insert(name.clone());
            }
        }
        Some(RecalledSpec {
            generation,
            spec: earlier.spec.clone(),
            inputs,
            missing_secrets,
            provenance: earlier.provenance.clone(),
        })
    }

    fn content(
        &self,
        source: &SourceDigests,
        present: &BTreeMap<Digest, &SourceFile>,
    ) -> Option<Content> {
        let file = |digest: &Digest| {
            self.files
                .get(digest)
                .or(present.get(digest).copied())
                .cloned()
        };
        Some(match source {
            SourceDigests::File(digest) => Content::File(file(digest)?),
            SourceDigests::Folder(digests) => {
                let mut files = BTreeMap::new();
                for (path, digest) in digests {
                    files.insert(path.clone(), file(digest)?);
                }
                Content::Folder(files)
            }
        })
    }

    /// The history is stored with the applied spec, so the files of that need no second copy.
    pub(crate) fn without_files_of(mut self, applied: &Inputs) -> Self {
        for digest in by_digest(applied).keys() {
            self.files.remove(digest);
        }
        self
    }

    fn add_file(&mut self, file: &SourceFile) -> Digest {
        let digest = digest_of(file);
        self.files.entry(digest).or_insert_with(|| file.clone());
        digest
    }

    fn add_source(&mut self, content: &Content) -> SourceDigests {
        match content {
            Content::File(file) => SourceDigests::File(self.add_file(file)),
            Content::Folder(files) => {
                let digests = files
                    .iter()
                    .map(|(path, file)| (path.clone(), self.add_file(file)));
                SourceDigests::Folder(digests.collect())
            }
        }
    }

    fn add(&mut self, recalled: RecalledSpec) {
        let inputs = recalled.inputs;
        let mut sources = BTreeMap::new();
        for (path, content) in &inputs.sources {
            sources.insert(path.clone(), self.add_source(content));
        }
        self.specs.push(EarlierSpec {
            generation: recalled.generation,
            spec: recalled.spec,
            provenance: recalled.provenance,
            sources,
            secrets: inputs.secrets.keys().cloned().collect(),
            artifacts: inputs.artifacts,
            packs: inputs.packs,
        });
        self.drop_oldest();
    }

    /// Keeps the newest specs that fit the limits. The newest of all is kept whatever its size.
    fn drop_oldest(&mut self) {
        let mut kept = 0;
        let mut kept_files = BTreeSet::new();
        let mut bytes = 0;
        for earlier in self.specs.iter().rev().take(Self::MAX_SPECS) {
            let mut new_files = BTreeSet::from_iter(earlier.file_digests());
            new_files.retain(|digest| !kept_files.contains(digest));
            bytes += serde_json::to_vec(earlier).map_or(0, |json| json.len());
            for file in new_files.iter().filter_map(|it| self.files.get(it)) {
                bytes += file.bytes.len();
            }
            if kept > 0 && bytes > Self::MAX_BYTES {
                break;
            }
            kept += 1;
            kept_files.extend(new_files);
        }
        self.specs.drain(..self.specs.len() - kept);
        self.files.retain(|digest, _| kept_files.contains(digest));
    }
}

impl Applied {
    /// This spec in the form that the history gives to earlier ones.
    pub fn recall(&self) -> RecalledSpec {
        RecalledSpec {
            generation: self.generation,
            spec: serde_json::to_string(&self.spec).unwrap_or_default(),
            inputs: self.inputs.clone(),
            missing_secrets: BTreeSet::new(),
            provenance: self.provenance.clone(),
        }
    }

    /// The history with this spec at its end. Number 0 was never applied, and is left out.
    pub(crate) fn history_with_itself(&self) -> SpecHistory {
        let mut history = self.history.clone();
        if self.generation > 0 {
            history.add(self.recall());
        }
        history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_file(generation: u64, fill: u8, size: usize) -> RecalledSpec {
        let file = SourceFile {
            bytes: vec![fill; size],
            executable: true,
            pushed: None,
        };
        let folder = Content::Folder([("run".to_owned(), file)].into());
        RecalledSpec {
            generation,
            spec: "{}".to_owned(),
            inputs: Inputs {
                sources: [("app".to_owned(), folder)].into(),
                ..Inputs::default()
            },
            missing_secrets: BTreeSet::new(),
            provenance: Provenance::default(),
        }
    }

    fn numbers(history: &SpecHistory) -> Vec<u64> {
        history.entries().map(|(number, _)| number).collect()
    }

    #[test]
    fn specs_share_their_files_and_only_the_last_fifty_are_kept() {
        let mut history = SpecHistory::default();
        for generation in 1..=51 {
            history.add(with_file(generation, 0, 100_000));
        }
        assert_eq!(numbers(&history), Vec::from_iter(2..=51));
        let stored = serde_json::to_string(&history).unwrap();
        let loaded: SpecHistory = serde_json::from_str(&stored).unwrap();
        let recalled = loaded.recall(2, &Inputs::default()).unwrap();
        assert_eq!(recalled.inputs, with_file(2, 0, 100_000).inputs);
    }

    #[test]
    fn a_file_of_the_applied_spec_is_not_stored_again_and_returns_when_that_spec_does() {
        let mut history = SpecHistory::default();
        history.add(with_file(1, 7, 100));
        let second = with_file(2, 7, 100);
        let mut history = history.without_files_of(&second.inputs);
        assert!(history.files.is_empty());
        assert_eq!(
            history.recall(1, &second.inputs).unwrap().inputs,
            second.inputs
        );

        history.add(second);
        let third = with_file(3, 8, 100).inputs;
        let history = history.without_files_of(&third);
        assert_eq!(
            history.recall(1, &third).unwrap().inputs,
            with_file(1, 7, 100).inputs
        );
    }

    #[test]
    fn large_sources_shorten_the_history_but_never_empty_it() {
        let mut history = SpecHistory::default();
        for fill in 1..=3 {
            history.add(with_file(fill.into(), fill, 1_500_000));
        }
        assert_eq!(numbers(&history), [2, 3]);
        history.add(with_file(4, 4, SpecHistory::MAX_BYTES + 1));
        assert_eq!(numbers(&history), [4]);
        assert_eq!(history.files.len(), 1);
    }
}
