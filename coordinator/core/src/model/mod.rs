//! What the planner knows and says: stored records, observations, intents and reasons.

mod inputs;
mod intent;
mod observed;
mod reason;
mod records;
mod time;

pub use inputs::{Content, Inputs, SecretValue, SourceFile};
pub use intent::{Credential, Intent, JoinSecrets};
pub use observed::{ClusterCa, EtcdMember, KubeNode, Kubelet, Membership, Observation, Probes};
pub use reason::Reason;
pub use records::{
    AddonRun, Applied, Change, Chore, ClusterHook, ClusterRecord, Eviction, Failure, NodeRecord,
    Retired, Seen, Stored, TaskRecord,
};
pub use time::Time;
