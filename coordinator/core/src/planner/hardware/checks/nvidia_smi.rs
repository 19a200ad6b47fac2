//! What nvidia-smi says of the GPUs' memory, NVLinks and fabric, once a driver is loaded.

use std::collections::BTreeMap;

use muster_proto::v1::check::Kind;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::{Facts, Probe, ProbeValue};

use super::Findings;
use crate::model::FaultKind;
use crate::render::{probe, step};

pub(super) const PROBE: &str = "nvidia-smi";
const INTERVAL_MS: u32 = 60_000;
/// Without persistence mode, each of its calls starts every GPU up, which can take half a minute.
const TIMEOUT_SECONDS: u32 = 120;
/// This is its exit code when a GPU has fallen off the bus.
const GPU_IS_LOST: &str = "exit 15";
/// A machine with fewer may be a slice of a board, whose NVLinks are off.
const GPUS_OF_A_BOARD: u32 = 8;

const ADDRESS: &str = "pci.bus_id";
const INDEX: &str = "index";
const MIG: &str = "mig.mode.current";
const RECOVERY: &str = "gpu_recovery_action";
const ECC_ERRORS: &str = "ecc.errors.uncorrected.volatile.total";
const FABRIC_STATE: &str = "fabric.state";
const FABRIC_STATUS: &str = "fabric.status";
const CLUSTER: &str = "fabric.clusterUuid";
const CLIQUE: &str = "fabric.cliqueId";
/// The fields that are a fault when they say yes, with what that means.
const FLAGS: [(&str, &str); 3] = [
    (
        "remapped_rows.failure",
        "has failed to remap a row of memory",
    ),
    (
        "remapped_rows.pending",
        "has a row of memory that waits to be remapped",
    ),
    (
        "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded",
        "has had too many errors in its SRAM",
    ),
];
const SLOWDOWNS: [(&str, &str); 2] = [
    (
        "clocks_event_reasons.hw_thermal_slowdown",
        "is slowed down by heat",
    ),
    (
        "clocks_event_reasons.hw_power_brake_slowdown",
        "is slowed down by its power supply",
    ),
];

/// One GPU's values by their fields. A value that the GPU does not have is left out.
type Row<'a> = BTreeMap<&'a str, &'a str>;

/// An agent of the first release counts only NVIDIA's GPUs, and does not list them.
pub(super) fn is_wanted(facts: &Facts) -> bool {
    let is_from_nvidia = |vendor: &String| vendor == "nvidia";
    let listed = &facts.gpu_devices;
    listed.iter().any(|gpu| is_from_nvidia(&gpu.vendor)) || (listed.is_empty() && facts.gpus > 0)
}

/// No field changes on a sound machine, so this causes no reports.
pub(super) fn probe(name: &str) -> Probe {
    let script = include_str!("../../../../scripts/nvidia-smi.sh");
    let mut words = vec!["sh", "-c", script, PROBE, INDEX, MIG, RECOVERY, ECC_ERRORS];
    words.extend([FABRIC_STATE, FABRIC_STATUS, CLUSTER, CLIQUE]);
    words.extend(FLAGS.iter().chain(&SLOWDOWNS).map(|(field, _)| field));
    let command = step::argv(&words, TIMEOUT_SECONDS);
    probe::new(name, Kind::Command(command), INTERVAL_MS)
}

/// `gpus` is how many the driver must have found.
pub(super) fn judge(value: Option<&ProbeValue>, gpus: u32, findings: &mut Findings) {
    let Some(value) = value else {
        findings.is_incomplete = true;
        return;
    };
    if value.timed_out {
        let text = format!("nvidia-smi has not answered within {TIMEOUT_SECONDS} s");
        findings.has_driver = true;
        return findings.fault(FaultKind::NvidiaSmi, "", &text);
    }
    if value.outcome() == Outcome::Found && !value.text.is_empty() {
        judge_output(&value.text, gpus, findings);
    }
}

pub(super) fn judge_output(output: &str, gpus: u32, findings: &mut Findings) {
    let rows = rows(output);
    let complaint = output.lines().next().unwrap_or_default();
    if output.trim_end().ends_with(GPU_IS_LOST) {
        findings.has_driver = true;
        let text = format!("nvidia-smi has lost a GPU: {complaint}");
        return findings.fault(FaultKind::NvidiaSmi, "", &text);
    }
    // This is what a driver looks like while it is being installed or replaced.
    if rows.is_empty() {
        return findings.warn(&format!("nvidia-smi shows no GPU: {complaint}"));
    }
    findings.has_driver = true;
    if rows.len() < gpus as usize {
        let text = format!(
            "NVIDIA's driver has found {} of its {gpus} GPUs",
            rows.len()
        );
        findings.fault(FaultKind::NvidiaSmi, "", &text);
    }
    for row in &rows {
        judge_gpu(row, findings);
    }
    judge_nvlinks(output, &rows, gpus, findings);
    findings.nvlink_domain = rows.iter().find_map(nvlink_domain);
}

fn rows(output: &str) -> Vec<Row<'_>> {
    let is_heading = |line: &str| line.split(", ").any(|field| field == ADDRESS);
    let mut lines = output.lines().skip_while(|line| !is_heading(line));
    let fields = Vec::from_iter(lines.next().unwrap_or_default().split(',').map(str::trim));
    let is_known = |value: &str| !value.is_empty() && !value.starts_with('[') && value != "N/A";
    let mut rows = Vec::new();
    for line in lines {
        let values = Vec::from_iter(line.split(',').map(str::trim));
        let pairs = fields.iter().copied().zip(values.iter().copied());
        let row = Row::from_iter(pairs.filter(|(_, value)| is_known(value)));
        if values.len() == fields.len() && row.get(ADDRESS).is_some_and(|it| it.contains(':')) {
            rows.push(row);
        }
    }
    rows
}

/// nvidia-smi gives the domain eight digits, and sysfs four.
fn address_of(row: &Row) -> String {
    let written = row.get(ADDRESS).copied().unwrap_or_default();
    let is_long = written.find(':') == Some(8);
    let short = written.strip_prefix("0000").filter(|_| is_long);
    short.unwrap_or(written).to_ascii_lowercase()
}

fn judge_gpu(row: &Row, findings: &mut Findings) {
    let address = address_of(row);
    let value = |field| row.get(field).copied();
    let mut troubles = Vec::new();
    for (field, meaning) in FLAGS {
        if matches!(value(field), Some("Yes" | "1")) {
            troubles.push(meaning.to_owned());
        }
    }
    if let Some(count @ 1..) = value(ECC_ERRORS).and_then(|it| it.parse::<u64>().ok()) {
        troubles.push(format!("has had {count} uncorrected memory errors"));
    }
    if let Some(action) = value(RECOVERY).filter(|action| *action != "None") {
        troubles.push(format!("needs the recovery action \"{action}\""));
    }
    if let Some(trouble) = troubles.first() {
        let text = format!("the GPU at {address} {trouble}");
        findings.fault(FaultKind::Gpu, &address, &text);
    }

    match (value(FABRIC_STATE), value(FABRIC_STATUS)) {
        (Some("Completed"), Some(status)) if status != "Success" => {
            let text = format!("the GPU at {address} has failed to join its NVLink fabric ({status})");
            findings.fault(FaultKind::Nvlink, &address, &text);
        }
        (Some("In Progress"), _) => findings.warn(&format!(
            "the GPU at {address} has not joined its NVLink fabric yet; if that lasts, check nvidia-fabricmanager"
        )),
        _ => {}
    }
    for (field, meaning) in SLOWDOWNS {
        if value(field) == Some("Active") {
            findings.warn(&format!("the GPU at {address} {meaning}"));
        }
    }
}

/// Cards without a bridge and GPUs in MIG mode have inactive links and are sound. So a GPU is compared
/// with the others, unless it is part of a whole board.
fn judge_nvlinks(output: &str, rows: &[Row], gpus: u32, findings: &mut Findings) {
    // Each entry has the GPU's index, its heading, and how many of its links are active.
    let mut sections: Vec<(&str, &str, usize)> = Vec::new();
    for line in output.lines() {
        if let Some((index, heading)) = line.strip_prefix("GPU ").and_then(|it| it.split_once(": "))
        {
            sections.push((index, heading, 0));
        } else if let Some((_, _, active)) = sections.last_mut()
            && line.trim_start().starts_with("Link ")
            && line.trim_end().ends_with("GB/s")
        {
            *active += 1;
        }
    }
    let most = sections
        .iter()
        .map(|(_, _, active)| *active)
        .max()
        .unwrap_or(0);
    for (index, heading, active) in sections {
        let Some(row) = rows.iter().find(|row| row.get(INDEX) == Some(&index)) else {
            continue;
        };
        // From the H200 on, the names do not tell, but only a GPU on a board has a fabric.
        let has_fabric = row.get(FABRIC_STATE) == Some(&"Completed");
        let is_on_board = gpus >= GPUS_OF_A_BOARD
            && (has_fabric || heading.contains("SXM") || heading.contains("HBM"));
        let is_short = if active == 0 {
            is_on_board
        } else {
            active < most
        };
        if is_short && row.get(MIG) != Some(&"Enabled") {
            let address = address_of(row);
            let text = match active {
                0 => format!("the GPU at {address} has no active NVLink"),
                _ => format!(
                    "the GPU at {address} has {active} active NVLinks, where others have {most}"
                ),
            };
            findings.suspect(FaultKind::Nvlink, &address, &text);
        }
    }
}

/// As in NVIDIA's label `nvidia.com/gpu.clique`. A machine that is in no domain gives zeros.
fn nvlink_domain(row: &Row) -> Option<String> {
    let cluster = row.get(CLUSTER)?;
    let clique: u32 = row.get(CLIQUE)?.parse().ok()?;
    let is_uuid = cluster.len() == 36
        && cluster.starts_with(|c: char| c.is_ascii_hexdigit())
        && cluster.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
    let is_none = cluster.chars().all(|c| c == '0' || c == '-');
    (is_uuid && !is_none).then(|| format!("{cluster}.{clique}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(output: &str, gpus: u32) -> Findings {
        let mut findings = Findings::default();
        judge_output(output, gpus, &mut findings);
        findings
    }

    /// These outputs are made up, in nvidia-smi's form.
    #[test]
    fn each_bad_value_is_a_fault_of_its_gpu_and_a_missing_one_is_none() {
        for (field, bad, good) in [
            (ECC_ERRORS, "2", "0"),
            (RECOVERY, "Reset", "None"),
            (FLAGS[0].0, "Yes", "No"),
            (FLAGS[1].0, "1", "0"),
            (FLAGS[2].0, "Yes", "[N/A]"),
            (RECOVERY, "Reboot", "N/A"),
            (FABRIC_STATUS, "Timeout", "Success"),
        ] {
            let output = format!(
                "{ADDRESS}, {FABRIC_STATE}, {field}\n00000000:19:00.0, Completed, {good}\n00000000:3B:00.0, Completed, {bad}\nexit 0\n"
            );
            let faults = found(&output, 2).faults;
            assert_eq!(
                Vec::from_iter(faults.iter().map(|it| &it.device)),
                ["0000:3b:00.0"],
                "{field}"
            );
        }
    }

    #[test]
    fn a_hang_and_a_lost_gpu_are_faults_and_a_driver_that_is_not_ready_is_not() {
        let mut findings = Findings::default();
        judge(
            Some(&ProbeValue {
                timed_out: true,
                ..ProbeValue::default()
            }),
            8,
            &mut findings,
        );
        assert_eq!(findings.faults.len(), 1);
        assert_eq!(
            found("Unable to determine the device handle\nexit 15\n", 8)
                .faults
                .len(),
            1
        );
        assert_eq!(
            found("pci.bus_id\n00000000:19:00.0\nexit 0\n", 2)
                .faults
                .len(),
            1
        );
        let unready = found(
            "Failed to initialize NVML: Driver/library version mismatch\nexit 18\n",
            8,
        );
        assert!(unready.faults.is_empty() && !unready.has_driver && unready.warnings.len() == 1);
    }

    #[test]
    fn inactive_nvlinks_are_a_fault_only_beside_active_ones_or_on_a_whole_board() {
        let faults = |name: &str, mig: &str, second_gpu: &str, gpus| {
            let output = format!(
                "{ADDRESS}, {INDEX}, {MIG}\n0000:01:00.0, 0, Disabled\n0000:02:00.0, 1, {mig}\n\
                 GPU 0: {name}\n\t Link 0: 25 GB/s\n\t Link 1: 25 GB/s\nGPU 1: {name}\n{second_gpu}\nexit 0\n"
            );
            found(&output, gpus).suspicions.len()
        };
        let none = "NVML: Unable to retrieve NVLink information as all links are inactive";
        assert_eq!(
            faults(
                "A100 PCIe",
                "Disabled",
                "\t Link 0: 25 GB/s\n\t Link 1: <inactive>",
                2
            ),
            1
        );
        assert_eq!(faults("A100 PCIe", "Disabled", none, 8), 0);
        assert_eq!(faults("A100-SXM4", "Disabled", none, 8), 1);
        assert_eq!(faults("A100-SXM4", "Disabled", none, 2), 0);
        assert_eq!(faults("A100-SXM4", "Enabled", none, 8), 0);
        let h200 = format!(
            "{ADDRESS}, {INDEX}, {FABRIC_STATE}\n0000:01:00.0, 0, Completed\nGPU 0: NVIDIA H200\n{none}\nexit 0\n"
        );
        assert_eq!(found(&h200, 8).suspicions.len(), 1);
    }

    #[test]
    fn only_a_real_cluster_id_makes_an_nvlink_domain() {
        let domain = |cluster: &str| {
            found(
                &format!("{ADDRESS}, {CLUSTER}, {CLIQUE}\n0000:01:00.0, {cluster}, 7\n"),
                1,
            )
            .nvlink_domain
        };
        let real = "5f0c1a2b-0000-4000-8000-00000000abcd";
        assert_eq!(domain(real), Some(format!("{real}.7")));
        assert_eq!(domain("00000000-0000-0000-0000-000000000000"), None);
        assert_eq!(domain("--all"), None);
    }
}
