//! The steps that run perftest's `ib_write_bw` between two ports, and what its output means.

use std::net::IpAddr;

use muster_proto::task::Outputs;
use muster_proto::text::{excerpt, printable};
use muster_proto::v1::{RdmaPort, Step};

use super::ports::partition_entry;
use crate::model::Throughput;
use crate::render::step;
use crate::spec::{Infiniband, Link};

/// The two ends meet over TCP. Each direction has its own port.
const TCP_PORTS: [u16; 2] = [18515, 18516];
/// The script tries to connect for 30 s, and gives the program 60 s.
pub(crate) const STEP_SECONDS: u32 = 120;
const SEND: &str = "ib_write_bw-send";
const RECEIVE: &str = "ib_write_bw-receive";
/// How `timeout` ends when the time is up, in coreutils and in BusyBox.
const TIMED_OUT: [&str; 2] = ["exit 124", "exit 143"];
const MAX_DETAIL_CHARS: usize = 200;

/// Which direction an end takes first. Its partner takes the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Order {
    SendFirst,
    ReceiveFirst,
}

pub(crate) fn steps(wanted: &Infiniband, port: &RdmaPort, peer: IpAddr, order: Order) -> Vec<Step> {
    let end = |name: &str, destination: &str, tcp_port: u16| {
        let mut arguments = vec![port.device.clone(), destination.to_owned()];
        arguments.push(format!("--port={tcp_port}"));
        arguments.extend(options(wanted, port, peer));
        let arguments = Vec::from_iter(arguments.iter().map(String::as_str));
        let script = include_str!("../../../scripts/ib-write-bw.sh");
        Step {
            keeps_output: true,
            ..step::script(name, script, &arguments, STEP_SECONDS)
        }
    };
    let peer = peer.to_string();
    let [first, second] = TCP_PORTS;
    match order {
        Order::SendFirst => vec![end(SEND, &peer, first), end(RECEIVE, "", second)],
        Order::ReceiveFirst => vec![end(RECEIVE, "", first), end(SEND, &peer, second)],
    }
}

fn options(wanted: &Infiniband, port: &RdmaPort, peer: IpAddr) -> Vec<String> {
    // 32 messages in flight fill a link of 800 Gb/s, and a very slow one still gets through them in time.
    let always = [
        "--size=65536",
        "--tx-depth=32",
        "--duration=4",
        "--CPU-freq",
    ];
    let mut options = Vec::from(always.map(str::to_owned));
    options.push(format!("--ib-port={}", port.port));
    if peer.is_ipv6() {
        options.push("--ipv6-addr".to_owned());
    }
    if wanted.link() == Link::Efa {
        options.push("--connection=SRD".to_owned());
        return options;
    }
    // This is about a second. With the default, a slow link would be taken for a dead one.
    options.push("--qp-timeout=18".to_owned());
    if let Some(roce) = port.details.as_ref().and_then(|it| it.roce.as_ref()) {
        options.push(format!("--gid-index={}", roce.gid_index));
    } else if let Some((index, _)) = partition_entry(wanted, port) {
        options.push(format!("--pkey_index={index}"));
    }
    let class = wanted.traffic_class;
    options.extend(class.map(|class| format!("--tclass={class}")));
    options
}

/// What a node that has run [`steps`] was able to send.
pub(crate) fn sent(outputs: &Outputs) -> Throughput {
    let output = outputs.of_command(&format!("command:{SEND}"));
    parse(output.map_or("", |it| &it.stdout))
}

pub(crate) fn parse(output: &str) -> Throughput {
    let last_line = output.lines().last().unwrap_or_default();
    // The two ends have met once they have told each other their addresses.
    let has_met = output.contains("remote address:");
    // A firewall that drops packets lets the sender wait in vain.
    let has_found_nobody = output.contains("Couldn't connect to") || TIMED_OUT.contains(&last_line);
    match average_mbps(output) {
        Some(mbps @ 1..) => Throughput::Mbps(mbps),
        _ if has_met => Throughput::NoTraffic,
        _ if has_found_nobody => Throughput::Unreachable,
        _ => not_run(output),
    }
}

/// Makes one short line of what a node has said, without perftest's rulers.
pub(crate) fn not_run(output: &str) -> Throughput {
    let words = Vec::from_iter(
        output
            .split_whitespace()
            .filter(|it| !it.starts_with("---")),
    );
    Throughput::NotRun(excerpt(&printable(&words.join(" ")), MAX_DETAIL_CHARS))
}

/// The fourth column of the last row under the first heading.
fn average_mbps(output: &str) -> Option<u32> {
    let mut lines = output
        .lines()
        .skip_while(|line| !line.contains("BW average"));
    // perftest's "MB" has always been 2^20 bytes.
    let megabits_in_unit = if lines.next()?.contains("[Gb/sec]") {
        1000.0
    } else {
        8.0 * 1.048_576
    };
    let average = |line: &str| line.split_whitespace().nth(3)?.parse::<f64>().ok();
    let mut rows = lines
        .skip_while(|line| average(line).is_none())
        .map_while(average);
    let first = rows.next()?;
    Some((rows.last().unwrap_or(first) * megabits_in_unit).round() as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These outputs are made up, in perftest's words.
    #[test]
    fn a_figure_a_dead_link_and_a_test_that_never_began_are_told_apart() {
        let met = " remote address: LID 0000\n #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate\n";
        for (output, expected) in [
            (
                format!("{met} 65536 9 0.00 391.25 0.7\n----\nexit 0"),
                Throughput::Mbps(391_250),
            ),
            (
                format!("{met} 65536 0 0.00 0.00 0.0\nexit 0"),
                Throughput::NoTraffic,
            ),
            (
                format!(
                    "{met} Completion with error at client\n Failed status 12: wr_id 0 syndrom 0x81\nexit 1"
                ),
                Throughput::NoTraffic,
            ),
            (format!("{met}exit 124"), Throughput::NoTraffic),
            ("\nexit 124".to_owned(), Throughput::Unreachable),
            (
                "Couldn't connect to 10.0.0.2:18515\nexit 1".to_owned(),
                Throughput::Unreachable,
            ),
            (
                "IB device x not found\nexit 1".to_owned(),
                Throughput::NotRun("IB device x not found exit 1".into()),
            ),
        ] {
            assert_eq!(parse(&output), expected, "{output}");
        }
    }
}
