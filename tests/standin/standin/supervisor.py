"""The supervisor's routes, and who may call each."""

import hashlib
import json
import threading
from datetime import UTC, datetime
from typing import Any

from . import addresses, https, kube, log, pki, snapshots, tokens
from .config import Config
from .datastore import Datastore, Start
from .listener import Request
from .log import Failure
from .tasks import retry, spawn
from .vault import Vault

_AGENT_ROUTES = (
    "config",
    "readyz",
    "apiservers",
    "client-ca.crt",
    "server-ca.crt",
    "client-kubelet.crt",
    "serving-kubelet.crt",
)


def password_secret(program: str, node: str) -> str:
    return f"{node}.node-password.{program}"


class Supervisor:
    def __init__(
        self,
        config: Config,
        vault: Vault,
        datastore: Datastore,
        api: https.Client,
        node_name: str,
        cluster: dict[str, str],
        passwords: dict[str, str],
    ) -> None:
        self._config = config
        self._vault = vault
        self._datastore = datastore
        self._api = api
        self._node_name = node_name
        self._cluster = cluster
        self._users = {tokens.basic(user, password): user for user, password in passwords.items()}
        self._deferred: set[str] = set()
        self.controllers_started = threading.Event()

    def answer(self, request: Request) -> Any:
        route = request.path.removeprefix(f"/v1-{self._config.program}/")
        if route == "/ping":
            return "pong"
        if route == "/cacerts":
            return self._vault.server_ca.crt.read_text()
        if route == "/db/info" and self._datastore.is_member:
            if not request.is_local:
                self._require("server", request)
            return self._members()
        if route == snapshots.ROUTE and self._datastore.is_member:
            self._require("server", request)
            asked = json.loads(request.body)
            return snapshots.save(self._config, self._vault, self._node_name, asked)
        if route in ("server-bootstrap", "standin-members"):
            self._require("server", request)
            if self._datastore.start is Start.LONE:
                raise Failure("etcd disabled", 400)
            return self._vault.export_shared() if route == "server-bootstrap" else self._members()
        if route in _AGENT_ROUTES:
            self._require("node", request)
            return self._answer_agent(route, request)
        if self._config.on("disable-apiserver"):
            raise Failure("apiserver disabled", 503)
        raise Failure("404 page not found", 404)

    def _answer_agent(self, route: str, request: Request) -> Any:
        match route:
            case "config":
                return self._cluster
            case "readyz":
                self._require_controllers()
                return "ok"
            case "apiservers":
                found = self._datastore.etcd.api_addresses()
                urls = [addresses.url(address, self._config.api_port) for address in found]
                return [url.removeprefix("https://") for url in urls]
            case "client-ca.crt":
                return self._vault.client_ca.crt.read_text()
            case "server-ca.crt":
                return self._vault.server_ca.crt.read_text()
        return self._sign_kubelet(route, request)

    def _members(self) -> dict[str, Any]:
        try:
            return {"members": [member.to_json() for member in self._datastore.etcd.members()]}
        except Failure as failure:
            raise Failure(f"failed to get etcd MemberList: {failure}", 500) from failure

    def _require_controllers(self) -> None:
        if not self.controllers_started.is_set():
            raise Failure("runtime core not ready", 503)

    def _require(self, user: str, request: Request) -> None:
        authorization = request.headers.get("Authorization", "")
        caller = self._users.get(authorization)
        if request.certificate and "system:nodes" in request.certificate.groups:
            caller = "node"
        elif authorization.startswith("Bearer ") and self._is_bootstrap_token(authorization[7:]):
            caller = "node"
        if caller is None and not request.certificate:
            raise Failure("not authorized", 401)
        if caller != user:
            raise Failure("forbidden", 403)

    def _is_bootstrap_token(self, token: str) -> bool:
        if not tokens.BOOTSTRAP.fullmatch(token) or not self.controllers_started.is_set():
            return False
        token_id, secret = token.split(".")
        stored = kube.read_secret(self._api, f"bootstrap-token-{token_id}") or {}
        expiry = stored.get("expiration")
        return (
            stored.get("token-secret") == secret
            and stored.get("usage-bootstrap-authentication") == "true"
            and (not expiry or datetime.fromisoformat(expiry) > datetime.now(UTC))
        )

    def _sign_kubelet(self, route: str, request: Request) -> str:
        name, password, ips = (
            request.headers.get(f"{self._config.program}-Node-{field}", "")
            for field in ("Name", "Password", "IP")
        )
        name = name.lower()
        if not name or not password:
            raise Failure("node name or password not set", 400)
        self._admit(name, password, request.certificate)
        authority, subject = (
            self._vault.client_ca,
            pki.Subject(f"system:node:{name}", ["system:nodes"]),
        )
        if route == "serving-kubelet.crt":
            names = [name, "localhost", "127.0.0.1", "::1", *filter(None, ips.split(","))]
            authority, subject = self._vault.server_ca, pki.Subject(name, names=names)
        try:
            return pki.sign(authority, subject, json.loads(request.body)["publicKey"])
        except (ValueError, KeyError) as error:
            raise Failure(f"cannot sign this request: {error}", 400) from error

    def _admit(self, name: str, password: str, certificate: pki.Subject | None) -> None:
        if certificate and certificate.user != f"system:node:{name}":
            raise Failure("header node name does not match auth node name", 400)
        # No API can check these yet, and upstream only warns if the check fails later.
        deferrable = name == self._node_name or self._config.on("disable-apiserver")
        if deferrable and not certificate and not self.controllers_started.is_set():
            if name not in self._deferred:
                self._deferred.add(name)
                spawn(lambda: self._claim_later(name, password))
            return
        self._require_controllers()
        if certificate and not kube.tolerate(404, self._api, f"{kube.NODES}/{name}", "GET"):
            raise Failure("unable to verify node identity", 401)
        if not self._claim(name, password):
            raise Failure(f"unable to verify password for node {name}: hash does not match", 403)

    def _claim(self, name: str, password: str) -> bool:
        """Says whether the password is the name's, which it becomes if the name is free."""
        secret = password_secret(self._config.program, name)
        digest = {"hash": hashlib.sha256(password.encode()).hexdigest()}
        created = {"metadata": {"name": secret}, "immutable": True, "stringData": digest}
        kube.tolerate(409, self._api, kube.SECRETS, "POST", created)
        return kube.read_secret(self._api, secret) == digest

    def _claim_later(self, name: str, password: str) -> None:
        self.controllers_started.wait()
        if not retry("Waiting to store a node password", lambda: self._claim(name, password), 1):
            log.warning(f"Deferred node password secret validation failed for node {name}")
