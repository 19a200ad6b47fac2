//! The command line's grammar.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use clap::{Args, Parser, Subcommand, ValueEnum};
use muster_core::spec::{Override, Url};
use muster_proto::v1::Machine;
use muster_proto::{CoordinatorAddress, Digest, NodeName, OperatorName, PoolName};

use super::agent::AgentCommand;
use super::fabric::FabricCommand;
use super::kubeconfig::KubeconfigArgs;
use super::operating::{OperatingCommand, RolloutCommand};
use super::rotate::RotateCommand;
use super::spec::SpecCommand;
use crate::operators::Role;
use crate::user_data::Format;

pub const DEFAULT_SECRETS: &str = "muster.secrets";

/// Turns freshly booted machines into a Kubernetes cluster, with no SSH.
#[derive(Parser)]
#[command(
    name = "muster",
    version,
    after_help = "Exit codes: 0 done, 1 failed or timed out, 2 bad usage or spec."
)]
pub struct Cli {
    #[command(flatten)]
    pub global: Global,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct Global {
    /// Where the coordinator is; of several addresses, the first with an active one is used [default: where it last answered]
    #[arg(
        long,
        global = true,
        env = "MUSTER_COORDINATOR",
        value_name = "HOST[:PORT]",
        value_delimiter = ','
    )]
    pub coordinator: Vec<CoordinatorAddress>,
    /// The file that `muster init` wrote, or a teammate's credential
    #[arg(
        long,
        global = true,
        env = "MUSTER_SECRETS",
        value_name = "FILE",
        default_value = DEFAULT_SECRETS
    )]
    pub secrets: PathBuf,
    /// How to print the result
    #[arg(
        short,
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub output: Output,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Output {
    Text,
    /// For `status` and `certs`: every node and column, with no line cut
    Wide,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum StarterDistro {
    Kubeadm,
    Rke2,
    K3s,
    /// Prepare machines, and start no Kubernetes
    None,
}

#[derive(Subcommand)]
pub enum Command {
    /// Write a starter cluster.yaml and a new secrets file; overwrites neither
    Init {
        /// The Kubernetes distribution that the starter spec is for
        #[arg(long, value_enum, default_value_t = StarterDistro::Kubeadm)]
        distro: StarterDistro,
    },
    /// Validate a spec, offline
    Check(SpecArgs),
    /// Validate a spec, and print a digest that changes with it and with what it refers to
    Digest(SpecArgs),
    /// Print the spec's JSON Schema
    Schema,
    /// Print a pool's token, offline
    Token {
        /// The pool that the token admits machines to
        pool: PoolName,
        #[command(flatten)]
        scope: TokenScope,
    },
    /// Print the coordinator's TLS identity, as `serve --identity` takes it, offline
    Identity,
    /// Print the text that a pool's machines boot with, offline
    UserData(UserDataArgs),
    /// Run the coordinator
    Serve(ServeArgs),
    /// Show what applying a spec would change, restart, drain and reboot
    Plan(PlanArgs),
    /// Give the coordinator a spec, waiting for it to boot if need be
    Apply(ApplyArgs),
    /// Show the applied spec and earlier ones, or go back to one
    #[command(subcommand)]
    Spec(SpecCommand),
    /// Show the verdict, the pools, the problems and the nodes
    Status(StatusArgs),
    /// Say why a node is not ready, down to the root cause and its last output
    Explain {
        /// The node's name
        #[arg(value_parser = NodeName::ignoring_case)]
        node: NodeName,
    },
    /// Print what a node's steps have printed, also after it has died
    Logs {
        /// The node's name
        #[arg(value_parser = NodeName::ignoring_case)]
        node: NodeName,
        #[command(flatten)]
        following: HistoryArgs,
    },
    /// Print who did what, and what became of the nodes
    Events {
        /// Only those about this node
        #[arg(long, value_parser = NodeName::ignoring_case)]
        node: Option<NodeName>,
        #[command(flatten)]
        following: HistoryArgs,
    },
    /// Run a command once on some nodes, as root and with no shell
    Exec(ExecArgs),
    /// Write an archive for support, with status, events, facts and logs, and no secret
    Bundle {
        /// A new file, such as support.tar.gz
        file: PathBuf,
    },
    /// Serve a live, read-only page on this machine's loopback
    Ui {
        /// The port to listen on [default: any free one]
        #[arg(long, default_value_t = 0, hide_default_value = true)]
        port: u16,
    },
    /// Follow progress until every pool has its nodes ready
    Wait(WaitArgs),
    /// Print a kubeconfig for the external endpoint: the admin's, or a short-lived one for one person
    Kubeconfig(KubeconfigArgs),
    /// Show when the certificates of Kubernetes and etcd end, or renew them
    Certs {
        #[command(subcommand)]
        command: Option<CertsCommand>,
    },
    /// Act on nodes
    #[command(subcommand)]
    Node(NodeCommand),
    /// Follow or cancel the rollout
    #[command(subcommand)]
    Rollout(RolloutCommand),
    /// Upgrade the nodes' agents
    #[command(subcommand)]
    Agent(AgentCommand),
    /// Replace muster's own keys, in stages and with no new machines
    #[command(subcommand)]
    Rotate(RotateCommand),
    /// Test RDMA ports against each other, and show the results
    #[command(subcommand)]
    Fabric(FabricCommand),
    /// Give teammates credentials of their own
    #[command(subcommand)]
    Operator(OperatorCommand),
    /// Act on the whole cluster
    #[command(subcommand)]
    Cluster(ClusterCommand),
    /// Take, list and fetch snapshots of etcd, with the keys that a restore needs
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Save the coordinator's store while it serves, sealed with the cluster's secrets
    Backup {
        /// A new file, or - for standard output
        file: PathBuf,
    },
    /// Put a backup into a coordinator that has no spec; no node is touched until `apply`
    Restore(RestoreArgs),
    /// Run a coordinator and six agents on this machine, without root and without Kubernetes
    Demo {
        /// A new or empty folder for the nodes' files [default: a new temporary one]
        #[arg(long)]
        dir: Option<PathBuf>,
        /// Leave the fleet running, and serve its page, until Ctrl-C
        #[arg(long)]
        keep: bool,
    },
    /// Print a shell's completions
    Completions {
        /// The shell that they are for
        shell: clap_complete::Shell,
    },
    /// Write the man pages into a folder
    Man {
        /// The folder, which is made if it is missing
        dir: PathBuf,
    },
}

#[derive(Args)]
pub struct SpecArgs {
    /// The spec, or - for standard input
    #[arg(default_value = "cluster.yaml")]
    pub spec: PathBuf,
    /// Override one key; the value is YAML
    #[arg(long = "set", value_name = "KEY.KEY=VALUE")]
    pub overrides: Vec<Override>,
}

#[derive(Args)]
pub struct TokenScope {
    /// Must reach the pool's `token-generation`
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    pub generation: u32,
    /// A time (2030-01-31T12:00:00Z), or a span from now (24h), which gives new bytes each time
    #[arg(long, value_name = "WHEN", value_parser = expiry)]
    pub expires: Option<SystemTime>,
    /// Admit only a node of this name
    #[arg(long, value_name = "NAME", value_parser = NodeName::ignoring_case)]
    pub node: Option<NodeName>,
}

#[derive(Args)]
pub struct UserDataArgs {
    /// Leave it out for a machine that runs only the coordinator
    #[arg(required_unless_present = "serve")]
    pub pool: Option<PoolName>,
    /// The form of the text
    #[arg(long, default_value = "cloud-config")]
    pub format: Format,
    /// The node's name [default: the machine's hostname up to its first dot]
    #[arg(long, requires = "pool", value_parser = NodeName::ignoring_case)]
    pub name: Option<NodeName>,
    /// This machine also runs the coordinator, and its own agent reaches it over loopback
    #[arg(long)]
    pub serve: bool,
    /// Your own cloud-config or script; cloud-init gets both, and merges their lists
    #[arg(long, value_name = "FILE")]
    pub with: Option<PathBuf>,
    /// For an image without the programs: a folder that serves them and their SHA256SUMS
    #[arg(long, value_name = "URL", requires = "download_sha256")]
    pub download: Option<Url>,
    /// The checksum of that SHA256SUMS
    #[arg(long, value_name = "HEX", requires = "download")]
    pub download_sha256: Option<Digest>,
    #[command(flatten)]
    pub scope: TokenScope,
}

#[derive(Args)]
pub struct ServeArgs {
    /// An IP address and a port, such as 127.0.0.1:7443
    #[arg(long, value_name = "ADDR", default_value = "[::]:7443")]
    pub listen: SocketAddr,
    /// The folder for the store; with --database, only for release files, snapshots and the history
    #[arg(long, value_name = "DIR", default_value = "/var/lib/muster")]
    pub state: PathBuf,
    /// The TLS identity from `user-data --serve`, in place of the secrets file
    #[arg(long, value_name = "FILE")]
    pub identity: Option<PathBuf>,
    /// Share the store with standby coordinators, at postgres://USER@HOST/DATABASE
    #[arg(
        long,
        env = "MUSTER_DATABASE",
        hide_env_values = true,
        value_name = "URL"
    )]
    pub database: Option<String>,
    /// A file with the database's password; else MUSTER_DATABASE_PASSWORD or PGPASSWORD has it
    #[arg(
        long,
        env = "MUSTER_DATABASE_PASSWORD_FILE",
        value_name = "FILE",
        requires = "database"
    )]
    pub database_password_file: Option<PathBuf>,
    /// Serve Prometheus metrics at http://ADDR/metrics, and /health, to anyone who can reach that
    #[arg(long, env = "MUSTER_METRICS", value_name = "ADDR")]
    pub metrics: Option<SocketAddr>,
    /// How to write the log
    #[arg(
        long,
        env = "MUSTER_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text"
    )]
    pub log_format: LogFormat,
}

#[derive(Args)]
pub struct RestoreArgs {
    /// A file that `muster backup` wrote
    pub file: PathBuf,
    /// Also apply the backup's spec, which takes back harmless changes made since
    #[arg(long)]
    pub apply: bool,
    /// Also let the backup's teammates in, even those revoked since
    #[arg(long)]
    pub operators: bool,
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// Take a snapshot now, and wait until the coordinator has verified and stored it
    Save,
    /// List the snapshots on the coordinator's disk and in the bucket
    List(SnapshotSource),
    /// Verify a snapshot and copy it to a file, which stays sealed with the cluster's secrets
    Get {
        /// The snapshot's name, as `list` shows it
        name: String,
        /// A new file
        file: PathBuf,
        #[command(flatten)]
        source: SnapshotSource,
    },
}

#[derive(Args)]
pub struct SnapshotSource {
    /// Read the spec's bucket, with no coordinator; it needs the secrets file and the bucket's keys
    #[arg(long)]
    pub from_bucket: bool,
    /// The spec that names the bucket [default: cluster.yaml]
    #[arg(long, value_name = "FILE", requires = "from_bucket")]
    pub spec: Option<PathBuf>,
    /// Override one key of that spec; the value is YAML
    #[arg(long = "set", value_name = "KEY.KEY=VALUE", requires = "from_bucket")]
    pub overrides: Vec<Override>,
}

#[derive(Args)]
pub struct StatusArgs {
    /// Go on showing it as it changes
    #[arg(short, long)]
    pub watch: bool,
    /// Show this pool alone
    #[arg(long)]
    pub pool: Option<PoolName>,
}

#[derive(Args)]
pub struct HistoryArgs {
    /// Begin with the last N [default: all that is kept]
    #[arg(short = 'n', long, value_name = "N")]
    pub tail: Option<u32>,
    /// Go on printing what comes
    #[arg(short, long)]
    pub follow: bool,
}

#[derive(Args)]
pub struct ExecArgs {
    /// The nodes to run it on
    #[arg(value_name = "NODE", value_parser = NodeName::ignoring_case)]
    pub nodes: Vec<NodeName>,
    /// Run it on every node of this pool
    #[arg(long, conflicts_with = "nodes")]
    pub pool: Option<PoolName>,
    /// Run it on every node of the cluster
    #[arg(long, conflicts_with_all = ["nodes", "pool"])]
    pub all: bool,
    /// How many nodes may run it at once
    #[arg(long, value_name = "N", default_value_t = 32)]
    pub concurrency: u32,
    /// How long it may run on each node before it is killed, with its children
    #[arg(long, default_value = "5m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// The program and its arguments, after --
    #[arg(last = true, required = true)]
    pub command: Vec<String>,
}

#[derive(Subcommand)]
pub enum OperatorCommand {
    /// Write a credential for a teammate; it holds no CA key
    Add {
        /// The teammate's name, as events will show it
        name: OperatorName,
        /// What the teammate may do
        #[arg(long)]
        role: Role,
        /// The new file for the credential [default: NAME.operator]
        #[arg(long)]
        file: Option<PathBuf>,
    },
    /// End a teammate's credential, also for commands that are running
    Revoke {
        /// The teammate's name
        name: OperatorName,
    },
    /// Show the teammates
    List,
}

#[derive(Args)]
pub struct PlanArgs {
    #[command(flatten)]
    pub source: SpecArgs,
}

#[derive(Args)]
pub struct ApplyArgs {
    #[command(flatten)]
    pub source: SpecArgs,
    /// Found the cluster without waiting for every expected etcd node
    #[arg(long)]
    pub found: bool,
    /// Drain, restart and reboot running nodes where the spec takes that, without asking
    #[arg(long)]
    pub yes: bool,
    /// Refuse unless the applied spec still has this number, as `plan` printed it
    #[arg(long, value_name = "N")]
    pub generation: Option<u64>,
    /// How long to wait for the coordinator
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct WaitArgs {
    /// How long to wait before giving up
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
    /// Wait for this pool alone
    #[arg(long, conflicts_with = "machine")]
    pub pool: Option<PoolName>,
    /// Wait for exactly these machines. An instance id or DMI UUID tells one from its predecessor
    #[arg(long, value_name = "NAME|NAME=ID|=ID", value_delimiter = ',', value_parser = machine)]
    pub machine: Vec<Machine>,
    /// Remove the dead nodes that are none of those, except in pools with `remove-after`
    #[arg(long, requires = "machine")]
    pub prune: bool,
}

#[derive(Subcommand)]
pub enum CertsCommand {
    /// Renew the certificates now, also if they have expired; no pod is evicted
    Renew {
        /// Only these nodes [default: every member]
        #[arg(value_name = "NODE", value_parser = NodeName::ignoring_case)]
        nodes: Vec<NodeName>,
    },
    /// Give up the renewals that were asked for or are under way
    Cancel,
}

#[derive(Subcommand)]
pub enum NodeCommand {
    #[command(flatten)]
    Membership(MembershipCommand),
    #[command(flatten)]
    Operating(OperatingCommand),
}

#[derive(Subcommand)]
pub enum MembershipCommand {
    /// Admit a pending machine, let in a held node, or undo a removal
    ///
    /// A pending machine is admitted whatever its pool's limits. A node that is held after the
    /// store was lost is let in. A removal that has not been carried out yet is undone.
    Approve(NodeArgs),
    /// Drain and stop a node, take it out of etcd, Kubernetes and HAProxy, and revoke it
    Remove {
        #[command(flatten)]
        node: NodeArgs,
        /// Evict no pods first; and take a silent machine for dead
        #[arg(long)]
        no_drain: bool,
    },
    /// Try a failed step or task again, and write the node's managed files again
    Retry {
        /// The node's name
        #[arg(value_parser = NodeName::ignoring_case)]
        name: NodeName,
    },
    /// Delete a node's Kubernetes data, so that it joins afresh
    Reset {
        /// The node's name
        #[arg(value_parser = NodeName::ignoring_case)]
        name: NodeName,
        /// Also if it is a working member, which is drained and leaves first
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct NodeArgs {
    /// The node's name
    #[arg(value_parser = NodeName::ignoring_case)]
    pub name: NodeName,
    /// Picks one of several machines with this name
    #[arg(long)]
    pub address: Option<IpAddr>,
}

#[derive(Subcommand)]
pub enum ClusterCommand {
    /// Bring the cluster back from a snapshot, onto its servers or onto blank ones
    Restore(ClusterRestoreArgs),
    /// Make one surviving etcd member the cluster again, after the quorum was lost
    Recover(ClusterRecoverArgs),
    /// Give up a cluster whose servers are all lost, so that a new, empty one is founded
    Refound {
        /// Confirm that the old cluster's data is given up
        #[arg(long)]
        yes: bool,
    },
}

#[derive(Args)]
pub struct ClusterRestoreArgs {
    /// A name from `muster snapshot list`, or a file from `muster snapshot get`
    pub snapshot: String,
    /// The spec is read only if the coordinator is new.
    #[command(flatten)]
    pub source: SpecArgs,
    /// Confirm that every change since the snapshot is given up
    #[arg(long)]
    pub yes: bool,
    /// How long to wait for the coordinator
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

#[derive(Args)]
pub struct ClusterRecoverArgs {
    /// The etcd node whose data is kept; `muster status` names the one with the newest
    #[arg(long, value_name = "NODE")]
    pub from: NodeName,
    /// Confirm that every write which that node has not applied is given up
    #[arg(long)]
    pub yes: bool,
    /// How long to wait for the coordinator
    #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
    pub timeout: Duration,
}

fn machine(text: &str) -> Result<Machine, String> {
    let (name, id) = text.split_once('=').unwrap_or((text, ""));
    if name.is_empty() && !id.is_empty() {
        return Ok(Machine {
            name: String::new(),
            id: id.to_owned(),
        });
    }
    let name = NodeName::ignoring_case(name).map_err(|bad| bad.to_string())?;
    Ok(Machine {
        name: name.to_string(),
        id: id.to_owned(),
    })
}

fn expiry(text: &str) -> Result<SystemTime, &'static str> {
    let from_now = || SystemTime::now().checked_add(humantime::parse_duration(text).ok()?);
    humantime::parse_rfc3339_weak(text)
        .ok()
        .or_else(from_now)
        .ok_or("write a time in UTC, like 2030-01-31T12:00:00Z, or a span, like 24h")
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    fn undescribed(command: &clap::Command) -> Vec<String> {
        let lacks_help = |argument: &&clap::Arg| {
            argument
                .get_help()
                .is_none_or(|help| help.to_string().starts_with("[default"))
        };
        let own = command.get_arguments().filter(lacks_help);
        let own = own.map(|argument| format!("{} {}", command.get_name(), argument.get_id()));
        own.chain(command.get_subcommands().flat_map(undescribed))
            .collect()
    }

    #[test]
    fn every_argument_has_a_help_text() {
        assert_eq!(undescribed(&Cli::command()), [""; 0]);
    }
}
