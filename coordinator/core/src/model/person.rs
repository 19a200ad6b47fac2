//! Whom a personal kubeconfig is for, and for how long.

use std::time::Duration;

/// A user and groups of Kubernetes, with the lifetime of their certificate.
#[derive(Clone, Debug, PartialEq)]
pub struct Person {
    user: String,
    groups: Vec<String>,
    ttl: Duration,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum BadPerson {
    #[error(
        "{0:?} is no name for a user or group: it is empty, or has a control character or an outer blank"
    )]
    Name(String),
    #[error(
        "{0:?} begins with `system:`, which Kubernetes keeps for itself; choose another name, and \
         give it rights with `kubectl create clusterrolebinding`"
    )]
    Reserved(String),
    #[error(
        "the user and the groups pass {MAX_NAMES_CHARS} characters together; name fewer groups"
    )]
    TooLong,
    #[error("the lifetime must be between 10m, which is the least that Kubernetes signs, and 365d")]
    Ttl,
}

/// With this bound, the event that records a request has every name in it.
const MAX_NAMES_CHARS: usize = 400;
const SHORTEST_TTL: Duration = Duration::from_secs(10 * 60);
/// The default of the controller manager's `--cluster-signing-duration`.
const LONGEST_TTL: Duration = Duration::from_secs(365 * 24 * 60 * 60);

impl Person {
    pub fn new(user: String, groups: Vec<String>, ttl: Duration) -> Result<Self, BadPerson> {
        let mut chars = 0;
        for name in groups.iter().chain([&user]) {
            let is_printable = muster_proto::text::printable_line(name) == *name;
            if name.is_empty() || name.trim() != name || !is_printable {
                return Err(BadPerson::Name(name.clone()));
            }
            // The API refuses `system:masters`, and the others would pass for its own components.
            if name.starts_with("system:") {
                return Err(BadPerson::Reserved(name.clone()));
            }
            chars += name.chars().count() + ", ".len();
        }
        if chars > MAX_NAMES_CHARS {
            return Err(BadPerson::TooLong);
        }
        if !(SHORTEST_TTL..=LONGEST_TTL).contains(&ttl) {
            return Err(BadPerson::Ttl);
        }
        Ok(Self { user, groups, ttl })
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn groups(&self) -> &[String] {
        &self.groups
    }

    pub fn ttl(&self) -> Duration {
        self.ttl
    }
}

/// A request for a client certificate. Its private key stays with whoever has made it.
#[derive(Clone, Debug, PartialEq)]
pub struct SigningRequest {
    /// What the subject of `pkcs10` says.
    pub person: Person,
    /// In DER.
    pub pkcs10: Vec<u8>,
}
