//! The text that a machine boots with. It never holds the spec, and equal inputs give equal bytes,
//! because some clouds replace a machine whose user-data has changed.

use muster_core::render::settings::yaml;
use muster_proto::{CoordinatorAddress, NodeName, PoolToken, Secret};
use serde_json::json;

const SHELL_TEMPLATE: &str = include_str!("../templates/user-data.sh");

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    CloudConfig,
    /// For a startup-script field
    Shell,
}

pub struct Agent {
    pub token: PoolToken,
    pub coordinator: Vec<CoordinatorAddress>,
    pub name: Option<NodeName>,
}

/// `identity` makes the machine run the coordinator.
pub fn render(
    format: Format,
    agent: Option<&Agent>,
    identity: Option<&Secret>,
) -> anyhow::Result<Secret> {
    let mut files = Vec::new();
    let mut file = |name: &str, content: String| {
        files.push(json!({"path": format!("/etc/muster/{name}"), "permissions": "0600", "content": content}))
    };
    // Without --no-block, a unit that is ordered after cloud-init would deadlock with it.
    let mut start = vec!["systemctl", "enable", "--now", "--no-block"];
    if let Some(identity) = identity {
        file("coordinator.pem", identity.expose().to_owned());
        start.push("muster-coordinator.service");
    }
    if let Some(agent) = agent {
        // The token first: an agent that is baked in goes ahead as soon as it has its config.
        file("token", format!("{}\n", agent.token.to_secret().expose()));
        let mut config = serde_json::Map::new();
        config.insert("coordinator".into(), json!(agent.coordinator));
        config.extend(agent.name.as_ref().map(|name| ("name".into(), json!(name))));
        file("agent.yaml", yaml(&config.into()));
        start.push("muster-agent.service");
    }
    Ok(Secret::new(match format {
        Format::CloudConfig => format!(
            "#cloud-config\n{}",
            serde_saphyr::to_string(&json!({"write_files": files, "runcmd": [start]}))?
        ),
        Format::Shell => {
            muster_core::render::template(SHELL_TEMPLATE, &json!({"files": files, "start": start}))?
        }
    }))
}
