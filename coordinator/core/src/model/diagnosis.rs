//! The cause of a node's trouble, as tests on that node and on others have found it.

use std::fmt;
use std::time::Duration;

use muster_proto::NodeName;
use muster_proto::v1::ConnectFailure;

use super::Cause;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Diagnosis {
    #[error("it has no space left for {folder}; delete files there, or grow that disk")]
    DiskFull { folder: String },
    #[error("its {service} has stopped; start it")]
    ServiceStopped { service: String, init: Init },
    #[error("its {service} keeps exiting ({last_words}); mend that, and start it")]
    ServiceExits {
        service: String,
        last_words: String,
        init: Init,
    },
    /// For a kubelet that is no service of its own.
    #[error(
        "its kubelet keeps exiting ({last_words}); check the `kubelet-arg` in the spec's `config`"
    )]
    KubeletExits { last_words: String },
    #[error(
        "its clock is {} {} the coordinator's, so certificates may not be accepted; check the time service on both",
        humantime::format_duration(*by),
        if *is_ahead { "ahead of" } else { "behind" }
    )]
    WrongClock { by: Duration, is_ahead: bool },
    #[error("it cannot resolve the endpoint's name {name}, {}", others.contrast("its DNS settings and /etc/hosts", "that name's DNS record"))]
    NameNotResolved { name: String, others: Witnesses },
    #[error("it cannot reach {endpoint} ({}), {}", words(*failure), others.contrast("its firewall and routes", "the load balancer"))]
    EndpointUnreachable {
        endpoint: String,
        failure: ConnectFailure,
        others: Witnesses,
    },
    #[error("it cannot reach etcd on {} at port {port} ({}); check the firewalls at both ends", Names(peers), words(*failure))]
    PeersUnreachable {
        peers: Vec<NodeName>,
        port: u16,
        failure: ConnectFailure,
    },
    #[error("{} cannot reach its etcd at port {port} ({}); check the firewalls at both ends", Names(peers), words(*failure))]
    UnreachedByPeers {
        peers: Vec<NodeName>,
        port: u16,
        failure: ConnectFailure,
    },
    #[error("its {pod} pod does not start ({reason}); mend that, and the kubelet starts it again")]
    PodDoesNotStart { pod: String, reason: String },
    #[error(
        "{from} cannot reach its kubelet at port {port} ({}), which `kubectl logs`, `kubectl exec` and metrics need; check its firewall",
        words(*failure)
    )]
    KubeletUnreachable {
        from: NodeName,
        port: u16,
        failure: ConnectFailure,
    },
    #[error(
        "its runtime has no usable CNI config any more, though other nodes' network works; \
         restart the network plugin's pod on this node, which writes that file, or put the file back"
    )]
    CniConfigLost,
    #[error(
        "its Kubernetes data has vanished, as after `kubeadm reset`; it joins again by itself in about two minutes, once its old Node is known to be dead"
    )]
    DataVanished,
}

/// A machine's init system.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Init {
    Systemd,
    OpenRc,
}

/// How many other nodes pass the test that one has failed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Witnesses(pub(crate) usize);

impl Witnesses {
    /// Names the place to look: `own` if others pass, and `shared` if none does.
    fn contrast(self, own: &str, shared: &str) -> String {
        match self.0 {
            0 => format!("and no other node is known to; check {shared}"),
            1 => format!("though 1 other node can; check {own}"),
            count => format!("though {count} other nodes can; check {own}"),
        }
    }
}

struct Names<'a>(&'a [NodeName]);

impl fmt::Display for Names<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = Vec::from_iter(self.0.iter().map(NodeName::as_str));
        f.write_str(&names.join(" and "))
    }
}

fn words(failure: ConnectFailure) -> &'static str {
    match failure {
        ConnectFailure::NameNotResolved => "the name is not resolved",
        ConnectFailure::Refused => "the connection is refused",
        ConnectFailure::TimedOut => "there is no answer",
        ConnectFailure::NoRoute => "there is no route",
        ConnectFailure::Unspecified => "the connection fails",
    }
}

impl Diagnosis {
    pub(super) fn kind(&self) -> Cause {
        match self {
            Self::DiskFull { .. } => Cause::Disk,
            Self::ServiceStopped { .. } | Self::ServiceExits { .. } | Self::KubeletExits { .. } => {
                Cause::Service
            }
            Self::WrongClock { .. } => Cause::Clock,
            Self::NameNotResolved { .. }
            | Self::EndpointUnreachable { .. }
            | Self::PeersUnreachable { .. }
            | Self::UnreachedByPeers { .. }
            | Self::KubeletUnreachable { .. } => Cause::Network,
            Self::PodDoesNotStart { .. } => Cause::ControlPlanePod,
            Self::CniConfigLost => Cause::NetworkPlugin,
            Self::DataVanished => Cause::Predecessor,
        }
    }

    /// Whether no node reaches the endpoint, so that the fault is not this node's.
    pub(crate) fn lies_with_endpoint(&self) -> bool {
        matches!(
            self,
            Self::EndpointUnreachable {
                others: Witnesses(0),
                ..
            }
        )
    }

    /// A service's or a folder's name comes from the spec and the distro, and never from a report.
    pub(super) fn command(&self, own: &NodeName) -> Option<String> {
        let on_node = match self {
            Self::DiskFull { folder } => {
                format!(
                    "du -x -h -d 2 {}  # shows what takes the space",
                    shlex::try_quote(folder).ok()?
                )
            }
            Self::ServiceStopped {
                service,
                init: Init::Systemd,
            } => format!("systemctl start {service}"),
            Self::ServiceStopped {
                service,
                init: Init::OpenRc,
            } => format!("rc-service {service} start"),
            Self::ServiceExits {
                service,
                init: Init::Systemd,
                ..
            } => {
                format!("systemctl cat {service}  # shows where its settings come from")
            }
            Self::ServiceExits {
                service,
                init: Init::OpenRc,
                ..
            } => {
                format!("cat /etc/conf.d/{service}  # shows its settings")
            }
            Self::WrongClock { .. } => "date -u".to_owned(),
            Self::NameNotResolved { .. } => "cat /etc/resolv.conf /etc/hosts".to_owned(),
            Self::EndpointUnreachable { .. }
            | Self::PeersUnreachable { .. }
            | Self::UnreachedByPeers { .. }
            | Self::KubeletUnreachable { .. } => {
                "sh -c 'nft list ruleset; iptables -S'  # shows its firewall".to_owned()
            }
            Self::CniConfigLost => "ls -l /etc/cni/net.d".to_owned(),
            Self::PodDoesNotStart { .. } => {
                return Some(format!(
                    "muster explain {own}  # shows the pod's log and the kubelet's"
                ));
            }
            Self::KubeletExits { .. } => {
                return Some(format!("muster explain {own}  # shows the kubelet's log"));
            }
            Self::DataVanished => return Some("muster wait".to_owned()),
        };
        Some(format!("muster exec {own} -- {on_node}"))
    }
}
