//! Why a node is not ready. Each reason names the cause and what happens, or should be done, next.

use std::net::IpAddr;

use muster_proto::{NodeName, PoolName};

use super::{CertificateTrouble, Diagnosis, FaultStanding, Untested};
use crate::spec::Role;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Reason {
    // Admission.
    #[error("the spec has no pool `{0}`; add it and run `muster apply`")]
    NoSuchPool(PoolName),
    #[error("its pool needs approval; run `muster node approve {0}`")]
    NeedsApproval(NodeName),
    #[error(
        "it calls from {from}, outside its pool's `allow-from`; widen that, or run `muster node approve {node}`"
    )]
    OutsideAllowed { node: NodeName, from: IpAddr },
    #[error(
        "its pool is full at {max}; raise `count` or `max`, remove a node, or run `muster node approve {node}`"
    )]
    PoolFull { node: NodeName, max: u32 },
    #[error("the name belongs to a node of pool `{0}`; give this machine another name")]
    NameInOtherPool(PoolName),
    #[error(
        "the name belongs to a live machine at {0}; rename one of the two, or shut that one down"
    )]
    NameInUse(String),
    #[error(
        "the name belongs to a silent machine at {at}; this one takes over once that is known to be dead. \
         If you know that it is, `muster node remove {node}` skips the wait"
    )]
    NameOfSilent { node: NodeName, at: String },

    #[error(
        "it had a place before the store was lost, but is not in the cluster and would not be admitted anew; \
         run `muster node approve {0}` or `muster node remove {0}`"
    )]
    NotAdopted(NodeName),
    #[error(
        "it has no valid token, and its certificate is from the CA that is being replaced; \
         if you know the machine, run `muster node approve {0}`"
    )]
    OutgoingCertificate(NodeName),
    #[error(
        "the store is new, and only a working server can tell whether this machine was removed; start the servers' agents. \
         If you know that it was not, `muster node approve` lets it in"
    )]
    Unvouched,
    #[error(
        "it was removed, but the cluster has not taken it out yet; `muster node approve {0}` undoes the removal"
    )]
    RemovalPending(NodeName),
    #[error("the machine has come back; `muster node remove {0}` takes it out all the same")]
    RemovedMachineIsBack(NodeName),
    #[error(
        "the node has had a later `apply` than the store knows of, so the store has gone back in time; \
         nothing is sent to the node until you apply the right spec again"
    )]
    StoreBehind,

    #[error(
        "its pool names nodes by FQDN, and it knows none of up to 63 characters; give its hostname a domain, or use `muster user-data --name`"
    )]
    NoFqdn,

    // The machine.
    #[error("its agent is not connected; check that the machine is up")]
    Offline(NodeName),
    #[error(
        "its agent has not been connected for over 15 minutes; check that the machine is up. \
         If it is gone for good, `muster node remove {0}` takes it out"
    )]
    LongOffline(NodeName),
    #[error("rebooting for {0}")]
    Rebooting(String),
    #[error(
        "its agent is not connected yet; the coordinator has only just started, and agents return within 15 s"
    )]
    NotBackYet,
    #[error(
        "its agent is too old for {0}; run `muster agent upgrade`, or put a newer muster-agent in the image"
    )]
    AgentTooOld(&'static str),
    #[error("its agent is being upgraded")]
    AgentUpgrading,
    #[error(
        "its agent is upgraded before anything else; `muster agent status` shows how far that is"
    )]
    AwaitsAgentUpgrade,
    #[error(
        "it has no address in `network.node-cidrs` (it has {0}); it goes on when that interface is up"
    )]
    NoAddressInRange(String),
    #[error("it has no address yet; it goes on when its network is up")]
    NoAddress,
    #[error(
        "the cluster needs an {0} address of it, and it has none to use; it goes on when it has"
    )]
    NoAddressOf(&'static str),
    #[error("{0}; the node goes on by itself when that changes")]
    Unfit(String),
    #[error("warning: {0}")]
    Warning(String),
    #[error("reading the machine's state")]
    Inspecting,
    #[error("the machine's state cannot be read: {0}; it goes on when that is mended")]
    Unreadable(String),

    #[error("{0} changed on the node; `muster plan` shows that, and `muster apply` puts it right")]
    Drifted(String),

    #[error("{0}")]
    Diagnosed(Diagnosis),
    #[error("{activity} cannot finish: {diagnosis}")]
    TaskHindered {
        activity: &'static str,
        diagnosis: Diagnosis,
    },

    // Plans and tasks.
    #[error(
        "{0} needs a pool's addresses, and the store is new; it goes on when no node has returned for 30 s"
    )]
    StillAdopting(String),
    #[error(
        "{what} needs the addresses of pool `{pool}`, which is short of its `count`; start its machines"
    )]
    PoolIncomplete { what: String, pool: PoolName },
    #[error(
        "{what} needs `{fact}`, which the machine does not know; it goes on when `muster-agent facts` shows that"
    )]
    NoFact { what: String, fact: String },
    #[error("{what} cannot be made: {fault}; correct the spec and run `muster apply`")]
    Template { what: String, fault: String },
    #[error(
        "its plan is too large, with {mebibytes} MiB where the limit is just under 16; {remedy}"
    )]
    PlanTooLarge {
        mebibytes: usize,
        remedy: &'static str,
    },
    #[error(
        "the cluster hook {hook} runs when this pool and {pools} are prepared; see their nodes"
    )]
    HookAwaits { hook: String, pools: String },
    #[error("running {0}")]
    Step(String),
    #[error("{0}")]
    StepWaits(String),
    #[error("{step} failed and is being tried again: {detail}")]
    StepRetried { step: String, detail: String },
    #[error("{what} failed: {detail}; mend the cause, then run `muster node retry {node}`")]
    Failed {
        node: NodeName,
        what: String,
        detail: String,
    },
    #[error("{activity}: {detail}")]
    Task {
        activity: &'static str,
        detail: String,
    },

    // Founding.
    #[error(
        "the API endpoint is the address of the `{0}` node, which has not enrolled; start that machine"
    )]
    NoEndpoint(Role),
    #[error(
        "founding needs {needed} etcd nodes connected and blank, and has {present}{missing}; \
         start the others, or run `muster apply --found` if no cluster exists"
    )]
    TooFewToFound {
        present: usize,
        needed: usize,
        missing: String,
    },
    #[error(
        "{0} belongs to an existing cluster, so none is founded; start that cluster's servers. \
         If they are lost, see `muster cluster recover`, `restore` and `refound`"
    )]
    ClusterExists(NodeName),
    #[error(
        "the restored backup had a cluster, so none is founded; start its servers. If they are lost, see `muster cluster restore` and `muster cluster refound`"
    )]
    ClusterInBackup,
    #[error(
        "a Kubernetes API already answers at {0}, so none is founded; start its servers' agents, or correct the endpoint"
    )]
    EndpointTaken(String),
    #[error("waiting for {node}: {}", why.summary())]
    Behind { node: NodeName, why: Box<Reason> },
    #[error(
        "the founder {0} has gone silent; another takes over in a minute if a majority of etcd nodes is connected"
    )]
    FounderSilent(NodeName),

    // Joining.
    #[error(
        "it holds another cluster's data (CA {ca}); run `muster node reset {node}` to delete it"
    )]
    Foreign { node: NodeName, ca: String },
    #[error(
        "no server is connected with this cluster's data; start them. If all are lost, `muster cluster restore` brings a snapshot back, and `muster cluster refound` begins anew"
    )]
    NoServers,
    #[error(
        "the API on {node} is not ready ({detail}); check its control-plane pods and that most etcd nodes are up"
    )]
    ApiDown { node: NodeName, detail: String },
    #[error("etcd on {node} is not healthy ({detail}); check that most etcd nodes are up")]
    EtcdDown { node: NodeName, detail: String },
    #[error(
        "etcd has lost its quorum, and {0} not connected; bring most of its members back. Removing a member cannot restore a quorum"
    )]
    QuorumLost(String),
    #[error(
        "etcd has lost its quorum, though all its machines are connected; check that etcd runs on them, and that they reach one another on port 2380"
    )]
    NoMemberIsHealthy,
    #[error(
        "the API on {node} does not take writes ({detail}); check etcd and any admission webhooks"
    )]
    WritesFail { node: NodeName, detail: String },
    #[error("waiting for {0} to try a write through the API")]
    WritesUnchecked(NodeName),
    #[error(
        "etcd has raised its NOSPACE alarm and refuses every write; run `etcdctl compact REVISION` with the revision from `etcdctl endpoint status -w json`, then `etcdctl defrag` on each member, then `etcdctl alarm disarm`"
    )]
    EtcdOutOfSpace,
    #[error(
        "etcd has raised its CORRUPT alarm, since its members' data differ; `etcdctl alarm list` names the member to replace, and `etcdctl alarm disarm` then ends the alarm"
    )]
    EtcdCorrupt,
    #[error("waiting for {node} to list the cluster's nodes ({detail})")]
    NotObserved { node: NodeName, detail: String },
    #[error("waiting for etcd's member list to be brought up to date")]
    MembersUnknown,
    #[error("servers join one at a time, and it is the turn of {0}")]
    TurnOf(String),
    #[error(
        "etcd member {0} is not known to be healthy; bring it and its agent back. If it is gone for good, `muster node remove {0}` takes it out"
    )]
    MemberUnhealthy(String),
    #[error("etcd has its {0} members already; raise the pool's `count`, or remove this node")]
    EtcdFull(u32),
    #[error(
        "the cluster still has a node with its name or address ({0}); that is removed once it is known to be dead"
    )]
    Predecessor(String),
    #[error(
        "the old Node {0} was deleted and is still there; if that lasts, look at its finalizers"
    )]
    Lingering(NodeName),
    #[error("waiting for {0} to be taken out of the cluster")]
    EvictionOf(NodeName),
    #[error("waiting for the cluster to forget the earlier node of this name")]
    EvictionOfNamesake,
    #[error("its removal waits, and `muster node approve {node}` can still undo it: {}", why.summary())]
    RemovalWaits { node: NodeName, why: Box<Reason> },
    #[error(
        "its etcd member leaves once its Node has gone; if it never had a Node, remove the member {0} with etcdctl, as docs/how-to/remove-an-etcd-member.md shows"
    )]
    MemberStays(String),
    #[error("taking it out now would cost etcd its quorum; bring the other members back first")]
    WouldLoseQuorum,
    #[error("waiting for a server, which is {0}")]
    Chore(&'static str),
    #[error("{activity} on {node} failed and is being tried again: {detail}")]
    ChoreFailed {
        node: NodeName,
        activity: &'static str,
        detail: String,
    },

    // Restores and recoveries.
    #[error(
        "{why}. Of the connected members, {node} has the newest data; if the others are gone for good, \
         `muster cluster recover --from {node}` makes it the cluster again"
    )]
    NewestSurvivor { why: Box<Reason>, node: NodeName },
    #[error(
        "the spec was applied for a restore, so no cluster is founded; run `muster cluster restore`, or `muster apply --found` for a new, empty cluster"
    )]
    AwaitsRestore,
    #[error("the restore needs a blank etcd node that has applied its plan; start one")]
    NoServerToRestore,
    #[error(
        "the cluster is being brought back on {0}; if that machine is lost, run `muster cluster restore` or `muster cluster recover` again"
    )]
    BeingRestoredOn(NodeName),
    #[error(
        "its HAProxy keeps the servers of a later restore or recovery than any that has reported; start one of those, or if they are lost, run `muster cluster restore` or `muster cluster recover`"
    )]
    BackendsOfLaterEpoch,
    #[error(
        "the cluster is brought back once {0} has stopped its part of the former one; if it cannot, shut that machine down"
    )]
    AwaitsStopOf(NodeName),
    #[error(
        "a restore or recovery on it was cut short, and this store does not know of it; run that command again"
    )]
    RestoreCutShort,
    #[error(
        "its data is from before the cluster was restored or recovered, so it is stopped and in none of muster's load balancers; \
         take it out of any other. `muster node reset {0}` deletes that data, and `muster node remove {0}` takes the machine out"
    )]
    Superseded(NodeName),

    // Rollouts.
    #[error("a change waits, since pool `{0}` is paused; unset its `rollout.paused`")]
    Paused(PoolName),
    #[error(
        "a change waits, since the rollout stopped at {0}; apply the earlier spec, or mend that node and run `muster node retry {0}`"
    )]
    RolloutHalted(NodeName),
    #[error("a change waits for its turn, after {0}")]
    AfterTurnOf(NodeName),
    #[error(
        "a change waits, since {0} is down and counts against the pool's `max-unavailable`; bring that back, or set the pool's `rollout.ignore-down`"
    )]
    PoolDegraded(NodeName),
    #[error("a change is about to begin")]
    Queued,
    #[error(
        "the server {0} does not run the spec's version and endpoint yet; this node follows once it does, or after the earlier spec is applied"
    )]
    ServerBehind(NodeName),
    #[error(
        "etcd cannot spare it while {0} is not known to be healthy; bring that back. If it is gone for good, `muster node remove {0}` takes it out"
    )]
    CannotSpare(String),
    #[error(
        "being drained: {0}; nothing is forced, so move a pod that blocks this, or change its disruption budget"
    )]
    Draining(String),
    #[error("waiting for {0} to take it out of its backends")]
    StillBackend(NodeName),
    #[error("it has been restarted, and is watched for a moment")]
    Settling,

    // Maintenance.
    #[error("it is in maintenance, and may be switched off; `muster node resume {0}` ends that")]
    Maintenance(NodeName),
    #[error(
        "it is in maintenance, and muster has not drained it; `muster node resume {0}` ends that"
    )]
    UndrainedMaintenance(NodeName),
    #[error(
        "{0} is in maintenance, so the cluster cannot count on it; `muster node resume {0}` ends that"
    )]
    OtherInMaintenance(NodeName),

    // Hardware.
    #[error("{faults}; {standing}")]
    HardwareFault {
        faults: String,
        standing: FaultStanding,
    },
    #[error("running the check {0}")]
    Checking(String),
    #[error("its ports are being tested against other nodes'")]
    FabricTestRuns,
    #[error("its ports are tested once the pool's other new nodes are prepared")]
    FabricTestGathers,
    #[error(
        "{ports}; it is tested again now and then against idle nodes, and `muster node resume {node}` lets it in as it is"
    )]
    FabricUnproven { node: NodeName, ports: String },
    #[error("{0}; its work is left alone")]
    FabricDoubtful(String),
    #[error("its ports are untested, since {0}")]
    FabricUntested(Untested),

    // Snapshots.
    #[error(
        "the upgrade waits for a snapshot ({0}); to upgrade without one, take `snapshots` out of the spec"
    )]
    SnapshotBeforeUpgrade(String),
    #[error(
        "its etcd member is removed after a snapshot ({0}), or without one after three failures or 15 minutes"
    )]
    SnapshotBeforeRemoval(String),

    // Certificates.
    #[error("{0}")]
    Certificates(CertificateTrouble),

    // Leaving.
    #[error("it is the last working {0} node; add another first")]
    LastOfRole(Role),
    #[error("its address is the cluster's endpoint; change `endpoint.internal` first")]
    IsEndpoint,
    #[error("servers go one at a time, and it is the turn of {0}; ask again after `muster wait`")]
    AnotherServerFirst(NodeName),

    // In the cluster.
    #[error("the add-on {name}: {detail}")]
    Addon { name: String, detail: String },
    #[error("it cannot read its own Node ({0}); check that it reaches that cluster's servers")]
    NodeUnread(String),
    #[error(
        "Kubernetes has no Node of this name; if that lasts, restart its kubelet, which registers one"
    )]
    NotRegistered,
    #[error(
        "Kubernetes says NotReady: {0}; a new cluster needs a network plugin, so list one under `addons`"
    )]
    NoNetworkPlugin(String),
    #[error(
        "Kubernetes says NotReady: {0}; if that lasts, check its kubelet and container runtime"
    )]
    NotReady(String),
    #[error(
        "Kubernetes no longer hears from its kubelet; check that it runs and can reach the endpoint"
    )]
    KubeletSilent,
    #[error(
        "the cluster's endpoint is {0}, which was its predecessor's address; give this machine that address"
    )]
    EndpointMoved(String),
    #[error("the API does not answer through it ({0}); it is ready once a server is")]
    NoBackend(String),

    // The floating address.
    #[error(
        "no load balancer holds the floating address {0}; if that lasts, look at the logs of keepalived and HAProxy"
    )]
    NoHolder(IpAddr),
    #[error(
        "{holders} each say that they hold the floating address {floating}; unless one has just gone down, let VRRP (IP protocol 112) pass between them"
    )]
    SeveralHolders { floating: IpAddr, holders: String },
    #[error(
        "its keepalived is not running, so it cannot hold the floating address; `muster node retry {0}` starts it"
    )]
    KeepalivedStopped(NodeName),
    #[error("waiting for {0}, which holds the floating address, to take it as a peer")]
    UnknownToHolder(NodeName),
    #[error(
        "no other load balancer is known to serve, so the floating address depends on it; bring another one up"
    )]
    LastBalancer,
    #[error(
        "waiting for another load balancer to hold the floating address; if that lasts, look at their keepalived, then run `muster node retry {0}`"
    )]
    HandingOver(NodeName),
    #[error(
        "load balancers go one at a time, and it is the turn of {0}; ask again after `muster wait`"
    )]
    AnotherBalancerFirst(NodeName),

    // Nothing more will happen.
    #[error("Kubernetes is not started, since the spec says `start: false`")]
    NotStarted,
    #[error("it is the founder, so start Kubernetes here first; the spec says `start: false`")]
    StartFirst,
    #[error("nothing more is asked of it")]
    NothingAsked,
    #[error("under --root files are written and nothing is started (steps skipped: {0})")]
    Sandboxed(usize),
    #[error("{0}; its running work is left alone")]
    Degraded(String),
    #[error(
        "a change to {0} is held, since it would disrupt a running node; `muster plan` shows it, and `muster apply --yes` rolls it out"
    )]
    Held(String),
    #[error(
        "a change to {0} is held, since muster cannot drain or restart this node; replace it, or see `rollout` in the docs"
    )]
    HeldForGood(String),
}

impl Reason {
    /// The reason of whoever waits for the node that has this one.
    pub(crate) fn behind(self, node: &NodeName) -> Self {
        Self::Behind {
            node: node.clone(),
            why: Box::new(self),
        }
    }
}
