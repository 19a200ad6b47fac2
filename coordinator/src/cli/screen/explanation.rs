//! Why one node stands where it does, down to the root and its last words.

use muster_proto::v1::{Explanation, LogLine, NodeStatus};

use super::{Screen, age, bold, coloured, dim, plain, timestamp};

const SERVICE_LINES: usize = 8;

pub fn render(mut screen: Screen, explanation: &Explanation) -> String {
    let Explanation { root, now_ms, .. } = explanation;
    if let Some(node) = &explanation.node {
        heading(&mut screen, node, *now_ms);
        screen.gap();
        screen.paragraph(0, plain(explanation.chain.join(", ")));
        for fault in &node.hardware_faults {
            screen.paragraph(2, plain(format!("fault: {}", fault.text)));
        }
    }
    for other in &explanation.namesakes {
        screen.gap();
        screen.paragraph(
            0,
            plain(format!(
                "Another {} at {} is {}: {}",
                other.name,
                other.address,
                other.phase(),
                other.summary
            )),
        );
    }
    for machine in &explanation.refused {
        screen.gap();
        let span = age(machine.since_ms, *now_ms);
        screen.paragraph(
            0,
            plain(format!(
                "A machine at {} that calls itself {} has been refused for {span}: {}",
                machine.address, machine.name, machine.reason
            )),
        );
    }
    if !explanation.output.is_empty() {
        section(&mut screen, format!("Last output of {root}"));
    }
    // A step that is being retried says the same again and again.
    let repeats = explanation
        .output
        .chunk_by(|one, next| (&one.step, &one.text) == (&next.step, &next.text));
    let output = Vec::from_iter(repeats.map(|same| match same {
        [.., _, last] => LogLine {
            text: format!("{} ({} times or more)", last.text, same.len()),
            ..last.clone()
        },
        _ => same[0].clone(),
    }));
    for lines in output.chunk_by(|one, next| one.step == next.step) {
        let title = format!("{} {}", timestamp(lines[0].at_ms), lines[0].step);
        if let [only] = lines {
            screen.paragraph(2, plain(format!("{title}: {}", only.text)));
        } else {
            screen.paragraph(2, dim(title));
            for line in lines {
                screen.paragraph(4, plain(&line.text));
            }
        }
    }
    for log in explanation
        .services
        .iter()
        .filter(|log| !log.lines.is_empty())
    {
        section(&mut screen, format!("Log of {} on {root}", log.service));
        let last = &log.lines[log.lines.len().saturating_sub(SERVICE_LINES)..];
        for line in last {
            screen.paragraph(4, plain(line));
        }
    }
    if !explanation.services_missing.is_empty() {
        screen.gap();
        screen.paragraph(
            0,
            dim(format!(
                "The logs of {root}'s services cannot be had: {}.",
                explanation.services_missing
            )),
        );
    }
    if !explanation.command.is_empty() {
        section(&mut screen, "What would help".to_owned());
        screen.paragraph(2, plain(&explanation.command));
    }
    screen.finish()
}

fn heading(screen: &mut Screen, node: &NodeStatus, now_ms: u64) {
    let optional = |before: &str, text: &str| {
        if text.is_empty() {
            String::new()
        } else {
            format!("{before}{text}")
        }
    };
    let rest = optional(" at ", &node.step) + &optional(" for ", &age(node.since_ms, now_ms));
    screen.line(&[
        bold(format!("{}: ", node.name)),
        coloured(node.phase().to_string(), node.phase()),
        plain(rest),
    ]);
    let link = if node.online {
        "connected"
    } else {
        "not connected"
    };
    let facts = [
        link.to_owned(),
        optional(", pool ", &node.pool),
        optional(", at ", &node.address),
        optional(", Kubernetes ", &node.version),
        optional(", agent ", &node.agent_version),
    ];
    screen.paragraph(0, dim(facts.concat()));
}

fn section(screen: &mut Screen, title: String) {
    screen.gap();
    screen.line(&[bold(title)]);
}
