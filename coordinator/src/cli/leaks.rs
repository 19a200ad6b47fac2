//! Recognises muster's own credentials by their content, so that no source carries one to a node.

use std::path::Path;

use muster_proto::{PoolToken, Secret, encoding};

use crate::credential;
use crate::secrets::Secrets;

/// Far more than a secrets file has. Parsing a large source as one would take long.
const MAX_SECRETS_FILE_BYTES: usize = 1 << 20;

pub struct CredentialFinder {
    /// Empty without the secrets file, as for a teammate.
    traces: Vec<Secret>,
}

impl CredentialFinder {
    pub fn new(cluster_secrets: &Path) -> Self {
        let traces = Secrets::read(cluster_secrets).map(|secrets| secrets.traces());
        Self {
            traces: traces.unwrap_or_default(),
        }
    }

    /// Says which credential a file holds, if any.
    pub fn find_in(&self, bytes: &[u8]) -> Option<&'static str> {
        // A source may be text as muster reads it, or a binary file with a key in the middle.
        let as_text = self.find_in_text(&encoding::decode_lossily(bytes));
        as_text.or_else(|| self.find_in_text(&String::from_utf8_lossy(bytes)))
    }

    fn find_in_text(&self, text: &str) -> Option<&'static str> {
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
        let starts = text.match_indices("muster").map(|(start, _)| start);
        let mut words = starts
            .filter(|start| !text[..*start].ends_with(is_in_word))
            .filter_map(|start| text[start..].split(|c| !is_in_word(c)).next());
        if text.len() <= MAX_SECRETS_FILE_BYTES && Secrets::parse(text).is_ok() {
            Some("it is the cluster's secrets file, or another cluster's")
        } else if text.contains(credential::TITLE) && text.contains("PRIVATE KEY-----") {
            Some("it holds an operator's credential")
        } else if self
            .traces
            .iter()
            .any(|trace| text.contains(trace.expose()))
        {
            Some("it holds a key from the cluster's secrets file")
        } else if words.any(|word| word.parse::<PoolToken>().is_ok()) {
            Some("it holds a pool token")
        } else {
            None
        }
    }
}
