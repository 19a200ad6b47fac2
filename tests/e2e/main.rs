//! The real programs on loopback, without root. Agents run under `--root` and start nothing.

#![allow(clippy::unwrap_used, reason = "a panic is the failure")]

mod admission;
mod agent_upgrade;
mod artifacts;
mod backups;
mod bundle;
mod commands;
mod configuration;
mod connections;
mod consent;
mod damage;
mod diagnosis;
mod encodings;
mod exec;
mod formats;
mod fuzz;
mod hardware;
mod host;
mod kubeconfigs;
mod layers;
mod limits;
mod machines;
mod node_scripts;
mod reference;
mod rotation;
mod scripts;
mod secrets;
mod snapshots;
mod sources;
mod spec_history;
mod teammates;
mod templates;
mod trust;
mod user_data;

/// Machines with no Kubernetes, for tests of enrolment alone.
fn bare_spec(pool: &str) -> String {
    format!(
        "version: 1\nname: test\nkubernetes: {{distro: none}}\npools:\n  nodes: {pool}\n  other: {{count: 0}}\n"
    )
}

fn mode(path: &std::path::Path) -> u32 {
    std::os::unix::fs::PermissionsExt::mode(&path.metadata().unwrap().permissions()) & 0o777
}
