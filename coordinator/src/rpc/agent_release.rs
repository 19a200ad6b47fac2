//! Reads a request to upgrade the agents.

use std::collections::BTreeMap;

use muster_core::model::AgentRelease;
use muster_proto::v1::UpgradeAgentsRequest;
use tonic::Status;

use super::invalid;
use crate::artifacts::Artifacts;

pub async fn parse(
    artifacts: &Artifacts,
    request: &UpgradeAgentsRequest,
) -> Result<AgentRelease, Status> {
    if request.programs.is_empty() {
        return Err(invalid("the request names no program"));
    }
    let mut programs = BTreeMap::new();
    for (architecture, sha256) in &request.programs {
        let digest = sha256.parse().map_err(invalid)?;
        if artifacts.missing(digest).await.is_some() {
            return Err(Status::failed_precondition(
                "the coordinator lacks one of the programs; run the command again",
            ));
        }
        programs.insert(architecture.clone(), digest);
    }
    let version = request.version.parse().map_err(invalid)?;
    Ok(AgentRelease { version, programs })
}
