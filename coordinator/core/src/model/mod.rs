//! What the planner knows and says: stored records, observations, intents and reasons.

mod cause;
mod certificate;
mod diagnosis;
mod epoch;
mod fabric;
mod fleet_agent;
mod hardware;
mod inputs;
mod intent;
mod observed;
mod packs;
mod person;
mod reason;
mod records;
mod restoration;
mod revision;
mod rollout;
mod snapshot;
mod spec_history;
mod stamp;
mod time;
mod trust;

pub(crate) use cause::Cause;
pub(crate) use certificate::NodeCertificates;
pub use certificate::{
    Certificate, CertificateKind, CertificateTrouble, PastRenewal, Renewal, RenewalMethod,
    RenewalRecord,
};
pub use diagnosis::{Diagnosis, Init, Witnesses};
pub(crate) use epoch::DiskEpoch;
pub use epoch::Epoch;
pub(crate) use fabric::Throughput;
pub use fabric::{FabricRecord, Measurement, PortResult, PortVerdict, TestRequest, Untested};
pub use fleet_agent::{AgentRelease, FleetAgent, NodeUpgrade, UpgradeFailure, UpgradeGroup};
pub(crate) use hardware::describe_faults;
pub use hardware::{
    FaultKind, FaultStanding, HardwareCondition, HardwareFault, HealthRecord, Location,
    LogPosition, Response,
};
pub use inputs::{Content, Inputs, Pushed, SecretValue, SourceFile};
pub use intent::{Credential, Intent, JoinSecrets};
pub use observed::{
    ClusterCa, Cordon, EtcdMember, KubeNode, Kubelet, Membership, Observation, Probes,
};
pub(crate) use packs::{CANAL, is_canal_config};
pub use packs::{PackIndex, PackedFile, Packs};
pub use person::{BadPerson, Person, SigningRequest};
pub use reason::Reason;
pub use records::{
    AddonRun, Adoption, Applied, Change, Cleanup, ClusterHook, ClusterJob, ClusterRecord, Failure,
    LaterFields, NodeRecord, PendingRemoval, Revocation, RevokedKey, Seen, Stored, TaskRecord,
};
pub use restoration::{Restoration, RestorationStage};
pub use revision::Revision;
pub use rollout::{Marks, Operation, Purpose, Request, RolloutStage, RolloutStep, Running};
pub use snapshot::{Snapshot, SnapshotFile, SnapshotOccasion};
pub use spec_history::{Provenance, RecalledSpec, SpecHistory};
pub use stamp::Stamp;
pub use time::Time;
pub use trust::TrustRecord;

#[deprecated(note = "use `ClusterJob`")]
pub type Chore = ClusterJob;
#[deprecated(note = "use `Cleanup`")]
pub type Eviction = Cleanup;
#[deprecated(note = "use `RevokedKey`")]
pub type Retired = RevokedKey;
#[deprecated(note = "use `RolloutStep`")]
pub type Turn = RolloutStep;
#[deprecated(note = "use `RolloutStage`")]
pub type TurnStage = RolloutStage;
