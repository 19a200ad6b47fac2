"""Keys, certificate authorities and certificates. Every key is ECDSA P-256, for speed."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from . import files
from .log import Fatal

_PEM = serialization.Encoding.PEM
_RENEWAL_WINDOW = timedelta(days=120)
# Upstream's own setting counts in days, which no test can wait for.
_LIFETIME_FILE = Path("/etc/standin-certificate-seconds")


@dataclass(frozen=True)
class Pair:
    """A certificate and its key, side by side as STEM.crt and STEM.key."""

    stem: Path

    @property
    def crt(self) -> Path:
        return Path(f"{self.stem}.crt")

    @property
    def key(self) -> Path:
        return Path(f"{self.stem}.key")


@dataclass(frozen=True)
class Subject:
    """A client's identity. With `names`, the certificate can also serve under those."""

    user: str
    groups: Sequence[str] = ()
    names: Sequence[str] = ()


def private_key(path: Path) -> Any:
    """Loads the key, after making it if there is none."""
    if not path.exists():
        form = serialization.PrivateFormat.TraditionalOpenSSL
        key = ec.generate_private_key(ec.SECP256R1())
        files.write(path, key.private_bytes(_PEM, form, serialization.NoEncryption()).decode())
    return serialization.load_pem_private_key(path.read_bytes(), None)


def public_pem(key: Path) -> str:
    form = serialization.PublicFormat.SubjectPublicKeyInfo
    return str(private_key(key).public_key().public_bytes(_PEM, form).decode())


def ensure_authority(authority: Pair, title: str) -> None:
    if authority.crt.exists() and authority.key.exists():
        return
    key = private_key(authority.key)
    name = _name(Subject(f"{title}@{datetime.now(UTC).timestamp():.0f}"))
    draft = _draft(name, name, key.public_key(), timedelta(days=3650))
    draft = draft.add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
    files.write(authority.crt, draft.sign(key, hashes.SHA256()).public_bytes(_PEM).decode())


def sign(authority: Pair, subject: Subject, public_key_pem: str) -> str:
    issuer = x509.load_pem_x509_certificate(authority.crt.read_bytes())
    public_key = serialization.load_pem_public_key(public_key_pem.encode())
    draft = _draft(_name(subject), issuer.subject, public_key, _leaf_lifetime())
    usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
    if subject.names:
        usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
        names = [_alternative_name(name) for name in dict.fromkeys(subject.names)]
        draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
    draft = draft.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
    return draft.sign(private_key(authority.key), hashes.SHA256()).public_bytes(_PEM).decode()


def issue(authority: Pair, subject: Subject, pair: Pair) -> None:
    files.write(pair.crt, sign(authority, subject, public_pem(pair.key)))


def ensure(authority: Pair, subject: Subject, pair: Pair) -> None:
    """Keeps a certificate that is right, and has more than 120 days left."""
    if not (pair.crt.exists() and pair.key.exists() and _is_kept(authority, subject, pair)):
        issue(authority, subject, pair)


def _is_kept(authority: Pair, subject: Subject, pair: Pair) -> bool:
    certificate = x509.load_pem_x509_certificate(pair.crt.read_bytes())
    issuer = x509.load_pem_x509_certificate(authority.crt.read_bytes())
    names = [
        name
        for extension in certificate.extensions
        if isinstance(extension.value, x509.SubjectAlternativeName)
        for name in extension.value
    ]
    ends = certificate.not_valid_after.replace(tzinfo=UTC)
    return (
        certificate.issuer == issuer.subject
        and all(_alternative_name(name) in names for name in subject.names)
        and ends - datetime.now(UTC) > _RENEWAL_WINDOW
    )


def _leaf_lifetime() -> timedelta:
    if _LIFETIME_FILE.exists():
        return timedelta(seconds=int(_LIFETIME_FILE.read_text()))
    return timedelta(days=365)


def _draft(name: x509.Name, issuer: x509.Name, key: Any, life: timedelta) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(issuer)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + life)
    )


def _name(subject: Subject) -> x509.Name:
    groups = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in subject.groups]
    return x509.Name([*groups, x509.NameAttribute(NameOID.COMMON_NAME, subject.user)])


def _alternative_name(name: str) -> x509.GeneralName:
    if not name.isascii():
        raise Fatal(f"x509: {name} cannot be encoded as an IA5String")
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        return x509.DNSName(name)
