"""A server's `tls` folder and token files: what all servers share, and what each signs itself."""

import base64
import json
import os

from . import files, pki, tokens
from .config import Config
from .pki import Pair, Subject


class Vault:
    def __init__(self, config: Config) -> None:
        self._program = config.program
        self._server = config.data / "server"
        tls = self._server / "tls"
        self.server_ca = Pair(tls / "server-ca")
        self.client_ca = Pair(tls / "client-ca")
        self.header_ca = Pair(tls / "request-header-ca")
        self.etcd_ca = Pair(tls / "etcd/server-ca")
        self.peer_ca = Pair(tls / "etcd/peer-ca")
        self.service_key = tls / "service.key"
        self.serving = Pair(tls / "serving-kube-apiserver")
        self.admin = Pair(tls / "client-admin")
        self.supervisor = Pair(tls / "client-supervisor")
        self.kubelet_client = Pair(tls / "client-kube-apiserver")
        self.auth_proxy = Pair(tls / "client-auth-proxy")
        self.etcd_client = Pair(tls / "etcd/client")
        self.etcd_serving = Pair(tls / "etcd/server-client")
        self.etcd_peer = Pair(tls / "etcd/peer-server-client")
        self.token_file = self._server / "token"
        self.encryption_config = self._server / "cred/encryption-config.json"
        self._encrypts_secrets = config.is_rke2 or config.on("secrets-encryption")
        self._authorities = {
            "etcd-peer-ca": self.peer_ca,
            "etcd-server-ca": self.etcd_ca,
            f"{config.program}-request-header-ca": self.header_ca,
            f"{config.program}-client-ca": self.client_ca,
            f"{config.program}-server-ca": self.server_ca,
        }

    def create_missing(self) -> None:
        pki.private_key(self.service_key)
        if self._encrypts_secrets:
            files.read_or_create(self.encryption_config, _new_encryption_config())
        for title, authority in self._authorities.items():
            pki.ensure_authority(authority, title)

    def export_shared(self) -> dict[str, str]:
        paths = [self.service_key]
        paths += [path for pair in self._authorities.values() for path in (pair.key, pair.crt)]
        if self.encryption_config.exists():
            paths.append(self.encryption_config)
        return {str(path.relative_to(self._server)): path.read_text() for path in paths}

    def import_shared(self, shared: dict[str, str]) -> None:
        for name, content in shared.items():
            files.write(self._server / name, content)

    def issue_own(self, api_names: list[str], etcd_names: list[str]) -> None:
        masters = ["system:masters"]
        for authority, subject, pair in (
            (self.server_ca, Subject("kube-apiserver", names=api_names), self.serving),
            (self.client_ca, Subject("system:admin", masters), self.admin),
            (
                self.client_ca,
                Subject(f"system:{self._program}-supervisor", masters),
                self.supervisor,
            ),
            (self.client_ca, Subject("system:apiserver", masters), self.kubelet_client),
            (self.header_ca, Subject("system:auth-proxy"), self.auth_proxy),
            (self.etcd_ca, Subject("etcd-client"), self.etcd_client),
            (self.etcd_ca, Subject("etcd-server", names=etcd_names), self.etcd_serving),
            (self.peer_ca, Subject("etcd-peer", names=etcd_names), self.etcd_peer),
        ):
            pki.ensure(authority, subject, pair)

    def stored_password(self) -> str:
        if not self.token_file.exists():
            return ""
        return tokens.parse(self.token_file.read_text().strip()).secret

    def write_tokens(self, server_password: str, agent_password: str) -> None:
        ca_pem = self.server_ca.crt.read_text()
        files.write(self.token_file, tokens.secure(ca_pem, f"server:{server_password}") + "\n")
        files.link(self._server / "node-token", self.token_file)
        agent_file = self._server / "agent-token"
        if agent_password == server_password:
            files.link(agent_file, self.token_file)
        else:
            files.write(agent_file, tokens.secure(ca_pem, f"node:{agent_password}") + "\n")


def _new_encryption_config() -> str:
    key = {"name": "aescbckey", "secret": base64.b64encode(os.urandom(32)).decode()}
    providers = [{"aescbc": {"keys": [key]}}, {"identity": {}}]
    return json.dumps(
        {
            "apiVersion": "apiserver.config.k8s.io/v1",
            "kind": "EncryptionConfiguration",
            "resources": [{"resources": ["secrets"], "providers": providers}],
        }
    )
