//! The status as a person reads it: the verdict, the pools, then the nodes.

use muster_proto::text::printable;
use muster_proto::v1::{ClusterStatus, Status};

pub fn render(status: &Status) -> String {
    let cluster = status.cluster.clone().unwrap_or_default();
    if cluster.name.is_empty() {
        return printable(&cluster.reason);
    }
    let pools = status.pools.iter().map(|pool| {
        [pool.name.clone(), pool.roles.join(","), format!("{}/{}", pool.ready, pool.expected)]
    });
    let nodes = status.nodes.iter().map(|node| {
        let online = if node.online { "yes" } else { "no" };
        [
            node.name.clone(),
            node.pool.clone(),
            node.address.clone(),
            online.to_owned(),
            node.phase().to_string(),
            node.reason.clone(),
        ]
    });
    let mut sections = vec![verdict(&cluster), columns(["POOL", "ROLES", "DONE"], pools)];
    if !status.nodes.is_empty() {
        sections.push(columns(["NODE", "POOL", "ADDRESS", "ONLINE", "PHASE", "REASON"], nodes));
    }
    sections.join("\n")
}

/// One line for `wait`.
pub fn progress(status: &Status) -> String {
    let reason = printable(status.cluster.as_ref().map_or("", |cluster| &cluster.reason));
    let (done, expected) = status.pools.iter().fold((0, 0), |(done, expected), pool| {
        (done + pool.ready.min(pool.expected), expected + pool.expected)
    });
    if status.pools.is_empty() { reason } else { format!("{done}/{expected} done; {reason}") }
}

fn verdict(cluster: &ClusterStatus) -> String {
    let ClusterStatus { name, reason, distro, version, endpoint, .. } = cluster;
    let colon = if reason.is_empty() { "" } else { ": " };
    let mut facts = vec![
        format!("distro {distro} {version}").trim().to_owned(),
        format!("spec {}", cluster.generation),
    ];
    facts.extend((!endpoint.is_empty()).then(|| format!("endpoint {endpoint}")));
    format!(
        "{}\n{}\n",
        printable(&format!("{name} is {}{colon}{reason}", cluster.phase())),
        printable(&facts.join(", "))
    )
}

fn columns<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let shown = |cell: String| if cell.is_empty() { "-".to_owned() } else { printable(&cell) };
    let rows: Vec<_> =
        std::iter::once(heading.map(str::to_owned)).chain(rows).map(|row| row.map(shown)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        format!("{}\n", cells.join("  ").trim_end())
    };
    rows.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use muster_proto::v1::{NodeStatus, Phase, PoolStatus};

    use super::*;

    #[test]
    fn the_screen_lines_up_and_shows_a_nodes_escape_codes_as_text() {
        let node = |name: &str, phase: Phase, reason: &str| NodeStatus {
            name: name.into(),
            pool: "gpu".into(),
            address: "10.0.0.1".into(),
            online: true,
            phase: phase.into(),
            reason: reason.into(),
            ..NodeStatus::default()
        };
        let cluster = ClusterStatus {
            name: "training".into(),
            reason: "gpu-10: join failed".into(),
            distro: "kubeadm".into(),
            version: "v1.34.3".into(),
            endpoint: "lb:6443".into(),
            generation: 2,
            ..ClusterStatus::default()
        };
        let status = Status {
            cluster: Some(cluster),
            pools: vec![PoolStatus {
                name: "gpu".into(),
                roles: vec!["worker".into()],
                expected: 2,
                enrolled: 2,
                ready: 1,
            }],
            nodes: vec![
                node("gpu-1", Phase::Ready, ""),
                node("gpu-10", Phase::Failed, "one\ntwo\x1b[2J"),
            ],
        };
        insta::assert_snapshot!(render(&status));
    }
}
