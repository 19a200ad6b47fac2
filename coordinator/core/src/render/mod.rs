//! Turns the spec and a node's facts into steps and file contents.

pub mod addons;
pub(crate) mod agent;
pub mod artifacts;
pub mod cache;
mod clashes;
mod derived;
pub mod diff;
pub mod fabric;
pub mod file_set;
pub mod files;
mod filters;
pub(crate) mod fingerprint;
pub mod haproxy;
pub mod hooks;
pub(crate) mod keepalived;
pub mod kubeconfig;
pub(crate) mod layout;
pub(crate) mod local_balancer;
mod nesting;
pub mod packages;
mod parsed;
pub mod probe;
pub mod proxy;
pub mod rehearsal;
pub mod runtime;
pub mod settings;
pub mod step;
pub mod system;
pub mod templates;
mod variables;

/// The Kubernetes API's port, on servers and load balancers alike.
pub const API_PORT: u16 = 6443;

/// Fills in a template file that reads like its output: a line with only a tag leaves no trace.
pub fn template(source: &str, values: &serde_json::Value) -> Result<String, minijinja::Error> {
    let templates = parsed::environment()?;
    nesting::with_room_for(source, || {
        templates.render_str(source, minijinja::value::Serde(values))
    })
}
