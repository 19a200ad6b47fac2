//! An operator's connection to the coordinator, on the strength of the secrets file.

use std::sync::Arc;

use muster_proto::dial::{self, DialError, MAX_MESSAGE_BYTES};
use muster_proto::text::printable;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::{CoordinatorAddress, Identity, tls};
use tonic::Code;
use tonic::transport::Channel;

use crate::pki::PkiError;
use crate::secrets::Secrets;

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    #[error(transparent)]
    Dial(#[from] DialError),
    #[error("the connection to the coordinator was lost: {0}")]
    Lost(String),
    /// The request itself is at fault.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Refused(String),
}

impl ClientError {
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Dial(error) => error.is_transient(),
            Self::Lost(_) => true,
            Self::Invalid(_) | Self::Refused(_) => false,
        }
    }
}

impl From<tonic::Status> for ClientError {
    fn from(status: tonic::Status) -> Self {
        let message = printable(status.message());
        match status.code() {
            Code::InvalidArgument => Self::Invalid(message),
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => {
                Self::Lost(message)
            }
            _ => Self::Refused(message),
        }
    }
}

pub struct Client {
    addresses: Vec<CoordinatorAddress>,
    tls: Arc<rustls::ClientConfig>,
}

impl Client {
    pub fn new(addresses: Vec<CoordinatorAddress>, secrets: &Secrets) -> Result<Self, PkiError> {
        let authority = secrets.authority()?;
        Ok(Self {
            addresses,
            tls: tls::client_config(
                authority.fingerprint(),
                Some(authority.credential(&Identity::Owner)?),
            )?,
        })
    }

    pub async fn connect(&self) -> Result<OperatorClient<Channel>, ClientError> {
        let connection = dial::dial(&self.addresses, &self.tls).await?;
        Ok(OperatorClient::new(connection.channel).max_decoding_message_size(MAX_MESSAGE_BYTES))
    }
}
