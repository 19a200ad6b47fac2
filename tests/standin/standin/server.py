"""`server`: the order in which a server starts, and so the order in which its files appear."""

import contextlib
import shutil
from pathlib import Path

from . import (
    addresses,
    admission,
    bootstrap_data,
    datastore,
    files,
    host,
    https,
    joining,
    kube,
    log,
    manifests,
    reset,
)
from .addresses import Networks
from .config import Config
from .control_plane import ControlPlane
from .controllers import Controllers
from .datastore import Datastore, Start
from .listener import Listener
from .memory import Memory
from .node import Node
from .relay import Balancer, connect
from .rotation import end_static_pods_if_asked
from .supervisor import Supervisor, password_secret
from .tasks import repeat, retry, spawn
from .vault import Vault


def run(config: Config, version: str) -> None:
    end_static_pods_if_asked(config)
    node = Node(config, version)
    networks = addresses.networks(config, node.ips)
    cluster = admission.critical_settings(config, networks)
    host.bypass_proxy(cluster)
    vault = Vault(config)
    start = datastore.choose(config)
    log.info(f"Managed etcd cluster {start.value}")
    was_reset = reset.flag(config).exists()
    reset.flag(config).unlink(missing_ok=True)

    token = admission.server_token(config, vault, start)
    agent_token = admission.agent_token(config, token)
    sponsor = None
    if start in (Start.JOIN, Start.BORROW):
        sponsor = admission.join(config, vault, token, agent_token, cluster)
    vault.create_missing()
    own_names = ["127.0.0.1", "::1", "localhost", host.plain_name(config), *map(str, node.ips)]
    vault.issue_own(own_names + _api_names(node, networks, cluster), own_names)
    ca_pem = vault.server_ca.crt.read_text()

    store = Datastore(config, vault, start, str(node.ips[0]), networks.loopback)
    plane = ControlPlane(config, version, vault, networks)
    has_api = not config.on("disable-apiserver")
    remembered = [] if has_api else _recall_supervisors(config)
    local = config.text("bind-address", networks.loopback)
    if has_api:
        api_url = addresses.url(local, config.api_port)
        direct_url = api_url if config.is_rke2 else addresses.url("127.0.0.1", plane.port)
    else:
        api_url = direct_url = _balance_api(config, store)
    api = https.Client(direct_url, https.context(ca_pem, vault.supervisor))

    passwords = {"server": token.secret, "node": agent_token.secret}
    supervisor = Supervisor(config, vault, store, api, node.name, cluster, passwords)
    Listener(
        config, vault, supervisor.answer, plane.port if has_api and not config.is_rke2 else None
    )
    vault.write_tokens(token.secret, agent_token.secret)
    _write_admin_kubeconfig(config, vault, api_url)
    kubeconfig = config.data / "server/cred/supervisor.kubeconfig"
    files.write(kubeconfig, kube.kubeconfig(direct_url, vault.server_ca.crt, vault.supervisor))

    def enrol() -> None:
        address = _first_listening(remembered, config.supervisor_port)
        # Upstream would ask `server:` for these certificates, and its etcd is a pod.
        if not address and config.is_rke2 and not has_api and config.text("server"):
            joining.trust(config.text("server"), agent_token)
        address = address or local
        trusted = joining.Trusted(addresses.url(address, config.supervisor_port), ca_pem)
        node.enrol(trusted.log_in(agent_token, "node"))

    def stop_static_pods() -> None:
        store.stop()
        plane.stop()

    retry("Waiting for agent certificates", enrol)
    node.write_kubeconfig(api_url)
    host.stage_runtime(config, version)
    if not config.on("disable-agent"):
        spawn(lambda: node.run(api_url, cluster))

    store.run(sponsor, on_removal=plane.stop if config.is_rke2 else lambda: None)
    if store.is_member:
        waiting = "Waiting to reconcile the bootstrap data"
        retry(waiting, lambda: bootstrap_data.reconcile(store.etcd, vault, token.secret))
    plane.start_api(store.etcd.url)
    if not has_api:
        host.notify_ready(config)
    retry("Waiting for API server to become available", lambda: api.text("/readyz"))
    if was_reset:
        # The snapshot may have the password of an earlier machine of this name.
        secret = f"{kube.SECRETS}/{password_secret(config.program, node.name)}"
        retry("Waiting to delete a password", lambda: kube.tolerate(404, api, secret, "DELETE"))
    plane.start_controllers(kubeconfig)
    is_cloud = cluster["disable-cloud-controller"] == "false"
    controllers = Controllers(config, api, store, node.name, is_cloud, stop_static_pods)
    repeat("Failed to reconcile nodes", controllers.reconcile, 1)
    supervisor.controllers_started.set()
    if has_api:
        host.notify_ready(config)
    retry("Waiting to create CRDs", lambda: manifests.define_helm_kinds(api), 1)
    repeat("Failed to process manifests", manifests.Manifests(config, kubeconfig).reconcile, 1)


def _recall_supervisors(config: Config) -> list[str]:
    """Those that a server without an API asks for its kubelet's certificates, before its own.

    k3s's etcd needs no kubelet, so there it makes no difference to a start.
    """
    memory = Memory(config)
    if not config.text("server"):
        memory.forget()
    return memory.recall() if config.is_rke2 else []


def _first_listening(servers: list[str], port: int) -> str | None:
    for server in servers:
        with contextlib.suppress(OSError), connect((server, port)):
            return server
    return None


def _api_names(node: Node, networks: Networks, cluster: dict[str, str]) -> list[str]:
    service = "kubernetes.default.svc"
    return [
        *("kubernetes", "kubernetes.default", service, f"{service}.{cluster['cluster-domain']}"),
        *(str(network[1]) for network in networks.services),
        *map(str, [networks.advertised, *node.external_ips]),
        *node.config.split("bind-address"),
        *node.config.split("tls-san"),
    ]


def _balance_api(config: Config, store: Datastore) -> str:
    """Gives a server without an API a loopback port that leads to those of the others."""
    port = config.number("lb-server-port", 6444) - (1 if config.is_rke2 else 0)
    balancer = Balancer(port, [])

    def follow() -> None:
        servers = store.etcd.api_addresses()
        balancer.backends = [(address, config.api_port) for address in servers]
        urls = [addresses.url(address, config.supervisor_port) for address in servers]
        Memory(config).keep([url.removeprefix("https://") for url in urls])

    repeat("Waiting for apiserver addresses", follow, 1)
    return addresses.url("127.0.0.1", port)


def _write_admin_kubeconfig(config: Config, vault: Vault, api_url: str) -> None:
    default = config.etc / f"{config.program}.yaml"
    path = Path(config.text("write-kubeconfig", str(default)))
    files.write(path, kube.kubeconfig(api_url, vault.server_ca.crt, vault.admin, embed=True))
    if path != default:
        files.link(default, path)
    try:
        path.chmod(int(config.text("write-kubeconfig-mode", "600"), 8))
        if group := config.text("write-kubeconfig-group"):
            shutil.chown(path, group=int(group) if group.isdigit() else group)
    except (ValueError, LookupError) as error:
        log.warning(f"Failed to set the mode or group of {path}: {error}")
