//! A reason in short: its kind, its gist, and the command that would help.

use muster_proto::NodeName;
use muster_proto::text::{excerpt, printable};

use super::{CertificateTrouble, Reason};

const GIST_CHARS: usize = 300;

/// The kinds of reason, by which problems are grouped and counted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cause {
    Admission,
    Store,
    Drift,
    Name,
    Offline,
    AgentVersion,
    Address,
    FloatingAddress,
    Machine,
    Warning,
    Working,
    OtherPool,
    Spec,
    StepWaits,
    StepFailed,
    Founding,
    Api,
    ForeignData,
    Etcd,
    Queue,
    Predecessor,
    Rollout,
    Held,
    Drain,
    Certificates,
    Snapshot,
    AddOn,
    NetworkPlugin,
    Kubelet,
    NotStarted,
    NeverCalled,
    Restore,
    Superseded,
    Network,
    Service,
    Disk,
    Clock,
    ControlPlanePod,
    Maintenance,
    Hardware,
    Fabric,
}

impl Cause {
    /// Scripts and alerts rely on these words: add to them, and change none.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Admission => "admission",
            Self::Store => "store",
            Self::Drift => "drift",
            Self::Name => "name",
            Self::Offline => "offline",
            Self::AgentVersion => "agent-version",
            Self::Address => "address",
            Self::FloatingAddress => "floating-address",
            Self::Machine => "machine",
            Self::Warning => "warning",
            Self::Working => "working",
            Self::OtherPool => "other-pool",
            Self::Spec => "spec",
            Self::StepWaits => "step-waits",
            Self::StepFailed => "step-failed",
            Self::Founding => "founding",
            Self::Api => "api",
            Self::ForeignData => "foreign-data",
            Self::Etcd => "etcd",
            Self::Queue => "queue",
            Self::Predecessor => "predecessor",
            Self::Rollout => "rollout",
            Self::Held => "held",
            Self::Drain => "drain",
            Self::Certificates => "certificates",
            Self::Snapshot => "snapshot",
            Self::AddOn => "add-on",
            Self::NetworkPlugin => "network-plugin",
            Self::Kubelet => "kubelet",
            Self::NotStarted => "not-started",
            Self::NeverCalled => "never-called",
            Self::Restore => "restore",
            Self::Superseded => "superseded",
            Self::Network => "network",
            Self::Service => "service",
            Self::Disk => "disk",
            Self::Clock => "clock",
            Self::ControlPlanePod => "control-plane-pod",
            Self::Maintenance => "maintenance",
            Self::Hardware => "hardware",
            Self::Fabric => "fabric",
        }
    }
}

impl Reason {
    /// The word for this kind of reason, which scripts and alerts can rely on.
    pub fn cause(&self) -> &'static str {
        self.kind().as_str()
    }

    pub(crate) fn kind(&self) -> Cause {
        use Reason::*;
        match self {
            NoSuchPool(_)
            | NeedsApproval(_)
            | OutsideAllowed { .. }
            | PoolFull { .. }
            | NotAdopted(_)
            | OutgoingCertificate(_)
            | Unvouched
            | RemovalPending(_)
            | RemovedMachineIsBack(_) => Cause::Admission,
            StoreBehind => Cause::Store,
            Drifted(_) => Cause::Drift,
            Diagnosed(diagnosis) | TaskHindered { diagnosis, .. } => diagnosis.kind(),
            Maintenance(_) | UndrainedMaintenance(_) => Cause::Maintenance,
            HardwareFault { .. } => Cause::Hardware,
            Checking(_) | FabricTestRuns | FabricTestGathers => Cause::Working,
            FabricUnproven { .. } | FabricDoubtful(_) | FabricUntested(_) => Cause::Fabric,
            OtherInMaintenance(_) => Cause::Rollout,
            NameInOtherPool(_) | NameInUse(_) | NameOfSilent { .. } | NoFqdn => Cause::Name,
            Offline(_) | LongOffline(_) | NotBackYet => Cause::Offline,
            AgentUpgrading | AwaitsAgentUpgrade => Cause::Working,
            AgentTooOld(_) => Cause::AgentVersion,
            NoAddressInRange(_) | NoAddress | NoAddressOf(_) | EndpointMoved(_) | IsEndpoint => {
                Cause::Address
            }
            Unfit(_) | Degraded(_) | NoFact { .. } | Unreadable(_) => Cause::Machine,
            NoHolder(_) | SeveralHolders { .. } | KeepalivedStopped(_) | UnknownToHolder(_) => {
                Cause::FloatingAddress
            }
            LastBalancer | HandingOver(_) => Cause::Rollout,
            AnotherBalancerFirst(_) => Cause::Queue,
            Warning(_) => Cause::Warning,
            Inspecting | Step(_) | Task { .. } | Settling | Rebooting(_) => Cause::Working,
            PoolIncomplete { .. } | StillAdopting(_) | HookAwaits { .. } => Cause::OtherPool,
            Template { .. } | PlanTooLarge { .. } => Cause::Spec,
            StepWaits(_) => Cause::StepWaits,
            StepRetried { .. } | Failed { .. } | ChoreFailed { .. } => Cause::StepFailed,
            NoEndpoint(_)
            | TooFewToFound { .. }
            | ClusterExists(_)
            | ClusterInBackup
            | EndpointTaken(_)
            | FounderSilent(_) => Cause::Founding,
            Behind { .. }
            | NoServers
            | ApiDown { .. }
            | WritesFail { .. }
            | WritesUnchecked(_)
            | NotObserved { .. }
            | NoBackend(_)
            | NodeUnread(_) => Cause::Api,
            Foreign { .. } => Cause::ForeignData,
            EtcdDown { .. }
            | QuorumLost(_)
            | NoMemberIsHealthy
            | EtcdOutOfSpace
            | EtcdCorrupt
            | MembersUnknown
            | MemberUnhealthy(_)
            | EtcdFull(_)
            | MemberStays(_)
            | WouldLoseQuorum
            | LastOfRole(_)
            | CannotSpare(_) => Cause::Etcd,
            TurnOf(_) | AnotherServerFirst(_) | Chore(_) => Cause::Queue,
            Predecessor(_) | Lingering(_) | EvictionOf(_) | EvictionOfNamesake => {
                Cause::Predecessor
            }
            RemovalWaits { why, .. } | NewestSurvivor { why, .. } => why.kind(),
            AwaitsRestore | NoServerToRestore | BeingRestoredOn(_) | AwaitsStopOf(_)
            | RestoreCutShort | BackendsOfLaterEpoch => Cause::Restore,
            Superseded(_) => Cause::Superseded,
            Paused(_) | RolloutHalted(_) | AfterTurnOf(_) | Queued | ServerBehind(_)
            | StillBackend(_) | PoolDegraded(_) => Cause::Rollout,
            Held(_) | HeldForGood(_) => Cause::Held,
            Draining(_) => Cause::Drain,
            Certificates(_) => Cause::Certificates,
            SnapshotBeforeUpgrade(_) | SnapshotBeforeRemoval(_) => Cause::Snapshot,
            Addon { .. } => Cause::AddOn,
            NoNetworkPlugin(_) => Cause::NetworkPlugin,
            NotRegistered | NotReady(_) | KubeletSilent => Cause::Kubelet,
            NotStarted | StartFirst | NothingAsked | Sandboxed(_) => Cause::NotStarted,
        }
    }

    /// One line, with the most telling line of a failure's output in place of all.
    pub fn summary(&self) -> String {
        match self {
            Self::Failed { what, detail, .. } => Self::summary_of_failure(what, detail),
            Self::StepRetried { step, detail } => {
                format!("{step} failed and is being tried again: {}", gist(detail))
            }
            Self::ChoreFailed {
                node,
                activity,
                detail,
            } => {
                format!(
                    "{activity} on {node} failed and is being tried again: {}",
                    gist(detail)
                )
            }
            Self::Certificates(CertificateTrouble::GivenUp { detail, .. }) => {
                format!(
                    "the renewal of its certificates was given up: {}",
                    gist(detail)
                )
            }
            other => excerpt(&printable(&other.to_string()), GIST_CHARS * 2),
        }
    }

    pub(crate) fn summary_of_failure(what: &str, detail: &str) -> String {
        format!("{what} failed: {}", gist(detail))
    }

    /// Never taken from the text, which a node can write. `own` is the node that has this reason.
    ///
    /// No command may make things worse if a silent machine comes back. So removing a node, founding
    /// without all etcd nodes and giving up a cluster are never suggested.
    pub fn command(&self, own: &NodeName) -> Option<String> {
        use Reason::*;
        Some(match self {
            NeedsApproval(node)
            | OutsideAllowed { node, .. }
            | PoolFull { node, .. }
            | OutgoingCertificate(node)
            | NotAdopted(node) => format!("muster node approve {node}"),
            RemovalPending(node) => format!("muster node approve {node}  # undoes its removal"),
            Drifted(_) => format!("muster node retry {own}  # writes its files again"),
            KeepalivedStopped(node) => format!("muster node retry {node}  # starts keepalived"),
            Failed { node, .. } | RolloutHalted(node) => {
                format!("muster node retry {node}  # once the cause is mended")
            }
            Foreign { node, .. } => format!("muster node reset {node}  # deletes that data"),
            NoSuchPool(_) | Template { .. } | NoNetworkPlugin(_) | Paused(_) => {
                "muster apply  # with the spec corrected".to_owned()
            }
            FabricUnproven { .. } | FabricDoubtful(_) => "muster fabric report".to_owned(),
            FabricUntested(_) => format!("muster fabric test {own}"),
            Held(_) | StoreBehind => "muster plan".to_owned(),
            Step(_) | StepWaits(_) | StepRetried { .. } | Task { .. } => {
                format!("muster logs {own} -f")
            }
            ChoreFailed { node, .. } => format!("muster logs {node} -f"),
            NotRegistered => format!("muster node restart {own}  # if that lasts"),
            Diagnosed(diagnosis) | TaskHindered { diagnosis, .. } => return diagnosis.command(own),
            Certificates(trouble) => return trouble.command(),
            Behind { node, why } => return why.command(node),
            _ => return None,
        })
    }
}

/// An error, and of the output that follows it the first line that complains, or else the last.
fn gist(detail: &str) -> String {
    const COMPLAINTS: [&str; 8] = [
        "error",
        "fatal",
        "failed",
        "cannot",
        "unable",
        "denied",
        "not found",
        "no such",
    ];
    let detail = printable(detail);
    let mut lines = detail.split(" | ");
    let (error, output) = (lines.next().unwrap_or_default(), Vec::from_iter(lines));
    let complains = |line: &&&str| {
        let line = line.to_lowercase();
        COMPLAINTS.iter().any(|word| line.contains(word))
            && !line.ends_with(':')
            && !line.contains("warn")
    };
    let error = excerpt(error, GIST_CHARS);
    match output.iter().find(complains).or(output.last()) {
        Some(line) => format!("{error}: {}", excerpt(line, GIST_CHARS)),
        None => error,
    }
}

#[cfg(test)]
mod tests {
    use super::gist;

    #[test]
    fn the_gist_of_a_failure_is_its_first_complaint_or_its_last_line() {
        let kubeadm = "ended\n[WARNING Swap]: failed to look\nSome fatal errors occurred:\n[ERROR Port-6443]: in use\nTo see more, use --v=5";
        assert_eq!(gist(kubeadm), "ended: [ERROR Port-6443]: in use");
        assert_eq!(gist("ended\none\ntwo"), "ended: two");
        assert_eq!(gist("ended"), "ended");
    }
}
