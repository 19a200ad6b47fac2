//! Tests whether a TCP connection can be opened, and says what kind of failure prevents it.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use muster_proto::dial;
use muster_proto::v1::{ConnectCheck, ConnectFailure, Handshake, HttpRequest};
use rustls::pki_types::ServerName;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::http;
use crate::host::Host;

/// Each address of a name may use up the whole time limit.
const MOST_ADDRESSES: usize = 4;

/// Succeeds if any address of the host accepts. Otherwise it returns the last one's failure.
pub async fn connect(host: &Host, check: &ConnectCheck) -> Result<(), ConnectFailure> {
    let port = u16::try_from(check.port).map_err(|_| ConnectFailure::Unspecified)?;
    let limit = Duration::from_millis(check.timeout_ms.into());
    dial::prepare_resolver();
    let Ok(Ok(addresses)) = timeout(limit, lookup_host((check.host.as_str(), port))).await else {
        return Err(ConnectFailure::NameNotResolved);
    };

    let mut failure = ConnectFailure::NameNotResolved;
    for address in addresses.take(MOST_ADDRESSES) {
        match connect_to(address, limit).await {
            Ok(stream) => {
                if let Some(files) = &check.handshake {
                    // The port is open, whatever becomes of this.
                    let _ = timeout(limit, shake_hands(host, files, stream)).await;
                }
                return Ok(());
            }
            Err(last) => failure = last,
        }
    }
    Err(failure)
}

async fn connect_to(address: SocketAddr, limit: Duration) -> Result<TcpStream, ConnectFailure> {
    let connected = timeout(limit, TcpStream::connect(address)).await;
    match connected.map_err(|_| ConnectFailure::TimedOut)? {
        Ok(stream) => Ok(stream),
        Err(error) => Err(match error.kind() {
            ErrorKind::ConnectionRefused => ConnectFailure::Refused,
            ErrorKind::TimedOut => ConnectFailure::TimedOut,
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => ConnectFailure::NoRoute,
            _ => ConnectFailure::Unspecified,
        }),
    }
}

/// Ends the connection as a TLS server expects, so that it has nothing to log.
async fn shake_hands(host: &Host, files: &Handshake, stream: TcpStream) -> anyhow::Result<()> {
    let request = HttpRequest {
        ca_file: files.ca_file.clone(),
        certificate_file: files.certificate_file.clone(),
        key_file: files.key_file.clone(),
        ..HttpRequest::default()
    };
    let connector = TlsConnector::from(Arc::new(http::tls_config(host, &request)?));
    let server = ServerName::from(stream.peer_addr()?.ip());
    let mut connection = connector.connect(server, stream).await?;
    connection.shutdown().await?;
    tokio::io::copy(&mut connection, &mut tokio::io::sink()).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;
    use crate::host::testing::sandbox;

    #[tokio::test]
    async fn a_port_is_refused_until_something_listens_on_it() {
        let (_dir, host) = sandbox(&[]);
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let check = ConnectCheck {
            host: "127.0.0.1".into(),
            port: socket.local_addr().unwrap().port().into(),
            timeout_ms: 30_000,
            handshake: None,
        };
        assert_eq!(connect(&host, &check).await, Err(ConnectFailure::Refused));
        let _listener = socket.listen(1).unwrap();
        assert_eq!(connect(&host, &check).await, Ok(()));
    }
}
