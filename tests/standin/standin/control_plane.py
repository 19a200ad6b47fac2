"""The flags of the API server, the controller manager and the scheduler, and their processes."""

from pathlib import Path

from . import addresses, components
from .addresses import Networks
from .components import Component
from .config import Config, component_flags
from .vault import Vault


class ControlPlane:
    def __init__(self, config: Config, version: str, vault: Vault, networks: Networks) -> None:
        self._config = config
        self._version = version
        self._vault = vault
        self._networks = networks
        self._processes = {
            role: Component.of_control_plane(config, f"kube-{role}")
            for role in ("apiserver", "controller-manager", "scheduler")
        }
        # On k3s the supervisor has the public port, and relays to this one.
        self.port = config.api_port if config.is_rke2 else config.api_port + 1
        for role, process in self._processes.items():
            if config.on(f"disable-{role}"):
                process.stop()

    def start_api(self, etcd_url: str) -> None:
        config, vault = self._config, self._vault
        domain = config.text("cluster-domain", "cluster.local")
        public = config.text("bind-address", "0.0.0.0")
        flags = {
            "bind-address": public if config.is_rke2 else "127.0.0.1",
            "secure-port": self.port,
            "advertise-address": self._networks.advertised,
            "allow-privileged": "true",
            "anonymous-auth": "false",
            "authorization-mode": "Node,RBAC",
            "enable-admission-plugins": "NodeRestriction",
            "enable-bootstrap-token-auth": "true",
            "profiling": "false",
            "client-ca-file": vault.client_ca.crt,
            "tls-cert-file": vault.serving.crt,
            "tls-private-key-file": vault.serving.key,
            "etcd-servers": etcd_url,
            "etcd-cafile": vault.etcd_ca.crt,
            "etcd-certfile": vault.etcd_client.crt,
            "etcd-keyfile": vault.etcd_client.key,
            "kubelet-certificate-authority": vault.server_ca.crt,
            "kubelet-client-certificate": vault.kubelet_client.crt,
            "kubelet-client-key": vault.kubelet_client.key,
            "kubelet-preferred-address-types": "InternalIP,ExternalIP,Hostname",
            "proxy-client-cert-file": vault.auth_proxy.crt,
            "proxy-client-key-file": vault.auth_proxy.key,
            "requestheader-client-ca-file": vault.header_ca.crt,
            "requestheader-allowed-names": "system:auth-proxy",
            "requestheader-username-headers": "X-Remote-User",
            "requestheader-group-headers": "X-Remote-Group",
            "service-account-issuer": f"https://kubernetes.default.svc.{domain}",
            "service-account-key-file": vault.service_key,
            "service-account-signing-key-file": vault.service_key,
            "service-cluster-ip-range": addresses.joined(self._networks.services),
            "service-node-port-range": config.text("service-node-port-range", "30000-32767"),
        }
        if vault.encryption_config.exists():
            flags["encryption-provider-config"] = vault.encryption_config
        if any("authentication-config=" in item for item in config.items("kube-apiserver-arg")):
            del flags["anonymous-auth"]
        self._start("apiserver", flags)

    def start_controllers(self, kubeconfig: Path) -> None:
        vault = self._vault
        # Serving would cost each an RSA key at every start.
        client = {"kubeconfig": kubeconfig, "secure-port": 0}
        manager = {
            "controllers": "*,tokencleaner",
            "allocate-node-cidrs": "true",
            "cluster-cidr": addresses.joined(self._networks.pods),
            "service-cluster-ip-range": addresses.joined(self._networks.services),
            "cluster-signing-cert-file": vault.client_ca.crt,
            "cluster-signing-key-file": vault.client_ca.key,
            "root-ca-file": vault.server_ca.crt,
            "service-account-private-key-file": vault.service_key,
            "node-monitor-period": "2s",
            "node-monitor-grace-period": "20s",
        }
        self._start("controller-manager", client | manager)
        self._start("scheduler", client)

    def stop(self) -> None:
        for process in self._processes.values():
            process.stop()

    def _start(self, role: str, defaults: dict[str, object]) -> None:
        if self._config.on(f"disable-{role}"):
            return
        extra = self._config.items(f"kube-{role}-arg")
        if role == "controller-manager":
            extra = extra + self._config.items("kube-controller-arg")
        flags = component_flags(defaults | components.version_flag(self._version), extra)
        command = [components.program(f"kube-{role}"), *flags]
        self._processes[role].start(command, identity=self._vault.server_ca.crt.read_text())
