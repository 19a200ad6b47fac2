//! Why the agent is not connected.

use muster_proto::dial::DialError;
use muster_proto::refusal::{self, Kind};
use tonic::Code;

use crate::config::ConfigError;
use crate::host::FileError;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Config(#[from] ConfigError),
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error(transparent)]
    State(#[from] FileError),
    #[error(
        "the hostname {0:?} does not make a node name; set another, or give `name` in /etc/muster/agent.yaml"
    )]
    NoName(String),
    #[error("cannot use this node's key: {0}")]
    Key(String),
    #[error("the coordinator refused this machine: {0}")]
    Refused(String),
    /// The coordinator has revoked this node's key, and has said so with a typed refusal.
    #[error("{0}")]
    Removed(String),
    /// The bare status code by which the first release's coordinator tells of a removal. Any
    /// server can return that code by mistake, so the agent stops its work and keeps calling.
    #[error("{0}")]
    PerhapsRemoved(String),
    #[error("the connection to the coordinator ended: {0}")]
    Lost(String),
    #[error("the coordinator does not know this node's certificate; enrolling again")]
    Forgotten,
}

impl LinkError {
    /// Whether only a person can mend it.
    pub fn is_refusal(&self) -> bool {
        matches!(
            self,
            Self::Refused(_)
                | Self::Removed(_)
                | Self::PerhapsRemoved(_)
                | Self::Dial(DialError::WrongCa { .. } | DialError::FormerKey { .. })
        )
    }
}

impl From<tonic::Status> for LinkError {
    fn from(status: tonic::Status) -> Self {
        let message = status.message().to_owned();
        match refusal::kind_of(&status) {
            Some(Kind::Removed) => Self::Removed(message),
            Some(Kind::Denied | Kind::Malformed | Kind::Unspecified) => Self::Refused(message),
            Some(Kind::UnknownNode) => Self::Forgotten,
            // After a reboot, this lasts only until the old connection has timed out.
            Some(Kind::KeyInUse) => Self::Lost(message),
            None => match status.code() {
                Code::Unauthenticated | Code::PermissionDenied | Code::InvalidArgument => {
                    Self::Refused(message)
                }
                Code::FailedPrecondition => Self::PerhapsRemoved(message),
                Code::NotFound => Self::Forgotten,
                _ => Self::Lost(message),
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use tonic::Status;

    use super::*;

    #[test]
    fn only_a_typed_refusal_is_a_removal() {
        let typed = LinkError::from(refusal::status(Kind::Removed, "words"));
        assert!(matches!(typed, LinkError::Removed(_)), "{typed:?}");

        let bare = LinkError::from(Status::failed_precondition("words"));
        assert!(matches!(bare, LinkError::PerhapsRemoved(_)), "{bare:?}");
    }

    #[test]
    fn the_kind_of_a_refusal_counts_for_more_than_its_code() {
        let metadata = refusal::status(Kind::Unspecified, "").metadata().clone();
        let error = LinkError::from(Status::with_metadata(
            Code::FailedPrecondition,
            "",
            metadata,
        ));
        assert!(matches!(error, LinkError::Refused(_)), "{error:?}");
    }
}
