//! An operator's connection to the coordinator, on the strength of the secrets file or of a teammate's credential.

use std::error::Error;
use std::path::{Path, PathBuf};

use muster_proto::dial::{self, Channel, Connection, DialError};
use muster_proto::text::printable;
use muster_proto::trust::Bundle;
use muster_proto::v1::operator_client::OperatorClient;
use muster_proto::{CoordinatorAddress, Digest, Identity, tls};
use tonic::Code;

use crate::credential::Credential;
use crate::pki::PkiError;
use crate::secrets::Secrets;

/// Room for the status of a large fleet in which every node has failed at length.
const MAX_ANSWER_BYTES: usize = 256 << 20;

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
    #[error(transparent)]
    Key(#[from] PkiError),
}

impl ClientError {
    /// The error for a stream that should have gone on for as long as it was read.
    pub(crate) fn stream_ended() -> Self {
        Self::Lost("it ended the stream".into())
    }

    /// For a command whose call the coordinators of earlier releases do not have.
    pub(crate) fn of_new_call(status: tonic::Status, command: &str) -> Self {
        if status.code() == Code::Unimplemented {
            return Self::Refused(format!(
                "the coordinator is too old for `muster {command}`; upgrade it"
            ));
        }
        status.into()
    }

    pub fn is_transient(&self) -> bool {
        match self {
            Self::Dial(error) => error.is_transient(),
            Self::Lost(_) => true,
            Self::Invalid(_) | Self::Refused(_) | Self::Key(_) => false,
        }
    }
}

impl From<tonic::Status> for ClientError {
    fn from(status: tonic::Status) -> Self {
        let message = printable(status.message());
        // An error that the coordinator has sent has no source.
        let is_broken_stream = status
            .source()
            .is_some_and(|source| source.is::<hyper::Error>());
        match status.code() {
            Code::InvalidArgument => Self::Invalid(message),
            Code::Unknown | Code::Internal if is_broken_stream => {
                Self::Lost("it has stopped, or the network is cut".into())
            }
            Code::Unavailable | Code::Unknown | Code::Cancelled | Code::Internal => {
                Self::Lost(message)
            }
            _ => Self::Refused(message),
        }
    }
}

/// The credentials that a client calls with.
pub enum Holder {
    Owner(Box<Secrets>),
    Teammate(Box<Credential>),
}

impl Holder {
    /// For the owner this is the cluster's first CA, which stays the same across rotations.
    pub fn ca(&self) -> Result<Digest, PkiError> {
        match self {
            Self::Owner(secrets) => secrets.first_ca(),
            Self::Teammate(credential) => Ok(credential.ca()),
        }
    }
}

pub struct Client {
    pub addresses: Vec<CoordinatorAddress>,
    pub holder: Holder,
    /// The file that gets the addresses once they have worked.
    pub memory: Option<PathBuf>,
}

impl Client {
    pub fn new(addresses: Vec<CoordinatorAddress>, secrets: &Secrets) -> Result<Self, PkiError> {
        // Secrets with a damaged CA fail here, and not at the first call.
        secrets.authorities()?;
        let holder = Holder::Owner(secrets.clone().into());
        Ok(Self {
            addresses,
            holder,
            memory: None,
        })
    }

    pub fn address_list(&self) -> String {
        Vec::from_iter(self.addresses.iter().map(ToString::to_string)).join(",")
    }

    pub async fn connect(&self) -> Result<OperatorClient<Channel>, ClientError> {
        let connection = match &self.holder {
            Holder::Owner(secrets) => self.dial_as_owner(secrets).await?,
            Holder::Teammate(credential) => {
                let trust = Bundle::of_ca(credential.ca());
                self.dial(&trust, credential.for_tls()).await?
            }
        };
        if let Some(memory) = &self.memory {
            // A convenience, which a read-only home must not turn into an error.
            let _ = remember(memory, &(self.address_list() + "\n"));
        }
        Ok(OperatorClient::new(connection.channel).max_decoding_message_size(MAX_ANSWER_BYTES))
    }

    /// During a rotation the coordinator may have only one of the two CAs, as after it was rebuilt.
    async fn dial_as_owner(&self, secrets: &Secrets) -> Result<Connection, ClientError> {
        let mut trust = secrets.bundle()?;
        let mut dialled = Err(DialError::NoAddress.into());
        for authority in secrets.authorities()? {
            trust.cas = [authority.fingerprint()].into();
            // It is made anew each time, since a command may run for longer than one lasts.
            let credential = authority.credential(&Identity::Owner)?;
            dialled = self.dial(&trust, credential).await;
            if !matches!(dialled, Err(ClientError::Dial(DialError::WrongCa { .. }))) {
                break;
            }
        }
        dialled
    }

    async fn dial(
        &self,
        trust: &Bundle,
        credential: tls::ClientCredential,
    ) -> Result<Connection, ClientError> {
        let tls = tls::client_config_for(trust, Some(credential)).map_err(PkiError::from)?;
        Ok(dial::dial(&self.addresses, &tls).await?)
    }
}

fn remember(file: &Path, addresses: &str) -> std::io::Result<()> {
    if std::fs::read_to_string(file).is_ok_and(|known| known == addresses) {
        return Ok(());
    }
    let Some(folder) = file.parent() else {
        return Ok(());
    };
    std::fs::create_dir_all(folder)?;
    let new = tempfile::NamedTempFile::new_in(folder)?;
    std::fs::write(&new, addresses)?;
    new.persist(file)?;
    Ok(())
}
