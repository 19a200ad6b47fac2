//! The probes of a node's hardware, and what their values mean. False alarms cost more than misses,
//! so what is only suspicious is a warning, on which nothing acts.

pub(super) mod commands;
pub(super) mod counters;
pub(super) mod kernel_log;
mod nvidia_smi;
mod pcie;
#[cfg(test)]
mod samples;

use std::collections::BTreeMap;
use std::time::Duration;

use muster_proto::text::{excerpt, printable};
use muster_proto::v1::check::Kind;
use muster_proto::v1::{Facts, Probe, ValuesCheck};
use muster_proto::{Digest, capability};

use crate::model::{FaultKind, HardwareFault, HealthRecord, Probes, Time};
use crate::planner::context::EnrolledNode;
use crate::render::probe;
use counters::Counters;

/// Nodes write what these say, and must not be able to swell the store.
const MOST_FINDINGS: usize = 16;
const MAX_TEXT_CHARS: usize = 300;
const MAX_DEVICE_CHARS: usize = 64;
const SUSPICION_TIME: Duration = Duration::from_secs(3 * 60);

#[derive(Clone, Debug, Default)]
pub(super) struct Findings {
    pub faults: Vec<HardwareFault>,
    /// These are faults if they last. A sound machine has them while its driver starts.
    pub suspicions: Vec<HardwareFault>,
    pub warnings: Vec<String>,
    /// Some probe has not answered yet on this connection, or a suspicion is still open.
    pub is_incomplete: bool,
    /// NVIDIA's driver is loaded, and nvidia-smi has answered.
    pub has_driver: bool,
    pub nvlink_domain: Option<String>,
}

impl Findings {
    pub fn fault(&mut self, kind: FaultKind, device: &str, text: &str) {
        add_fault(&mut self.faults, new_fault(kind, device, text));
    }

    pub fn suspect(&mut self, kind: FaultKind, device: &str, text: &str) {
        add_fault(&mut self.suspicions, new_fault(kind, device, text));
    }

    /// Makes warnings or faults of the suspicions. `since` is when the node's have begun.
    pub fn weigh_suspicions(&mut self, since: &mut Option<Time>, now: Time) {
        if self.suspicions.is_empty() {
            *since = None;
            return;
        }
        let are_recent = since.get_or_insert(now).is_within(SUSPICION_TIME, now);
        self.is_incomplete |= are_recent;
        for fault in std::mem::take(&mut self.suspicions) {
            if are_recent {
                self.warn(&fault.text);
            } else {
                add_fault(&mut self.faults, fault);
            }
        }
    }

    pub fn warn(&mut self, text: &str) {
        if self.warnings.len() < MOST_FINDINGS {
            self.warnings
                .push(excerpt(&printable(text), MAX_TEXT_CHARS));
        }
    }
}

fn new_fault(kind: FaultKind, device: &str, text: &str) -> HardwareFault {
    HardwareFault {
        kind,
        device: excerpt(&printable(device), MAX_DEVICE_CHARS),
        text: excerpt(&printable(text), MAX_TEXT_CHARS),
    }
}

/// A node keeps a probe's last value until it runs again. With a new name, it runs at once, and the
/// value that has caused a fault does not bring it back when that is cleared.
fn name_since_clearing(probe: &str, record: &HealthRecord) -> String {
    format!("{probe}:{}", record.clearings)
}

/// An agent of the first release holds its tasks' results back until every probe has answered, which
/// nvidia-smi may never do. So it gets this one only where the spec asks for `health`.
fn asks_nvidia_smi(node: EnrolledNode, facts: &Facts) -> bool {
    nvidia_smi::is_wanted(facts)
        && (node.pool.health.is_some() || !node.agent_lacks(capability::VALUES))
}

/// Adds a fault unless the device has one of that kind already. Returns whether it was added.
pub(super) fn add_fault(faults: &mut Vec<HardwareFault>, fault: HardwareFault) -> bool {
    let is_new = faults.len() < MOST_FINDINGS && !has_like(faults, &fault);
    if is_new {
        faults.push(fault);
    }
    is_new
}

pub(super) fn has_like(faults: &[HardwareFault], fault: &HardwareFault) -> bool {
    faults
        .iter()
        .any(|other| other.kind == fault.kind && other.device == fault.device)
}

/// Files of sysfs that are read together.
struct Files {
    purpose: &'static str,
    paths: Vec<String>,
    interval_ms: u32,
}

/// The numbers that were found in those, by path.
type Numbers = BTreeMap<String, f64>;

impl Files {
    /// The answer has no paths in it, so an answer to another list must never pass for this one's.
    fn probe_name(&self) -> String {
        let list = Digest::of(self.paths.join("\n"));
        format!("{}:{}", self.purpose, list.short())
    }

    fn probe(self) -> Probe {
        let name = self.probe_name();
        let check = Kind::Values(ValuesCheck { paths: self.paths });
        probe::new(&name, check, self.interval_ms)
    }

    /// Leaves out the files that do not begin with a number.
    fn numbers(self, probes: Probes) -> Option<Numbers> {
        let answer = probes.found(&self.probe_name())?;
        let number = |(path, value): (String, &str)| {
            let number: f64 = value.split_whitespace().next()?.parse().ok()?;
            number.is_finite().then_some((path, number))
        };
        let values = self.paths.into_iter().zip(answer.lines());
        Some(values.filter_map(number).collect())
    }
}

pub(super) fn probes(node: EnrolledNode, record: &HealthRecord) -> Vec<Probe> {
    let mut probes = Vec::new();
    let Some(facts) = node.facts() else {
        return probes;
    };
    let wanted = node.pool.fabric();
    if !node.agent_lacks(capability::KERNEL_LOG) {
        probes.push(kernel_log::probe());
    }
    if !node.agent_lacks(capability::VALUES) {
        let links = pcie::files(&pcie::devices(wanted.as_ref(), facts));
        let counters = counters::files(&counters::watched(wanted.as_ref(), facts));
        let files = [links, counters].into_iter();
        probes.extend(files.filter(|it| !it.paths.is_empty()).map(Files::probe));
    }
    if asks_nvidia_smi(node, facts) {
        probes.push(nvidia_smi::probe(&name_since_clearing(
            nvidia_smi::PROBE,
            record,
        )));
    }
    probes.extend(commands::probes(node, record));
    for probe in &mut probes {
        probe.independent_of_tasks = true;
    }
    probes
}

pub(super) fn run(
    node: EnrolledNode,
    record: &HealthRecord,
    counters: &mut Counters,
    now: Time,
) -> Findings {
    let mut findings = Findings::default();
    let (Some(facts), Some(boot_id)) = (node.facts(), node.last_boot_id.as_deref()) else {
        findings.is_incomplete = true;
        return findings;
    };
    if !node.pool.has_hardware() {
        return findings;
    }
    let values = node.probes();
    let wanted = node.pool.fabric();
    let is_watched =
        !node.agent_lacks(capability::KERNEL_LOG) && !node.agent_lacks(capability::VALUES);
    if is_watched {
        let dismissed = record.dismissed.as_ref().filter(|it| it.boot_id == boot_id);
        match values.found(kernel_log::PROBE) {
            Some(log) => kernel_log::judge(log, dismissed.map(|it| it.sequence), &mut findings),
            None if !values.0.contains_key(kernel_log::PROBE) => findings.is_incomplete = true,
            None if node.pool.health.is_some() && !node.is_sandboxed() => {
                let error = values.complaint(kernel_log::PROBE);
                findings.warn(&format!("its kernel log is not watched: {error}"));
            }
            None => {}
        }

        let devices = pcie::devices(wanted.as_ref(), facts);
        match pcie::files(&devices).numbers(values) {
            Some(numbers) => pcie::judge(&devices, &numbers, &mut findings),
            None => findings.is_incomplete |= !devices.is_empty(),
        }

        let watched = counters::watched(wanted.as_ref(), facts);
        match counters::files(&watched).numbers(values) {
            Some(numbers) => counters.judge(boot_id, &watched, &numbers, now, &mut findings),
            None => findings.is_incomplete |= !watched.is_empty(),
        }
    } else if node.pool.health.is_some() {
        findings.warn("its agent is too old to watch the kernel log, the PCIe links and the ports' errors, so those are unknown");
    }
    if asks_nvidia_smi(node, facts) {
        let name = name_since_clearing(nvidia_smi::PROBE, record);
        let gpus = node.pool.expected_gpus().unwrap_or(0).min(facts.gpus);
        nvidia_smi::judge(values.0.get(&name), gpus, &mut findings);
    }
    commands::judge(node, record, &mut findings);
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspicion_is_a_warning_until_it_has_lasted_without_a_break() {
        let mut since = None;
        let mut at = |minutes: u64, is_suspect: bool| {
            let mut findings = Findings::default();
            if is_suspect {
                findings.suspect(FaultKind::Nvlink, "0000:01:00.0", "it has no active NVLink");
            }
            let now = Time(60_000 * minutes);
            findings.weigh_suspicions(&mut since, now);
            (
                findings.warnings.len(),
                findings.faults.len(),
                findings.is_incomplete,
            )
        };
        assert_eq!(at(0, true), (1, 0, true));
        assert_eq!(at(1, false), (0, 0, false));
        assert_eq!(at(4, true), (1, 0, true));
        assert_eq!(at(8, true), (0, 1, false));
    }
}
