//! The changes that have been made to a large journal since it was last written whole.
//!
//! The file's first line is an id that the journal names, and each other line is a [`Note`] in JSON.
//! An older agent ignores the file. So it holds only steps that may run again without harm, and its
//! other notes are written into the journal itself whenever a plan comes to rest.

use serde::{Deserialize, Serialize};

use super::Entries;
use crate::host::{AppendOnlyFile, FileError, Host};
use crate::state_file::STATE_DIR;

const FILE: &str = "journal.log";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Note {
    Done {
        step: String,
        fingerprint: String,
    },
    /// A plan is about to write a file that is not there yet.
    Created {
        path: String,
    },
    /// The step has left the plan, and its file is no longer muster's.
    Removed {
        step: String,
        path: String,
    },
}

impl Note {
    pub(super) fn step(&self) -> Option<&str> {
        match self {
            Self::Done { step, .. } | Self::Removed { step, .. } => Some(step),
            Self::Created { .. } => None,
        }
    }

    pub(super) fn changes(&self, entries: &Entries) -> bool {
        match self {
            Self::Done { step, fingerprint } => entries.done.get(step) != Some(fingerprint),
            Self::Created { path } => !entries.created.contains(path),
            Self::Removed { step, path } => {
                entries.done.contains_key(step) || entries.created.contains(path)
            }
        }
    }

    pub fn apply_to(&self, entries: &mut Entries) {
        match self {
            Self::Done { step, fingerprint } => {
                entries.done.insert(step.clone(), fingerprint.clone());
            }
            Self::Created { path } => {
                entries.created.insert(path.clone());
            }
            Self::Removed { step, path } => {
                entries.done.remove(step);
                entries.created.remove(path);
            }
        }
    }
}

pub(super) fn new_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}

/// The notes of the log that has this id. A power cut may have torn the last line, which is left out.
pub(super) fn read(host: &Host, id: &str) -> Result<Vec<Note>, FileError> {
    let text = host.read(format!("{STATE_DIR}/{FILE}"))?;
    let mut lines = text.as_deref().unwrap_or_default().lines();
    if lines.next() != Some(id) {
        return Ok(Vec::new());
    }
    let notes = lines.map_while(|line| serde_json::from_str(line).ok());
    Ok(notes.collect())
}

pub(super) struct Log {
    file: AppendOnlyFile,
    length: usize,
}

impl Log {
    pub async fn begin(host: &Host, id: &str) -> Result<Self, FileError> {
        let file = host.begin_appending(STATE_DIR, FILE).await?;
        file.append(format!("{id}\n").into_bytes()).await?;
        Ok(Self { file, length: 0 })
    }

    /// The number of its notes.
    pub fn length(&self) -> usize {
        self.length
    }

    pub async fn append(&mut self, note: &Note) -> Result<(), FileError> {
        let mut line = serde_json::to_vec(note)
            .map_err(|cause| FileError::new("encode", FILE.as_ref(), cause.into()))?;
        line.push(b'\n');
        self.file.append(line).await?;
        self.length += 1;
        Ok(())
    }
}
