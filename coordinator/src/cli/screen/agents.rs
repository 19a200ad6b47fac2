//! How far the nodes are with the fleet's agent.

use muster_proto::v1::{AgentUpgradeStatus, Phase};

use super::{Screen, coloured, dim, plain};

const NAMES_SHOWN: usize = 3;

pub fn summary(upgrade: &AgentUpgradeStatus) -> String {
    let AgentUpgradeStatus {
        version,
        current,
        upgrading,
        waiting,
        offline,
        kept,
        ..
    } = upgrade;
    let all = *current as usize + waiting.len() + upgrading.len() + offline.len() + kept.len();
    let mut line = format!("agent {version} on {current} of {all} nodes");
    let named = |nodes: &[String]| match nodes.len() {
        ..=NAMES_SHOWN => nodes.join(", "),
        count => format!("{} and {} more", nodes[0], count - 1),
    };
    if !upgrading.is_empty() {
        line += &format!("; upgrading {}", named(upgrading));
    } else if !waiting.is_empty() && upgrade.failed_node.is_empty() {
        line += &format!("; waiting until one of these is idle: {}", named(waiting));
    }
    line
}

/// The lines for `muster status`.
pub(super) fn show(screen: &mut Screen, upgrade: &AgentUpgradeStatus) {
    screen.paragraph(0, dim(summary(upgrade)));
    if !upgrade.failed_node.is_empty() {
        let line = format!(
            "the agents' upgrade has halted at {0}: {1}. `muster agent upgrade` tries again, and with `--skip {0}` goes on without it",
            upgrade.failed_node, upgrade.failure
        );
        screen.paragraph(0, coloured(line, Phase::Failed));
    }
}

pub fn render(mut screen: Screen, upgrade: &AgentUpgradeStatus) -> String {
    if upgrade.version.is_empty() {
        let text = "No agent is chosen for the fleet, so each node runs the one that it has. `muster status --all` shows their versions.";
        screen.paragraph(0, plain(text));
        return screen.finish();
    }
    show(&mut screen, upgrade);
    for node in &upgrade.offline {
        screen.paragraph(
            0,
            plain(format!(
                "{node} is offline, and is looked at when it returns"
            )),
        );
    }
    for kept in &upgrade.kept {
        screen.paragraph(
            0,
            plain(format!("{} keeps its agent: {}", kept.node, kept.reason)),
        );
    }
    screen.finish()
}
