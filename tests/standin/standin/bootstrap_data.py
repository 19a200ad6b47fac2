"""The copy in etcd of what all servers share. It is what lets a snapshot bring back the CAs."""

import hashlib
import json
import os

from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .etcd import Etcd
from .log import Fatal
from .vault import Vault

_PREFIX = "/bootstrap/"
_NONCE_BYTES = 12


def load(etcd: Etcd, password: str) -> dict[str, str] | None:
    """None means that etcd has no such data yet."""
    stored = etcd.read(_PREFIX)
    if not stored:
        return None
    sealed = stored.get(_key(password))
    if sealed is None:
        raise Fatal("bootstrap data already found and encrypted with different token")
    plain = _cipher(password).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], None)
    return dict(json.loads(plain))


def reconcile(etcd: Etcd, vault: Vault, password: str) -> None:
    """Stores a new cluster's data, and ends a server whose own files differ from etcd's."""
    own = vault.export_shared()
    stored = load(etcd, password)
    if stored is None:
        nonce = os.urandom(_NONCE_BYTES)
        sealed = _cipher(password).encrypt(nonce, json.dumps(own).encode(), None)
        etcd.write(_key(password), nonce + sealed)
        return
    if differing := [name for name, content in stored.items() if own.get(name) != content]:
        raise Fatal(f"{', '.join(differing)} newer than datastore and could cause a cluster outage")


def _key(password: str) -> str:
    return _PREFIX + hashlib.sha256(password.encode()).hexdigest()[:12]


def _cipher(password: str) -> AESGCM:
    return AESGCM(hashlib.sha256(f"bootstrap {password}".encode()).digest())
