//! How the coordinators of one database follow a rotation of their identity.
//!
//! All records are sealed under the active identity. While there is a second one, a copy of the
//! secrets is sealed under that, so a coordinator that has either identity can learn the other.
//! From the first rotation on, the lease names the identities instead of the CA.

use super::{Fault, SECRETS, Session, open};
use crate::pki::Identities;
use crate::secrets::Secrets;

/// The key of the record that has the copy.
pub const COPY_OF_SECRETS: &str = "for the other identity";

/// What the lease's column `cluster` has.
pub fn fingerprints(identities: &Identities) -> String {
    let fingerprints = identities.iter().map(|it| it.fingerprint.to_string());
    Vec::from_iter(fingerprints).join(" ")
}

impl Session {
    /// Takes the database's identities, which the lease has `named`, unless they are its own already.
    pub(super) async fn follow_rotation(&self, own: &Identities, named: &str) -> Result<(), Fault> {
        if named == fingerprints(own) {
            return Ok(());
        }
        if !own
            .iter()
            .any(|it| named.contains(&it.fingerprint.to_string()))
        {
            return Err(Fault::Rotated);
        }
        let damaged = || Fault::Record(SECRETS.to_owned());
        let rows = self.rows(&format!("kind = '{SECRETS}'")).await?;
        let text = rows.iter().find_map(|row| open(row, own).ok()?.body);
        let secrets = Secrets::parse(&text.ok_or_else(damaged)?).map_err(|_| damaged())?;
        let identities = secrets.identities().map_err(|_| damaged())?;
        self.database.keyring.set(identities.into());
        tracing::info!("following a rotation of the coordinator's keys");
        Ok(())
    }
}
