"""`certificate rotate`: takes a node's certificates away, so that its next start makes new ones."""

import argparse
import shutil
import time
from pathlib import Path

from . import files, log
from .components import Component
from .config import Config

_STATIC_PODS = ("kube-scheduler", "kube-controller-manager", "kube-apiserver", "etcd")


def _restart_flag(data: Path) -> Path:
    return data / "force-restart"


def run(program: str, arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog=f"{program} certificate rotate")
    parser.add_argument("--data-dir", type=Path, default=Path("/var/lib/rancher", program))
    data: Path = parser.parse_args(arguments).data_dir
    if program == "rke2":
        files.write(_restart_flag(data), "")

    tls = data / "server/tls"
    backup = (tls.parent if tls.exists() else data / "agent") / f"tls-{time.time():.0f}"
    if tls.exists():
        shutil.copytree(tls, backup, dirs_exist_ok=True)
    backup.mkdir(exist_ok=True)
    of_agent = list((data / "agent").glob("*-kubelet.crt"))
    for certificate in [*tls.rglob("*.crt"), *of_agent]:
        if certificate.name.endswith("-ca.crt"):
            continue
        for path in (certificate, certificate.with_suffix(".key")):
            if certificate in of_agent and path.exists():
                shutil.copy(path, backup)
            path.unlink(missing_ok=True)
    log.info(f"The old certificates are in {backup}; restart {program} to get new ones")


def end_static_pods_if_asked(config: Config) -> None:
    """RKE2's control plane outlives its service, and would go on with the old certificates."""
    flag = _restart_flag(config.data)
    if config.is_rke2 and flag.exists():
        flag.unlink()
        for name in _STATIC_PODS:
            Component.of_control_plane(config, name).stop()
