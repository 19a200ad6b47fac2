//! `muster explain`: why one node is not ready, and which logs can tell more.

use muster_proto::NodeName;
use muster_proto::v1::{Explanation, LogOptions};

use super::chain::Chain;
use super::rows;
use crate::model::Time;
use crate::planner::assignment::target;
use crate::planner::{Planner, diagnosis};
use crate::spec::Role;

/// The kinds of step that have output of their own. A step's name begins with its kind.
const STEPS_WITH_OUTPUT: [&str; 2] = ["hook", "fetch"];

impl Planner {
    /// Leaves out the output and the logs, which the planner does not have. Returns `None` if no
    /// machine has this name.
    pub fn explain(&self, name: &NodeName, now: Time) -> Option<Explanation> {
        let cx = self.context();
        let enrolled = cx.node(name).map(|node| rows::of_node(cx, node, now));
        let others = rows::of_unenrolled(cx, now).filter(|row| row.name == name);
        let mut rows = enrolled.into_iter().chain(others);
        let row = rows.next()?;
        let chain = Chain::of(cx, &row, now);
        Some(Explanation {
            node: Some(row.status),
            chain: chain.clauses(),
            root: chain.root.to_string(),
            command: chain.command.unwrap_or_default(),
            namesakes: rows.map(|row| row.status).collect(),
            ..Explanation::default()
        })
    }

    /// The services whose logs can tell why this node is not ready.
    pub fn services_of(&self, name: &NodeName) -> Vec<&'static str> {
        let cx = self.context();
        let mut services = Vec::new();
        let Some(node) = cx.node(name) else {
            return services;
        };
        // Those logs would only push the step's own output off the screen.
        let step = node
            .activity
            .as_ref()
            .and_then(|(activity, _)| activity.step.split_once(':'));
        if step.is_some_and(|(kind, _)| STEPS_WITH_OUTPUT.contains(&kind)) {
            return services;
        }
        if node.pool.is_in_cluster() {
            services.extend(cx.config.distro().services(node.pool));
        }
        let endpoint = &cx.spec().endpoint;
        let is_balancer = node.pool.has(Role::LoadBalancer);
        if is_balancer || (endpoint.local && node.pool.is_in_cluster()) {
            services.push("haproxy");
        }
        if is_balancer && endpoint.floating.is_some() {
            services.push("keepalived");
        }
        services
    }

    /// How the node's agent should read the logs of those services.
    pub fn log_options_of(&self, name: &NodeName) -> Option<LogOptions> {
        let cx = self.context();
        let node = cx.node(name).filter(|node| node.pool.is_in_cluster())?;
        let mut options = cx.config.distro().log_options(target::place(cx, node));
        if let Some(log) = diagnosis::failing_pod_log(cx, node, self.last_decided()) {
            options.get_or_insert_default().files.push(log.to_owned());
        }
        options
    }
}
