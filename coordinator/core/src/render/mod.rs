//! Turns the spec and a node's facts into steps and file contents.

pub mod addons;
pub(crate) mod agent;
pub mod artifacts;
mod clashes;
mod derived;
pub mod diff;
pub mod fabric;
pub mod files;
mod filters;
pub(crate) mod fingerprint;
pub mod haproxy;
pub mod hooks;
pub(crate) mod keepalived;
pub mod kubeconfig;
pub(crate) mod local_balancer;
mod nesting;
pub mod packages;
pub mod probe;
pub mod proxy;
pub mod rehearsal;
pub mod runtime;
pub mod settings;
pub mod step;
pub mod system;
pub mod templates;

/// The Kubernetes API's port, on servers and load balancers alike.
pub const API_PORT: u16 = 6443;

/// Fills in a template file that reads like its output: a line with only a tag leaves no trace.
pub fn template(source: &str, values: &serde_json::Value) -> Result<String, minijinja::Error> {
    let mut templates = minijinja::Environment::new();
    filters::add_to(&mut templates);
    // Room for some hundred instructions for each node of a large fleet.
    templates.set_fuel(Some(5_000_000));
    templates.set_undefined_behavior(minijinja::UndefinedBehavior::Strict);
    templates.set_syntax(
        minijinja::syntax::SyntaxConfig::builder()
            .trim_blocks(true)
            .keep_trailing_newline(true)
            .build()?,
    );
    nesting::with_room_for(source, || {
        templates.render_str(source, minijinja::value::Serde(values))
    })
}
