//! Tests whether a TCP connection can be opened, and says what kind of failure prevents it.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::time::Duration;

use muster_proto::dial;
use muster_proto::v1::{ConnectCheck, ConnectFailure};
use tokio::net::{TcpStream, lookup_host};
use tokio::time::timeout;

/// Each address of a name may use up the whole time limit.
const MOST_ADDRESSES: usize = 4;

/// Succeeds if any address of the host accepts. Otherwise it returns the last one's failure.
pub async fn connect(check: &ConnectCheck) -> Result<(), ConnectFailure> {
    let port = u16::try_from(check.port).map_err(|_| ConnectFailure::Unspecified)?;
    let limit = Duration::from_millis(check.timeout_ms.into());
    dial::prepare_resolver();
    let Ok(Ok(addresses)) = timeout(limit, lookup_host((check.host.as_str(), port))).await else {
        return Err(ConnectFailure::NameNotResolved);
    };

    let mut failure = ConnectFailure::NameNotResolved;
    for address in addresses.take(MOST_ADDRESSES) {
        match connect_to(address, limit).await {
            Ok(()) => return Ok(()),
            Err(last) => failure = last,
        }
    }
    Err(failure)
}

async fn connect_to(address: SocketAddr, limit: Duration) -> Result<(), ConnectFailure> {
    let connected = timeout(limit, TcpStream::connect(address)).await;
    match connected.map_err(|_| ConnectFailure::TimedOut)? {
        Ok(_) => Ok(()),
        Err(error) => Err(match error.kind() {
            ErrorKind::ConnectionRefused => ConnectFailure::Refused,
            ErrorKind::TimedOut => ConnectFailure::TimedOut,
            ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => ConnectFailure::NoRoute,
            _ => ConnectFailure::Unspecified,
        }),
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn a_port_is_refused_until_something_listens_on_it() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let check = ConnectCheck {
            host: "127.0.0.1".into(),
            port: socket.local_addr().unwrap().port().into(),
            timeout_ms: 30_000,
        };
        assert_eq!(connect(&check).await, Err(ConnectFailure::Refused));
        let _listener = socket.listen(1).unwrap();
        assert_eq!(connect(&check).await, Ok(()));
    }
}
