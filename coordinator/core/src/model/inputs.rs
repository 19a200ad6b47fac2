//! What a spec refers to, read by `apply` and stored beside it: its sources, its secrets,
//! and the checksums of the release files that it pushes.

use std::collections::BTreeMap;

use muster_proto::{Digest, Secret, secret};
use serde::ser::SerializeStruct;
use serde::{Deserialize, Serialize, Serializer};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inputs {
    /// By the path that the spec writes.
    pub sources: BTreeMap<String, Content>,
    pub secrets: BTreeMap<String, SecretValue>,
    /// By file name.
    pub artifacts: BTreeMap<String, Digest>,
    /// The digests of the pushed files in each pack, in their order, by the pack's own digest.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub packs: BTreeMap<Digest, Vec<Digest>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretValue(#[serde(with = "secret::exposed")] pub Secret);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Content {
    File(SourceFile),
    /// By path inside it.
    Folder(BTreeMap<String, SourceFile>),
}

impl Content {
    pub(crate) fn files(&self) -> Vec<&SourceFile> {
        match self {
            Self::File(file) => vec![file],
            Self::Folder(files) => files.values().collect(),
        }
    }

    pub(crate) fn files_mut(&mut self) -> Vec<&mut SourceFile> {
        match self {
            Self::File(file) => vec![file],
            Self::Folder(files) => files.values_mut().collect(),
        }
    }
}

#[derive(Clone, PartialEq, Deserialize)]
pub struct SourceFile {
    /// Empty for a file that is pushed.
    #[serde(with = "hex", default)]
    pub bytes: Vec<u8>,
    pub executable: bool,
    #[serde(default)]
    pub pushed: Option<Pushed>,
}

/// A file whose bytes travel apart from the spec, in one of [`Inputs::packs`].
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pushed {
    pub sha256: Digest,
    pub size: u64,
}

/// A pushed file has no `bytes`, so that an earlier release refuses it and does not take it for empty.
impl Serialize for SourceFile {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut fields = serializer.serialize_struct("SourceFile", 2)?;
        match &self.pushed {
            Some(pushed) => fields.serialize_field("pushed", pushed)?,
            None => fields.serialize_field("bytes", &hex::encode(&self.bytes))?,
        }
        fields.serialize_field("executable", &self.executable)?;
        fields.end()
    }
}

/// A user's file may be a key.
impl std::fmt::Debug for SourceFile {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let size = self.pushed.map_or(self.bytes.len() as u64, |it| it.size);
        write!(f, "{size} bytes")
    }
}

impl Inputs {
    /// `None` if that source is a folder.
    pub fn file(&self, source: &str) -> Option<&[u8]> {
        match self.sources.get(source)? {
            Content::File(file) => Some(&file.bytes),
            Content::Folder(_) => None,
        }
    }

    /// These two bound all of a spec's sources together.
    pub const MAX_SOURCE_BYTES: usize = 256 << 20;
    pub const MAX_SOURCE_FILES: usize = 20_000;
}
