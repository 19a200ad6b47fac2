"""The supervisor's HTTPS port. On k3s it also carries the Kubernetes API.

The API server must see who is calling, so a relayed connection presents a certificate with the
same subject as the caller's own.
"""

import http.client
import io
import json
import re
import socket
import ssl
import threading
from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from http import HTTPStatus
from ipaddress import ip_address
from typing import Any

from . import addresses, host, https, log, pki, relay
from .config import Config
from .log import Failure
from .vault import Vault


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Message
    body: bytes
    certificate: pki.Subject | None
    is_local: bool


class Listener:
    """`answer` returns text or JSON values, or raises a Failure with the status to send."""

    def __init__(
        self, config: Config, vault: Vault, answer: Callable[[Request], Any], api_port: int | None
    ) -> None:
        self._vault = vault
        self._answer = answer
        self._api_port = api_port
        self._own_paths = re.compile(
            rf"[A-Z]+ /(ping|cacerts|db/\w+|v1-{config.program}/\S+?)(\?\S*)? HTTP/".encode()
        )
        self._disguises: dict[pki.Subject | None, ssl.SSLContext] = {}
        self._lock = threading.Lock()
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.load_cert_chain(vault.serving.crt, vault.serving.key)
        self._tls.load_verify_locations(vault.client_ca.crt)
        self._tls.verify_mode = ssl.CERT_OPTIONAL
        self._tls.set_alpn_protocols(["http/1.1"])
        relay.listen(config.text("bind-address"), config.supervisor_port, self._serve)

    def _serve(self, plain: socket.socket) -> None:
        with self._tls.wrap_socket(plain, server_side=True) as client:
            received = client.recv(65536)
            while received:
                if self._api_port and not self._own_paths.match(received):
                    received = self._relay(client, received, self._api_port)
                elif self._respond(client, received):
                    received = client.recv(65536)
                else:
                    return

    def _relay(self, client: ssl.SSLSocket, received: bytes, port: int) -> bytes:
        """Returns the start of the next request that is the supervisor's, if one comes."""
        try:
            plain = relay.connect(("127.0.0.1", port))
        except OSError:
            client.sendall(_response(*_refusal(Failure("apiserver not ready", 503))))
            return b""
        disguise = self._disguise(_subject(client))
        with plain, disguise.wrap_socket(plain, server_hostname="127.0.0.1") as api:
            api.sendall(received)
            return relay.pump(client, api, lambda chunk: bool(self._own_paths.match(chunk)))

    def _disguise(self, subject: pki.Subject | None) -> ssl.SSLContext:
        with self._lock:
            if subject not in self._disguises:
                pair = pki.Pair(host.RUN / "relay")
                if subject:
                    pki.issue(self._vault.client_ca, subject, pair)
                ca_pem = self._vault.server_ca.crt.read_text()
                self._disguises[subject] = https.context(ca_pem, pair if subject else None)
            return self._disguises[subject]

    def _respond(self, client: ssl.SSLSocket, received: bytes) -> bool:
        """Answers one request, and says whether the connection stays open."""
        while b"\r\n\r\n" not in received:
            received += _more(client)
        head, _, body = received.partition(b"\r\n\r\n")
        first_line, _, fields = head.partition(b"\r\n")
        try:
            method, target, protocol = first_line.decode().split()
            headers = http.client.parse_headers(io.BytesIO(fields + b"\r\n\r\n"))
            length = int(headers.get("Content-Length", 0))
        except (ValueError, http.client.HTTPException):
            client.sendall(_response(400, "bad request"))
            return False
        while len(body) < length:
            body += _more(client)
        caller, port = client.getpeername()[:2]
        caller = caller.removeprefix("::ffff:")
        is_local = ip_address(caller).is_loopback
        request = Request(method, target.split("?")[0], headers, body, _subject(client), is_local)
        try:
            client.sendall(_response(200, self._answer(request)))
        except Failure as failure:
            if failure.status == 500:
                origin = addresses.url(caller, port).removeprefix("https://")
                log.error(f"Sending {protocol} 500 response to {origin}: {failure}")
            client.sendall(_response(*_refusal(failure)))
        return protocol == "HTTP/1.1" and headers.get("Connection", "").lower() != "close"


def _more(client: ssl.SSLSocket) -> bytes:
    if chunk := client.recv(65536):
        return chunk
    raise ConnectionResetError


def _subject(client: ssl.SSLSocket) -> pki.Subject | None:
    certificate: Any = client.getpeercert()
    if not certificate:
        return None
    fields = [field for part in certificate["subject"] for field in part]
    groups = tuple(value for key, value in fields if key == "organizationName")
    return pki.Subject(dict(fields).get("commonName", ""), groups)


def _refusal(failure: Failure) -> tuple[int, dict[str, Any]]:
    code = failure.status or 500
    status = {"kind": "Status", "apiVersion": "v1", "metadata": {}, "status": "Failure"}
    return code, status | {"message": str(failure), "code": code}


def _response(status: int, content: Any) -> bytes:
    is_text = isinstance(content, str)
    body = (content if is_text else json.dumps(content, separators=(",", ":")) + "\n").encode()
    return (
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n"
        f"Content-Type: {'text/plain' if is_text else 'application/json'}\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    ).encode() + body
