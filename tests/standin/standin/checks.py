"""Everything that makes a node exit before it touches the network."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from .config import Config
from .log import Fatal

_CHOICES = {
    "profile": "cis etcd",
    "egress-selector-mode": "agent cluster pod disabled",
    "flannel-backend": "none vxlan host-gw wireguard-native",
    "secrets-encryption-provider": "aescbc secretbox",
    "ingress-controller": "traefik ingress-nginx none",
}
_CIS_SYSCTLS = {
    "vm.overcommit_memory": "1",
    "vm.panic_on_oom": "0",
    "kernel.panic": "10",
    "kernel.panic_on_oops": "1",
}
# These would change what a test sees, so ignoring them would mislead.
_NOT_IMITATED = "datastore-endpoint supervisor-port apiserver-port vpn-auth vpn-auth-file"
_NOT_IMITATED_SWITCHES = "rootless docker node-name-from-cloud-provider-metadata"
# A type for a scalar, a list of one shape, or a mapping of shapes in which "*" is any key.
_REGISTRIES = {
    "mirrors": {"*": {"endpoint": [str], "rewrite": {"*": str}}},
    "configs": {
        "*": {
            "auth": dict.fromkeys(("username", "password", "auth", "identity_token"), str),
            "tls": {
                "ca_file": str,
                "cert_file": str,
                "key_file": str,
                "insecure_skip_verify": bool,
            },
        }
    },
}


def check(config: Config) -> None:
    for key, choices in _CHOICES.items():
        for value in config.split(key):
            if value not in choices.split():
                raise Fatal(f"invalid value provided for --{key} flag: {value}")
    _check_roles(config)
    _check_server_url(config.text("server"))
    _check_cni(config.split("cni"))
    _check_cloud_provider(config)
    _check_profile(config)
    _check_registries(Path(config.text("private-registry", f"{config.etc}/registries.yaml")))
    refused = [key for key in _NOT_IMITATED.split() if config.text(key)]
    refused += [key for key in _NOT_IMITATED_SWITCHES.split() if config.on(key)]
    if refused:
        raise Fatal(f"standin: {refused[0]} is not imitated")


def _check_roles(config: Config) -> None:
    if config.role == "agent" and not config.text("server"):
        raise Fatal("--server is required")
    if config.on("disable-etcd") and not config.text("server") and not config.is_rke2:
        raise Fatal("invalid flag use; --server is required with --disable-etcd")
    if config.on("disable-apiserver") and config.text("datastore-endpoint"):
        raise Fatal("invalid flag use; cannot use --disable-apiserver with --datastore-endpoint")
    if config.on("cluster-reset") and config.text("server"):
        raise Fatal("cluster-reset is refused while a server URL is set")
    if config.text("cluster-reset-restore-path") and not config.on("cluster-reset"):
        raise Fatal("invalid flag use; --cluster-reset required with --cluster-reset-restore-path")
    if config.on("disable-agent") and config.is_rke2:
        raise Fatal("standin: without a kubelet, RKE2 would never start its static pods")


def _check_server_url(server: str) -> None:
    try:
        parts = urlsplit(server)
        if server and (parts.scheme != "https" or not parts.hostname or parts.port == 0):
            raise Fatal(f"only https:// URLs are supported, invalid scheme: {server}")
    except ValueError as error:
        raise Fatal(f"Invalid server url, failed to parse: {server}: {error}") from error


def _check_cni(names: list[str]) -> None:
    if names == ["multus"]:
        raise Fatal("invalid value for --cni: multus must be used alongside another primary cni")
    primary = names[1:] if names[:1] == ["multus"] else names
    if len(primary) > 1 or not set(primary) <= {"canal", "calico", "cilium", "flannel", "none"}:
        raise Fatal(f"invalid value provided for --cni flag: {','.join(names)}")


def _check_cloud_provider(config: Config) -> None:
    has_provider = config.has("cloud-provider-name") or config.has("cloud-provider-config")
    if has_provider and config.has("node-external-ip"):
        raise Fatal("can't set node-external-ip while using cloud provider")
    if config.text("cloud-provider-config") and not config.text("cloud-provider-name"):
        raise Fatal("--cloud-provider-config requires --cloud-provider-name to be provided")


def _check_profile(config: Config) -> None:
    if config.text("profile") == "cis":
        if config.has("protect-kernel-defaults") and not config.on("protect-kernel-defaults"):
            raise Fatal("--protect-kernel-defaults must be true when using --profile=cis")
        for name, expected in _CIS_SYSCTLS.items():
            value = Path("/proc/sys", name.replace(".", "/")).read_text().strip()
            if value != expected:
                raise Fatal(f"invalid kernel parameter value {name}={value} - expected {expected}")
    if config.text("profile") and config.role == "server":
        for kind, path in (("user", "/etc/passwd"), ("group", "/etc/group")):
            if not re.search("^etcd:", Path(path).read_text(), re.MULTILINE):
                raise Fatal(f"missing required: {kind}: unknown {kind} etcd")


def _check_registries(path: Path) -> None:
    if not path.exists():
        return
    try:
        _check_shape(yaml.safe_load(path.read_text()), _REGISTRIES, "")
    except (yaml.YAMLError, ValueError) as error:
        raise Fatal(f"failed to parse {path}: {error}") from error


def _check_shape(value: Any, shape: Any, place: str) -> None:
    if value is None:
        return
    if isinstance(shape, dict) and isinstance(value, dict):
        for key, item in value.items():
            if key not in shape and "*" not in shape:
                raise ValueError(f"standin: upstream would ignore the unknown field {place}.{key}")
            _check_shape(item, shape.get(key, shape.get("*")), f"{place}.{key}")
    elif isinstance(shape, list) and isinstance(value, list):
        for item in value:
            _check_shape(item, shape[0], place)
    elif not isinstance(shape, type) or not isinstance(value, shape):
        raise ValueError(f"cannot unmarshal {type(value).__name__} into {place or 'the document'}")
