"""A client for etcd's JSON gateway."""

import base64
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from . import https
from .vault import Vault

LOCAL = "https://127.0.0.1:2379"
# Each API server keeps a key here alive, named after the address that it advertises.
_API_LEASES = "/registry/masterleases/"


@dataclass(frozen=True)
class Member:
    id: int
    name: str
    peer_url: str
    client_urls: list[str]
    is_learner: bool

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Member":
        return cls(
            int(fields["ID"]),
            fields.get("name", ""),
            fields["peerURLs"][0],
            fields.get("clientURLs", []),
            fields.get("isLearner", False),
        )

    def to_json(self) -> dict[str, Any]:
        """As Go prints a member: the id is a number, and empty or false fields are left out."""
        fields = {
            "ID": self.id,
            "name": self.name,
            "peerURLs": [self.peer_url],
            "clientURLs": self.client_urls,
            "isLearner": self.is_learner,
        }
        return {key: value for key, value in fields.items() if value}

    @property
    def address(self) -> str:
        return urlsplit(self.peer_url).hostname or ""


class Etcd:
    def __init__(self, vault: Vault, url: str = LOCAL) -> None:
        self.url = url
        tls = https.context(vault.etcd_ca.crt.read_text(), vault.etcd_client)
        self._reads = https.Client(url, tls, timeout=2)
        self._writes = https.Client(url, tls)

    def members(self) -> list[Member]:
        """Fails on a learner and without quorum, as the Go client's call does."""
        answer = self._reads.json("/v3/cluster/member/list", "POST", {"linearizable": True})
        return [Member.from_json(member) for member in answer["members"]]

    def leads(self) -> bool:
        status = self._reads.json("/v3/maintenance/status", "POST", {})
        return bool(status["header"]["member_id"] == status.get("leader"))

    def add_learner(self, peer_url: str) -> list[Member]:
        request = {"peerURLs": [peer_url], "isLearner": True}
        answer = self._writes.json("/v3/cluster/member/add", "POST", request)
        return [Member.from_json(member) for member in answer["members"]]

    def promote(self, member: Member) -> None:
        self._writes.text("/v3/cluster/member/promote", "POST", {"ID": str(member.id)})

    def remove(self, member: Member) -> None:
        self._writes.text("/v3/cluster/member/remove", "POST", {"ID": str(member.id)})

    def move(self, member: Member, peer_url: str) -> None:
        request = {"ID": str(member.id), "peerURLs": [peer_url]}
        self._writes.text("/v3/cluster/member/update", "POST", request)

    def read(self, folder: str) -> dict[str, bytes]:
        """This member's own copy of the keys under `folder`, which ends with a slash."""
        bounds = {"key": _encode(folder.encode()), "range_end": _encode(f"{folder[:-1]}0".encode())}
        answer = self._reads.json("/v3/kv/range", "POST", {**bounds, "serializable": True})
        return {
            base64.b64decode(entry["key"]).decode(): base64.b64decode(entry.get("value", ""))
            for entry in answer.get("kvs", [])
        }

    def write(self, key: str, value: bytes) -> None:
        request = {"key": _encode(key.encode()), "value": _encode(value)}
        self._writes.text("/v3/kv/put", "POST", request)

    def api_addresses(self) -> list[str]:
        return [key.removeprefix(_API_LEASES) for key in self.read(_API_LEASES)]


def _encode(content: bytes) -> str:
    return base64.b64encode(content).decode()
