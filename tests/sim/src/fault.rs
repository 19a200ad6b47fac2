//! What can happen in a random history: accidents, and what an operator does meanwhile.

/// Those that name a machine strike one that is drawn at random.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The machine is turned on, and can reach the coordinator again.
    MendMachine,
    CrashAgent,
    CutPower,
    /// The machine cannot reach the coordinator.
    CutOff,
    DropConnection,
    /// The machine is destroyed, and a blank one takes its name.
    RebuildMachine,
    /// A worker begins to send another machine's reports as its own, or stops doing so.
    ToggleLying,
    /// Some of the files that the machine's plan has written are deleted.
    DeleteFiles,

    StopCoordinator,
    /// The coordinator is started, or restarted if it runs.
    StartCoordinator,
    /// The coordinator restarts with its clock moved forward or back.
    JumpClock,
    LoseStore,
    TakeBackup,
    RestoreBackup,
    /// Writes to the cluster begin to fail, or succeed again.
    ChangeWrites,

    FollowAdvice,
    ApplySameSpec,
    /// A change that restarts nothing.
    ChangeLabels,
    /// A change that restarts every kubelet.
    ChangeSettings,
    Upgrade,
    /// `muster apply --yes`.
    Consent,
    /// `muster certs renew`.
    RenewCertificates,
    /// The spec goes from manual renewals to automatic ones, or back.
    ToggleAutomaticRenewal,
    RebootNode,
    RestartNode,
    /// `muster node drain`, or `muster node resume` for a node that is in maintenance.
    ToggleMaintenance,
    RemoveNode,
    ResetNode,
    /// The operator repeats a removal or reset that was forgotten, or replaces a removed machine.
    FollowUpDeparture,

    SaveSnapshot,
    /// The machine begins to fail at saving snapshots, or stops doing so.
    ToggleSnapshotFailure,
    RestoreCluster,
    /// All servers are destroyed, and the operator restores the cluster.
    DestroyServers,
    /// All servers but one lose their power, and the operator recovers the cluster from that one.
    LoseQuorum,

    /// A rotation of the CA begins, or goes one stage on.
    AdvanceRotation,
    ReverseRotation,
    /// The machine gets an agent that can follow a rotation.
    ReplaceAgent,
    /// A machine that is locked out gets new user-data.
    LetBackIn,
}

/// Which faults a history meets.
#[derive(Clone, Copy, PartialEq)]
pub enum Severity {
    /// The cluster always keeps enough disks for a quorum, and has no snapshots.
    Ordinary,
    /// There are also snapshots, and losses that only a restore or a recovery makes good.
    Disastrous,
    /// Beside the ordinary faults, the CA is rotated, and some agents are too old to follow.
    Rotating,
}

/// How often each fault is drawn, relative to the others.
const WEIGHTS: [(Fault, u32); 29] = [
    (Fault::MendMachine, 5),
    (Fault::CrashAgent, 2),
    (Fault::CutPower, 1),
    (Fault::CutOff, 1),
    (Fault::DropConnection, 1),
    (Fault::RebuildMachine, 1),
    (Fault::ToggleLying, 1),
    (Fault::DeleteFiles, 1),
    (Fault::StopCoordinator, 1),
    (Fault::StartCoordinator, 2),
    (Fault::JumpClock, 1),
    (Fault::LoseStore, 1),
    (Fault::TakeBackup, 1),
    (Fault::RestoreBackup, 1),
    (Fault::ChangeWrites, 1),
    (Fault::FollowAdvice, 2),
    (Fault::ApplySameSpec, 1),
    (Fault::ChangeLabels, 1),
    (Fault::ChangeSettings, 1),
    (Fault::Upgrade, 1),
    (Fault::Consent, 1),
    (Fault::RenewCertificates, 1),
    (Fault::ToggleAutomaticRenewal, 1),
    (Fault::RebootNode, 1),
    (Fault::RestartNode, 1),
    (Fault::ToggleMaintenance, 1),
    (Fault::RemoveNode, 1),
    (Fault::ResetNode, 1),
    (Fault::FollowUpDeparture, 1),
];

const WEIGHTS_OF_DISASTERS: [(Fault, u32); 5] = [
    (Fault::SaveSnapshot, 2),
    (Fault::ToggleSnapshotFailure, 1),
    (Fault::RestoreCluster, 2),
    (Fault::DestroyServers, 1),
    (Fault::LoseQuorum, 3),
];

const WEIGHTS_OF_ROTATIONS: [(Fault, u32); 4] = [
    (Fault::AdvanceRotation, 16),
    (Fault::ReverseRotation, 5),
    (Fault::ReplaceAgent, 2),
    (Fault::LetBackIn, 3),
];

impl Fault {
    pub fn draw(severity: Severity, rng: &mut fastrand::Rng) -> Self {
        let copies = |(fault, weight): (Self, u32)| (0..weight).map(move |_| fault);
        let mut weights = WEIGHTS.to_vec();
        match severity {
            Severity::Ordinary => {}
            Severity::Disastrous => weights.extend(WEIGHTS_OF_DISASTERS),
            Severity::Rotating => weights.extend(WEIGHTS_OF_ROTATIONS),
        }
        rng.choice(Vec::from_iter(weights.into_iter().flat_map(copies)))
            .unwrap()
    }
}
