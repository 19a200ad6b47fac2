//! What a task is for. A distro turns an intent into steps.

use std::time::Duration;

use muster_proto::{NodeName, PoolName, Secret, secret};
use serde::{Deserialize, Serialize};

use super::{Epoch, Marks, Renewal, Running, Snapshot, Time};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Intent {
    /// Begins the cluster, or goes on with a founding that was cut short.
    Found(Credential),
    /// Tells the founder's disk that its cluster is the one. Nobody joins before that.
    Confirm,
    /// `resume` goes on with a join that was cut short; `registered` says that its Node is Ready.
    Join {
        credential: Credential,
        resume: bool,
        registered: bool,
    },
    /// Moves an unconfirmed cluster's data out of the way.
    SetAside,
    /// Deletes a node's Kubernetes data, on an operator's word.
    Reset,
    Mint(Credential),
    /// Takes a dead node out of etcd and Kubernetes.
    Evict {
        node: NodeName,
        member: Option<u64>,
    },
    /// Has a member run with the settings on its disk. `leads` says that no server has the spec's version yet.
    Restart {
        from: Option<Running>,
        leads: bool,
    },
    /// Gives a member new certificates, and restarts the programs that use them.
    Renew(Renewal),
    /// Stops a leaving node's Kubernetes for good, and keeps its data.
    Stop,
    /// Takes a live server out of etcd.
    Dismiss {
        node: NodeName,
        member: u64,
    },
    Uncordon(Vec<NodeName>),
    /// Brings Nodes from the labels and taints `old` to `new`.
    Label {
        pool: PoolName,
        nodes: Vec<NodeName>,
        #[serde(default)]
        old: Marks,
        #[serde(default)]
        new: Marks,
    },
    /// Stops the Kubernetes of a server whose data is from before this epoch, and keeps that data.
    Supersede(Epoch),
    /// Makes a blank server the one member of a cluster with a snapshot's data. It also goes on
    /// with a try that was cut short.
    Restore {
        epoch: Epoch,
        snapshot: Box<Snapshot>,
        /// What is added to etcd's revision, so that it is above any that a client has seen.
        revision_bump: u64,
    },
    /// Makes a server the one member of its cluster, with the data that it has. The server may
    /// have been superseded, and an earlier try may have been cut short.
    Recover {
        epoch: Epoch,
        revision_bump: u64,
    },
    /// Brings a worker into this epoch, and leaves its pods alone. `registered` says that the
    /// cluster still has its Node.
    Reconnect {
        epoch: Epoch,
        registered: bool,
    },
}

impl Intent {
    /// For "X is ..." and "... failed".
    pub fn activity(&self) -> &'static str {
        match self {
            Self::Found(_) => "founding the cluster",
            Self::Confirm => "confirming the cluster",
            Self::Join { .. } => "joining the cluster",
            Self::SetAside => "setting an unconfirmed cluster's data aside",
            Self::Reset => "resetting",
            Self::Mint(_) => "making a join token",
            Self::Evict { .. } => "removing a dead node",
            Self::Restart { .. } => "restarting with its new settings",
            Self::Renew(_) => "renewing its certificates",
            Self::Stop => "stopping Kubernetes",
            Self::Dismiss { .. } => "taking a server out of etcd",
            Self::Uncordon(_) => "uncordoning nodes",
            Self::Label { .. } => "labelling nodes",
            Self::Supersede(_) => "stopping its part of the former cluster",
            Self::Restore { .. } => "restoring the cluster from a snapshot",
            Self::Recover { .. } => "becoming etcd's only member",
            Self::Reconnect { .. } => "reconnecting to the restored cluster",
        }
    }
}

/// A short-lived way into the cluster. The coordinator chooses it and a server registers it, so
/// it never has to be read from a command's output. Distros that join by password get an empty one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Credential {
    pub token_id: String,
    #[serde(with = "secret::exposed")]
    pub token_secret: Secret,
    /// Unlocks the control plane's keys. Empty if it is not meant for servers.
    #[serde(with = "secret::exposed")]
    certificate_key: Secret,
    minted: Time,
}

impl Credential {
    pub const LIFETIME: Duration = Duration::from_secs(30 * 60);
    /// Leaves a join that starts at the last moment all the time that it may take.
    pub const HANDED_OUT_FOR: Duration = Duration::from_secs(10 * 60);

    pub fn new(for_servers: bool, now: Time, random: &mut dyn FnMut(&mut [u8])) -> Self {
        const ALPHABET: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
        let mut bytes = [0; 6 + 16 + 32];
        random(&mut bytes);
        let word = |bytes: &[u8]| {
            bytes
                .iter()
                .map(|byte| char::from(ALPHABET[usize::from(byte % 32)]))
                .collect::<String>()
        };
        Self {
            token_id: word(&bytes[..6]),
            token_secret: Secret::new(word(&bytes[6..22])),
            certificate_key: Secret::new(if for_servers {
                hex::encode(&bytes[22..])
            } else {
                String::new()
            }),
            minted: now,
        }
    }

    pub fn certificate_key(&self) -> Option<&Secret> {
        Some(&self.certificate_key).filter(|key| !key.expose().is_empty())
    }

    pub fn for_workers(&self) -> Self {
        Self {
            certificate_key: Secret::default(),
            ..self.clone()
        }
    }

    pub fn is_usable(&self, now: Time) -> bool {
        self.minted.is_within(Self::HANDED_OUT_FOR, now)
    }

    pub fn secrets(&self) -> [&Secret; 2] {
        [&self.token_secret, &self.certificate_key]
    }
}

/// The long-lived passwords of distros that join by one, from the secrets file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct JoinSecrets {
    /// As good as cluster admin.
    #[serde(with = "secret::exposed")]
    pub server_token: Secret,
    #[serde(with = "secret::exposed")]
    pub agent_token: Secret,
}
