//! Command lines, parsed into what they mean. Nothing else in the simulator takes one apart.

use std::collections::BTreeMap;
use std::net::IpAddr;

use muster_proto::{Digest, NodeName};

/// The flags that take the next word as their value.
const FLAGS_WITH_VALUE: [&str; 4] = ["--config", "--kubeconfig", "--filename", "-o"];

pub enum Command {
    Kubeadm(KubeadmCommand),
    Kubectl(Credentials, Kubectl),
    Script(Script),
    Certificates(CertificateCommand),
    /// `rm -rf`.
    DeleteFolder(String),
    /// `systemctl is-active`, for the distro's service.
    IsActive,
    SayIfKeepalivedIsStopped,
    Diagnose,
    TellTime,
    /// The sending end of `ib_write_bw`.
    SendOverRdma {
        rail: usize,
        peer: IpAddr,
    },
    HealthCheck,
    DiscoverFabric,
    DescribeAgent,
    /// This has the upgrade's id too.
    InstallAgent(Digest, u64),
    ConfirmAgent {
        after_seconds: u32,
    },
    /// It succeeds, and changes nothing that is modelled.
    Inert,
}

/// Each `config` is the path of a file.
pub enum KubeadmCommand {
    Version,
    Init {
        config: String,
    },
    /// `token create` or `init phase upload-certs`.
    Register {
        config: String,
    },
    Join {
        config: String,
    },
    /// `init phase kubeconfig`.
    MakeKubeconfigs,
    /// `init phase etcd` or `init phase control-plane`.
    WriteManifests,
    StartKubelet,
    Upgrade,
    Reset,
}

#[derive(Clone, Copy)]
pub enum Credentials {
    /// A server asks its own API.
    Admin,
    /// A worker asks by way of its kubelet's kubeconfig.
    Kubelet,
}

pub enum Kubectl {
    /// Any request that only reads, and whose output nobody parses.
    Read,
    ListNodes,
    ListNodesWithWork,
    GetNode(NodeName),
    Drain(NodeName),
    Uncordon(Vec<NodeName>),
    Annotate(Vec<NodeName>, Annotation),
    DeleteNode(NodeName),
    DeleteNodePassword(NodeName),
    DeleteAllNodePasswords,
    ApplyManifest,
    RenewLease,
    /// Any other request that writes, such as one for labels or taints.
    Write,
}

pub enum Annotation {
    /// The digest of the labels and taints that muster has set.
    Labels(String),
    ClaimCordon,
    ReleaseCordon,
    /// Asks RKE2 or k3s to take the Node's member out of etcd. The word's case matters to RKE2.
    RemoveMember(String),
}

pub enum CertificateCommand {
    /// Lists those of these files that the machine has, and says whether `marker` is empty.
    List {
        marker: String,
        files: Vec<String>,
    },
    /// `kubeadm certs renew`.
    Renew,
    /// `certificate rotate` of RKE2 or k3s.
    Rotate,
    RestartControlPlane,
    SignForKubelet,
    /// The kubelet will ask for a certificate with the token in this file.
    Bootstrap {
        token_file: String,
    },
}

/// The scripts that matter to the model.
pub enum Script {
    InstallKubeadm {
        version: String,
    },
    StopStaticPods,
    PointKubeconfigs {
        has_own_balancer: bool,
    },
    CheckVersion {
        program: String,
        version: String,
    },
    /// Whether RKE2 is ready, or else runs the API server of this release.
    IsUpgraded {
        version: String,
    },
    StopPods,
    SetAside {
        data: String,
        aside: String,
    },
    SaveEtcd {
        file: String,
        /// Where RKE2 or k3s writes the password of the server token.
        token_file: Option<String>,
    },
    /// Ends etcd, and with kubeadm the whole control plane, without the kubelet's help.
    StopEtcd,
    /// kubeadm's way to a new etcd.
    RunEtcdutl {
        pod_file: String,
        epoch: String,
        aside: String,
    },
    /// Copies the etcd data of RKE2 or k3s to this folder.
    KeepEtcd {
        copy: String,
    },
    PrepareSnapshot {
        source: String,
        target: String,
        revision_bump: u64,
    },
    ResetCluster {
        snapshot: Option<String>,
    },
}

/// The words of a command line, without regard to the order of its flags.
struct Arguments<'a> {
    operands: Vec<&'a str>,
    flags: BTreeMap<&'a str, &'a str>,
}

impl<'a> Arguments<'a> {
    fn new(words: &[&'a str]) -> Self {
        let mut arguments = Self {
            operands: Vec::new(),
            flags: BTreeMap::new(),
        };
        let mut words = words.iter().copied();
        while let Some(word) = words.next() {
            if FLAGS_WITH_VALUE.contains(&word) {
                arguments.flags.insert(word, words.next().unwrap());
            } else if word.starts_with('-') {
                let (flag, value) = word.split_once('=').unwrap_or((word, ""));
                arguments.flags.insert(flag, value);
            } else {
                arguments.operands.push(word);
            }
        }
        arguments
    }
}

impl Command {
    /// Panics at a program that the model does not know.
    pub fn parse(argv: &[String]) -> Self {
        Self::from_words(&Vec::from_iter(argv.iter().map(String::as_str)))
    }

    fn from_words(words: &[&str]) -> Self {
        let (path, rest) = words.split_first().unwrap();
        let program = path.rsplit('/').next().unwrap();
        match (program, rest) {
            ("sh", ["-c", _source, name, arguments @ ..]) => Self::script(name, arguments),
            ("sh", ["-e", _hook]) => Self::Inert,
            ("sync" | "mkdir", _) => Self::Inert,
            ("date", _) => Self::TellTime,
            ("rm", ["-f", _file]) => Self::Inert,
            ("rke2" | "k3s", ["certificate", "rotate", ..]) => {
                Self::Certificates(CertificateCommand::Rotate)
            }
            ("rm", [.., folder]) => Self::DeleteFolder((*folder).to_owned()),
            ("systemctl", _) if rest.contains(&"is-active") => Self::IsActive,
            ("kubeadm", _) => Self::kubeadm(&Arguments::new(rest)),
            ("kubectl", rest) | ("k3s", ["kubectl", rest @ ..]) => {
                Self::kubectl(&Arguments::new(rest))
            }
            _ => panic!("the simulator does not know {words:?}"),
        }
    }

    fn script(name: &str, arguments: &[&str]) -> Self {
        if let Some(command) = CertificateCommand::of_script(name, arguments) {
            return Self::Certificates(command);
        }
        let script = match (name, arguments) {
            // These only wrap another command.
            ("kubectl", wrapped) => return Self::from_words(wrapped),
            ("kubeadm-join", [_node, _own_api, wrapped @ ..]) => return Self::from_words(wrapped),
            ("forget-node-passwords", _) => {
                return Self::Kubectl(Credentials::Admin, Kubectl::DeleteAllNodePasswords);
            }
            ("renew-lease", _) => return Self::Kubectl(Credentials::Admin, Kubectl::RenewLease),
            ("drain", [node, ..]) => {
                return Self::Kubectl(Credentials::Admin, Kubectl::Drain(node.parse().unwrap()));
            }
            ("install-kubeadm", [cache, ..]) => Script::InstallKubeadm {
                version: cache.rsplit('-').next().unwrap().to_owned(),
            },
            ("nodes-with-work", _) => {
                return Self::Kubectl(Credentials::Admin, Kubectl::ListNodesWithWork);
            }
            ("ib_write_bw-send", [device, peer, ..]) => {
                return Self::SendOverRdma {
                    rail: device.trim_start_matches("mlx5_").parse().unwrap(),
                    peer: peer.parse().unwrap(),
                };
            }
            ("health-check", _) => return Self::HealthCheck,
            ("ibnetdiscover", _) => return Self::DiscoverFabric,
            ("agent-program", _) => return Self::DescribeAgent,
            ("agent-install", [program, _version, upgrade]) => {
                return Self::InstallAgent(program.parse().unwrap(), upgrade.parse().unwrap());
            }
            ("agent-confirm", [_program, seconds]) => {
                let after_seconds = seconds.parse().unwrap();
                return Self::ConfirmAgent { after_seconds };
            }
            ("diagnose", _) => return Self::Diagnose,
            ("keepalived-stopped", _) => return Self::SayIfKeepalivedIsStopped,
            ("endpoint", [_endpoint, _own_api, own_balancer @ ..]) => Script::PointKubeconfigs {
                has_own_balancer: !own_balancer.is_empty(),
            },
            ("stop-static-pods", _) => Script::StopStaticPods,
            ("check-version" | "try-program", &[program, version]) => Script::CheckVersion {
                program: program.to_owned(),
                version: version.to_owned(),
            },
            ("is-upgraded", &[_service, version, ..]) => Script::IsUpgraded {
                version: version.to_owned(),
            },
            ("stop-pods", _) => Script::StopPods,
            ("set-aside", &[data, aside, ..]) => Script::SetAside {
                data: data.to_owned(),
                aside: aside.to_owned(),
            },
            ("save-etcd", &[file, _]) => Script::SaveEtcd {
                file: file.to_owned(),
                token_file: None,
            },
            ("save-etcd", &[_program, _data, file, token_file]) => Script::SaveEtcd {
                file: file.to_owned(),
                token_file: Some(token_file.to_owned()),
            },
            ("stop-control-plane" | "stop-etcd", _) => Script::StopEtcd,
            ("restore-etcd", &[pod_file, _pod, _output, epoch, aside]) => Script::RunEtcdutl {
                pod_file: pod_file.to_owned(),
                epoch: epoch.to_owned(),
                aside: aside.to_owned(),
            },
            ("keep-etcd", &[_data, copy]) => Script::KeepEtcd {
                copy: copy.to_owned(),
            },
            ("prepare-snapshot", &[source, target, bump]) => Script::PrepareSnapshot {
                source: source.to_owned(),
                target: target.to_owned(),
                revision_bump: bump.parse().unwrap(),
            },
            ("reset-etcd" | "restore-etcd", [_program, _data, snapshot @ ..]) => {
                Script::ResetCluster {
                    snapshot: snapshot.first().map(ToString::to_string),
                }
            }
            // Among these are the checks of a machine, which find nothing to say.
            _ => return Self::Inert,
        };
        Self::Script(script)
    }

    fn kubeadm(arguments: &Arguments) -> Self {
        let config = || arguments.flags["--config"].to_owned();
        Self::Kubeadm(match arguments.operands[..] {
            [
                "init",
                "phase",
                "preflight" | "certs" | "upload-config" | "mark-control-plane" | "kubelet-finalize",
                ..,
            ] => {
                return Self::Inert;
            }
            ["init", "phase", "kubeconfig", ..] => KubeadmCommand::MakeKubeconfigs,
            ["init", "phase", "etcd" | "control-plane", ..] => KubeadmCommand::WriteManifests,
            ["init", "phase", "kubelet-start"] => KubeadmCommand::StartKubelet,
            ["init", "phase", "upload-certs"] | ["token", "create"] => {
                KubeadmCommand::Register { config: config() }
            }
            ["init"] => KubeadmCommand::Init { config: config() },
            ["join"] => KubeadmCommand::Join { config: config() },
            ["upgrade", ..] => KubeadmCommand::Upgrade,
            ["reset"] => KubeadmCommand::Reset,
            ["version"] => KubeadmCommand::Version,
            ref other => panic!("the simulator does not know kubeadm {other:?}"),
        })
    }

    fn kubectl(arguments: &Arguments) -> Self {
        let name = |word: &str| word.parse::<NodeName>().unwrap();
        let names = |words: &[&str]| Vec::from_iter(words.iter().copied().map(name));
        let request = match arguments.operands[..] {
            ["get", "nodes"] => Kubectl::ListNodes,
            ["get", "nodes", node] => Kubectl::GetNode(name(node)),
            ["get" | "wait", ..] => Kubectl::Read,
            ["drain", node] => Kubectl::Drain(name(node)),
            ["uncordon", ref nodes @ ..] => Kubectl::Uncordon(names(nodes)),
            ["annotate", "node" | "nodes", ref nodes @ .., annotation] => {
                let selector = arguments.flags.get("--field-selector");
                let mut nodes = names(nodes);
                nodes.extend(
                    selector
                        .and_then(|it| it.strip_prefix("metadata.name="))
                        .map(name),
                );
                Kubectl::Annotate(nodes, Annotation::parse(annotation))
            }
            ["delete", "node", node] => Kubectl::DeleteNode(name(node)),
            ["delete", "secret", secret] if secret.contains(".node-password.") => {
                Kubectl::DeleteNodePassword(name(secret.split('.').next().unwrap()))
            }
            ["apply"] => Kubectl::ApplyManifest,
            ["label" | "taint" | "patch" | "delete", ..] => Kubectl::Write,
            ref other => panic!("the simulator does not know kubectl {other:?}"),
        };
        let credentials = if arguments.flags["--kubeconfig"].contains("kubelet") {
            Credentials::Kubelet
        } else {
            Credentials::Admin
        };
        Self::Kubectl(credentials, request)
    }
}

impl CertificateCommand {
    fn of_script(name: &str, arguments: &[&str]) -> Option<Self> {
        Some(match (name, arguments) {
            ("list-certificates", &[marker, _folder, ref files @ ..]) => Self::List {
                marker: marker.to_owned(),
                files: files.iter().map(ToString::to_string).collect(),
            },
            ("renew-certificates", _) => Self::Renew,
            ("restart-control-plane", _) => Self::RestartControlPlane,
            ("sign-kubelet", _) => Self::SignForKubelet,
            ("bootstrap-kubelet", &[token_file, _]) => Self::Bootstrap {
                token_file: token_file.to_owned(),
            },
            _ => return None,
        })
    }
}

impl Annotation {
    fn parse(word: &str) -> Self {
        match word.split_once('=') {
            Some(("muster/labels", digest)) => Self::Labels(digest.to_owned()),
            Some(("muster/cordoned", _)) => Self::ClaimCordon,
            Some((key, value)) if key.ends_with(".cattle.io/remove") => {
                Self::RemoveMember(value.to_owned())
            }
            None if word == "muster/cordoned-" => Self::ReleaseCordon,
            _ => panic!("the simulator does not know the annotation {word}"),
        }
    }
}
