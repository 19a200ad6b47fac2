//! Whom this node accepts as its coordinator: the CA in its token, until a rotation says otherwise.

use muster_proto::Digest;
use muster_proto::trust::Bundle;

use crate::host::{FileError, Host};
use crate::state_file::{self, StateError};

/// It is a file of its own, so that an earlier agent leaves it as it is.
const FILE: &str = "trust.json";

pub struct StoredTrust(Option<Bundle>);

impl StoredTrust {
    /// A damaged file is an error, since the token alone may name a CA that was stolen.
    pub fn load(host: &Host) -> Result<Self, StateError> {
        match state_file::load(host, FILE) {
            Err(StateError::Damaged(path)) => Err(StateError::DamagedTrust(path)),
            loaded => loaded.map(Self),
        }
    }

    /// `ca` is the one in the token, or without a token the one that the node enrolled under.
    pub fn for_ca(&self, ca: Digest) -> Bundle {
        Bundle::choose(self.0.as_ref(), ca)
    }

    /// The bundle is on disk before this returns.
    pub async fn follow(&mut self, host: &Host, ca: Digest, sent: Bundle) -> Result<(), FileError> {
        let bundle = self.for_ca(ca).followed_by(sent);
        if self.0.as_ref() != Some(&bundle) {
            state_file::save(host, FILE, &bundle).await?;
            self.0 = Some(bundle);
        }
        Ok(())
    }
}
