//! Recognises muster's own credentials by their content, so that no source carries one to a node.

use std::path::Path;

use memchr::memmem;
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
        // A binary file may have a key in the middle, and decoding a large one would take seconds.
        let found = self.search(bytes);
        if found.is_none() && encoding::has_byte_order_mark(bytes) {
            return self.search(encoding::decode_lossily(bytes).as_bytes());
        }
        found
    }

    fn search(&self, bytes: &[u8]) -> Option<&'static str> {
        let contains = |text: &str| memmem::find(bytes, text.as_bytes()).is_some();
        if is_secrets_file(bytes) {
            Some("it is the cluster's secrets file, or another cluster's")
        } else if contains(credential::TITLE) && contains("PRIVATE KEY-----") {
            Some("it holds an operator's credential")
        } else if self.traces.iter().any(|trace| contains(trace.expose())) {
            Some("it holds a key from the cluster's secrets file")
        } else if holds_pool_token(bytes) {
            Some("it holds a pool token")
        } else {
            None
        }
    }
}

fn is_secrets_file(bytes: &[u8]) -> bool {
    bytes.len() <= MAX_SECRETS_FILE_BYTES
        && memmem::find(bytes, b"token-key").is_some()
        && Secrets::parse(&encoding::decode_lossily(bytes)).is_ok()
}

fn holds_pool_token(bytes: &[u8]) -> bool {
    let is_in_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    memmem::find_iter(bytes, "muster")
        .filter(|start| !bytes[..*start].last().is_some_and(is_in_word))
        .filter_map(|start| bytes[start..].split(|byte| !is_in_word(byte)).next())
        .any(|word| str::from_utf8(word).is_ok_and(|word| word.parse::<PoolToken>().is_ok()))
}
