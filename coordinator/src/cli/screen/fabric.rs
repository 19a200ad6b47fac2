//! Each port's figures, in a table that can be sent to the machines' provider.

use std::collections::BTreeMap;

use muster_proto::v1::{FabricReport, NodeFabricResult, Phase, PortResult};

use super::{Cell, Screen, coloured, counted, plain, timestamp};

const HEADING: [&str; 11] = [
    "NODE", "PORT", "RAIL", "GUID", "VERDICT", "SENT", "RECEIVED", "MEDIAN", "MARK", "PARTNER",
    "TESTED",
];

pub fn render(mut screen: Screen, report: &FabricReport) -> String {
    // A figure that was cut would be wrong.
    screen.width = None;
    if report.nodes.is_empty() {
        screen.paragraph(
            0,
            plain("No node is in such a pool with `infiniband.test`."),
        );
        return screen.finish();
    }
    let ports = || {
        let nodes = report.nodes.iter();
        nodes.flat_map(|node| node.ports.iter().map(move |port| (node, port)))
    };
    screen.table(&HEADING, ports().map(|(node, port)| cells(node, port)));
    screen.gap();

    let mut counts: BTreeMap<&str, usize> = BTreeMap::new();
    for (node, port) in ports() {
        *counts.entry(&port.verdict).or_default() += 1;
        if !port.detail.is_empty() {
            screen.paragraph(
                0,
                plain(format!("{} {}: {}", node.node, port.name, port.detail)),
            );
        }
    }
    for node in report.nodes.iter().filter(|node| !node.note.is_empty()) {
        screen.paragraph(0, plain(format!("{}: {}", node.node, node.note)));
    }
    let verdicts = Vec::from_iter(
        counts
            .iter()
            .map(|(verdict, count)| format!("{count} {verdict}")),
    );
    let summary = format!(
        "{}: {}. Figures are in Gb/s, from ib_write_bw with 64 KiB messages in the hosts' memory.",
        counted(ports().count(), "port"),
        verdicts.join(", ")
    );
    screen.paragraph(0, plain(summary));
    if !report.testing.is_empty() {
        let pools = report.testing.join(", ");
        screen.paragraph(
            0,
            plain(format!(
                "A test is under way in {pools}; its results are not here yet."
            )),
        );
    }
    screen.finish()
}

fn cells(node: &NodeFabricResult, port: &PortResult) -> Vec<Cell> {
    let figure = |gbps: Option<f64>| match gbps {
        Some(gbps) if gbps >= 10.0 => format!("{gbps:.1}"),
        Some(gbps) if gbps > 0.0 => format!("{gbps:.3}"),
        _ => "-".to_owned(),
    };
    let phase = match port.verdict.as_str() {
        "passed" => Phase::Ready,
        "slow" | "no-traffic" => Phase::Failed,
        _ => Phase::Waiting,
    };
    let or_dash = |text: &str| plain(if text.is_empty() { "-" } else { text });
    let tested = (port.tested_ms > 0).then(|| timestamp(port.tested_ms));
    vec![
        plain(&node.node),
        plain(&port.name),
        plain(port.rail.to_string()),
        or_dash(&port.guid),
        coloured(&port.verdict, phase),
        plain(figure(port.sent_gbps)),
        plain(figure(port.received_gbps)),
        plain(figure(Some(port.rail_median_gbps))),
        plain(figure(Some(port.mark_gbps))),
        or_dash(&port.partner),
        or_dash(&tested.unwrap_or_default()),
    ]
}
