"""`server --cluster-reset`: makes this server etcd's only member, perhaps from a snapshot."""

import secrets
import shutil
import subprocess
import time
from pathlib import Path

from . import addresses, bootstrap_data, components, files, host, log, relay, tokens
from .components import Component
from .config import Config
from .datastore import Datastore, Start
from .log import Fatal
from .memory import Memory
from .tasks import retry
from .vault import Vault


def flag(config: Config) -> Path:
    """The file that a reset leaves, and that the next ordinary start removes."""
    return config.data / "server/db/reset-flag"


def check(config: Config) -> None:
    """Makes the refusals that come before etcd's data is touched."""
    snapshot = config.text("cluster-reset-restore-path")
    if not snapshot:
        if flag(config).exists():
            raise Fatal(
                "Managed etcd cluster membership was previously reset; "
                f"to reset it again, first delete {flag(config)}"
            )
        return
    token_file = config.data / "server/token"
    if not tokens.configured(config, "token") and not token_file.exists():
        raise Fatal(f"{token_file} does not exist, please pass --token")
    if config.on("etcd-s3"):
        raise Fatal(f"standin: {snapshot} would be looked for in S3, which is not imitated")
    if not Path(snapshot).is_file():
        raise Fatal(f"etcd: snapshot path does not exist: {snapshot}")


def run(config: Config, version: str) -> None:
    """On a server without data, this first makes the CAs of a new cluster, as upstream does."""
    check(config)
    ips = addresses.node_ips(config)
    vault = Vault(config)
    configured = tokens.configured(config, "token")
    password = tokens.parse(configured).secret if configured else vault.stored_password()
    password = password or secrets.token_hex(16)
    names = ["127.0.0.1", "::1", "localhost", host.plain_name(config), *map(str, ips)]

    Memory(config).forget()
    for name in ("etcd", "kube-apiserver"):
        Component.of_control_plane(config, name).stop()
    vault.create_missing()
    vault.issue_own(names, names)
    # The port is taken for as long as the service runs.
    relay.listen(config.text("bind-address"), config.supervisor_port, lambda _: None)

    folder = config.data / "server/db/etcd"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if snapshot := config.text("cluster-reset-restore-path"):
        _restore(snapshot, folder, addresses.url(str(ips[0]), 2380))
    (folder / "name").unlink(missing_ok=True)
    loopback = addresses.networks(config, ips).loopback
    store = Datastore(config, vault, Start.RESET, str(ips[0]), loopback)
    files.write(flag(config), "")
    # RKE2's etcd is a pod, so it needs the images. k3s starts no kubelet for a reset.
    if config.is_rke2:
        host.stage_runtime(config, version)
    store.run(None, on_removal=lambda: None)

    waiting = "Waiting to read the bootstrap data"
    if shared := retry(waiting, lambda: bootstrap_data.load(store.etcd, password)):
        tls = config.data / "server/tls"
        shutil.copytree(tls, f"{tls}-{time.time():.0f}", dirs_exist_ok=True)
        vault.import_shared(shared)
        vault.issue_own(names, names)
    store.finish()
    log.info(
        "Managed etcd cluster membership has been reset, restart without --cluster-reset flag now."
    )


def _restore(snapshot: str, folder: Path, peer_url: str) -> None:
    """Upstream calls etcdutl's code with these options, and offers no others."""
    old = Path(f"{folder}-old-{time.time():.0f}")
    folder.rename(old)
    log.info(f"Pre-restore etcd database moved to {old}")
    command = [components.program("etcdutl"), "snapshot", "restore", snapshot]
    command += [f"--data-dir={folder}", "--name=restored"]
    command += [f"--initial-cluster=restored={peer_url}"]
    command += [f"--initial-advertise-peer-urls={peer_url}"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    if ran.returncode:
        raise Fatal(f"start managed database: {ran.stderr.strip().splitlines()[-1]}")
