"""The configuration keys that each program's `server` and `agent` accept, and their kinds."""

from enum import Enum


class Kind(Enum):
    TEXT = "text"
    LIST = "list"
    SWITCH = "switch"
    NUMBER = "number"


def _table(
    text: str = "", lists: str = "", switches: str = "", numbers: str = ""
) -> dict[str, Kind]:
    groups = {Kind.TEXT: text, Kind.LIST: lists, Kind.SWITCH: switches, Kind.NUMBER: numbers}
    return {name: kind for kind, names in groups.items() for name in names.split()}


def _prefixed(prefix: str, names: str) -> str:
    return "".join(f" {prefix}-{name} " for name in names.split())


def _per_static_pod(suffix: str) -> str:
    pods = "etcd kube-apiserver kube-controller-manager kube-scheduler kube-proxy"
    return "".join(f" {pod}-{suffix} " for pod in [*pods.split(), "cloud-controller-manager"])


_EVERY_NODE = _table(
    text="""config server token token-file data-dir node-name bind-address log vmodule resolv-conf
        container-runtime-endpoint default-runtime snapshotter pause-image private-registry
        image-credential-provider-bin-dir image-credential-provider-config""",
    lists="kubelet-arg kube-proxy-arg airgap-extra-registry"
    + _prefixed("node", "ip external-ip internal-dns external-dns label taint"),
    switches="""debug alsologtostderr enable-pprof selinux with-node-id nonroot-devices
        protect-kernel-defaults disable-default-registry-endpoint""",
    numbers="v lb-server-port",
)

_EVERY_SERVER = _table(
    text="""agent-token agent-token-file advertise-address cluster-domain egress-selector-mode
        service-node-port-range servicelb-namespace system-default-registry helm-job-image
        secrets-encryption-provider cluster-reset-restore-path write-kubeconfig"""
    + _prefixed("write-kubeconfig", "mode group name")
    + _prefixed("datastore", "endpoint cafile certfile keyfile")
    + _prefixed("etcd-snapshot", "name dir schedule-cron reconcile-interval")
    + _prefixed("etcd-s3", "endpoint endpoint-ca region bucket bucket-lookup-type folder proxy")
    + _prefixed("etcd-s3", "access-key secret-key session-token config-secret timeout"),
    lists="tls-san cluster-cidr service-cidr cluster-dns disable etcd-arg helm-controller-arg"
    + _prefixed("kube", "apiserver-arg scheduler-arg controller-manager-arg")
    + "kube-cloud-controller-manager-arg",
    switches="""cluster-reset embedded-registry secrets-encryption supervisor-metrics
        tls-san-security"""
    + _prefixed("disable", "agent etcd apiserver controller-manager scheduler")
    + _prefixed("disable", "cloud-controller kube-proxy")
    + _prefixed("etcd", "expose-metrics disable-snapshots snapshot-compress")
    + _prefixed("etcd", "s3 s3-insecure s3-skip-ssl-verify"),
    numbers="etcd-snapshot-retention etcd-s3-retention",
)

_RKE2_NODE = _table(
    text="""profile cloud-provider-name cloud-provider-config audit-policy-file kubelet-path
        pod-security-admission-config-file runtime-image system-default-registry"""
    + _per_static_pod("image"),
    lists=_prefixed("control-plane", "resource-requests resource-limits probe-configuration")
    + _per_static_pod("extra-env")
    + _per_static_pod("extra-mount"),
    switches="node-name-from-cloud-provider-metadata",
)

_RKE2_SERVER = _table(lists="cni ingress-controller", switches="enable-servicelb prime")

_K3S_NODE = _table(
    text="image-service-endpoint vpn-auth vpn-auth-file"
    + _prefixed("flannel", "iface conf cni-conf"),
    switches="docker rootless prefer-bundled-bin",
)

_K3S_SERVER = _table(
    text="flannel-backend apiserver-bind-address default-local-storage-path",
    lists="kube-controller-arg kube-cloud-controller-arg",
    switches="""cluster-init kine-tls flannel-external-ip flannel-ipv6-masq disable-network-policy
        disable-helm-controller""",
    numbers="https-listen-port supervisor-port apiserver-port advertise-port",
)

# The config files reach `etcd-snapshot` too, so its options also have the names of the server's.
SNAPSHOT_ALIASES = {
    "dir": "etcd-snapshot-dir",
    "snapshot-compress": "etcd-snapshot-compress",
    "s3": "etcd-s3",
}
_SNAPSHOT = _table(
    text="config log node-name data-dir etcd-server etcd-token name dir etcd-snapshot-dir",
    switches="debug alsologtostderr snapshot-compress etcd-snapshot-compress s3 etcd-s3",
)

ACCEPTED = {
    ("rke2", "etcd-snapshot"): _SNAPSHOT,
    ("k3s", "etcd-snapshot"): _SNAPSHOT,
    ("rke2", "agent"): _EVERY_NODE | _RKE2_NODE,
    ("rke2", "server"): _EVERY_NODE | _RKE2_NODE | _EVERY_SERVER | _RKE2_SERVER,
    ("k3s", "agent"): _EVERY_NODE | _K3S_NODE | _table(switches="disable-apiserver-lb"),
    ("k3s", "server"): _EVERY_NODE | _K3S_NODE | _EVERY_SERVER | _K3S_SERVER,
}

# Environment variables, without their RKE2_ or K3S_ prefix.
VARIABLES = {
    "URL": "server",
    "TOKEN": "token",
    "TOKEN_FILE": "token-file",
    "AGENT_TOKEN": "agent-token",
    "AGENT_TOKEN_FILE": "agent-token-file",
    "NODE_NAME": "node-name",
    "DATA_DIR": "data-dir",
    "CLUSTER_INIT": "cluster-init",
    "KUBECONFIG_MODE": "write-kubeconfig-mode",
    "KUBECONFIG_OUTPUT": "write-kubeconfig",
}
