//! Chooses the nodes whose logs go into a bundle, so that its cost does not grow with the fleet.

use std::collections::HashSet;

use muster_proto::NodeName;
use muster_proto::v1::Status;

/// The limit for the nodes that have a problem, and again for those that have none.
pub const MAX_NODES: usize = 200;

pub struct Selection {
    pub unwell: Vec<NodeName>,
    pub well: Vec<NodeName>,
    pub unwell_left_out: usize,
    pub well_left_out: usize,
}

/// The nodes that the problems name come first, so that a rare cause is not lost among a common
/// one. The rest keep the status's order, which begins with the load balancers and the servers.
pub fn select(status: &Status) -> Selection {
    let named = status.problems.iter().flat_map(|problem| &problem.nodes);
    let not_done = status.nodes.iter().filter(|it| !it.done || !it.online);
    let mut seen = HashSet::new();
    let mut parse_once = |name: &String| {
        let name: NodeName = name.parse().ok()?;
        seen.insert(name.clone()).then_some(name)
    };
    let unwell = named.chain(not_done.map(|node| &node.name));
    let mut unwell = Vec::from_iter(unwell.filter_map(&mut parse_once));
    let all = status.nodes.iter().map(|node| &node.name);
    let mut well = Vec::from_iter(all.filter_map(&mut parse_once));
    let unwell_left_out = unwell.len().saturating_sub(MAX_NODES);
    let well_left_out = well.len().saturating_sub(MAX_NODES);
    unwell.truncate(MAX_NODES);
    well.truncate(MAX_NODES);
    Selection {
        unwell,
        well,
        unwell_left_out,
        well_left_out,
    }
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{NodeStatus, Problem};

    use super::*;

    #[test]
    fn of_five_thousand_nodes_few_are_chosen_and_a_rare_problem_is_among_them() {
        let node = |number| NodeStatus {
            name: format!("n{number}"),
            online: true,
            done: number < 2000,
            ..NodeStatus::default()
        };
        let status = Status {
            nodes: (0..5000).map(node).collect(),
            problems: vec![Problem {
                nodes: vec!["n4999".into()],
                ..Problem::default()
            }],
            ..Status::default()
        };
        let chosen = select(&status);
        assert_eq!(chosen.unwell[0].as_str(), "n4999");
        assert_eq!(chosen.well[0].as_str(), "n0");
        assert_eq!([chosen.unwell.len(), chosen.unwell_left_out], [200, 2800]);
        assert_eq!([chosen.well.len(), chosen.well_left_out], [200, 1800]);
    }
}
