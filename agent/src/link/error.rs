//! Why the agent is not connected.

use muster_proto::dial::DialError;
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
    #[error("{0}")]
    Removed(String),
    #[error("the connection to the coordinator ended: {0}")]
    Lost(String),
    #[error("the coordinator does not know this node's certificate; enrolling again")]
    Forgotten,
}

impl LinkError {
    /// Whether only a person can mend it.
    pub fn is_refusal(&self) -> bool {
        matches!(self, Self::Refused(_) | Self::Removed(_) | Self::Dial(DialError::WrongCa { .. }))
    }
}

impl From<tonic::Status> for LinkError {
    fn from(status: tonic::Status) -> Self {
        let message = status.message().to_owned();
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied | Code::InvalidArgument => {
                Self::Refused(message)
            }
            Code::FailedPrecondition => Self::Removed(message),
            Code::NotFound => Self::Forgotten,
            _ => Self::Lost(message),
        }
    }
}
