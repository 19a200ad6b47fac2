//! Does for a simulated worker what its kubelet would.

use std::net::Ipv4Addr;

use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use super::PROXY_PORT;

/// The one API server shares its processors with everything else.
static CALLS: Semaphore = Semaphore::const_new(8);

pub async fn create_ready_node(name: &str, address: Ipv4Addr) {
    let node = json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name},
        "status": {
            "addresses": [{"type": "InternalIP", "address": address}],
            "conditions": [{"type": "Ready", "status": "True", "message": "kubelet is posting ready status"}],
        },
    });
    let body = node.to_string();
    let request = format!(
        "POST /api/v1/nodes HTTP/1.0\r\nHost: localhost\r\nContent-Type: application/json\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let _call = CALLS.acquire().await.unwrap();
    let mut proxy = TcpStream::connect(("127.0.0.1", PROXY_PORT)).await.unwrap();
    proxy.write_all(request.as_bytes()).await.unwrap();
    let mut answer = String::new();
    proxy.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.0 201"), "{answer}");
}
