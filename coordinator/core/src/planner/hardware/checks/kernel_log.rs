//! The errors of NVIDIA's GPUs, NVSwitches and adapters in the kernel's log.

use muster_proto::v1::check::Kind;
use muster_proto::v1::{KernelLogCheck, Probe};

use super::Findings;
use crate::model::FaultKind;
use crate::render::probe;

pub(crate) const PROBE: &str = "kernel-log";
const INTERVAL_MS: u32 = 5000;

/// The Xids for which Amazon's EKS takes a node out, without 63, which NVIDIA says to ignore. None
/// can be caused by a user's code alone.
const FATAL_XIDS: [u32; 20] = [
    46, 48, 54, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 142, 143, 151, 155, 156, 158,
];
/// These are about NVLink 5, and their lines say whether they are fatal.
const NVLINK_XIDS: std::ops::RangeInclusive<u32> = 144..=150;
/// Its line says what the driver wants done.
const RECOVERY_XID: u32 = 154;
const OFF_THE_BUS: &str = "fallen off the bus";
const TOO_HOT: &str = "High Temperature";
const LACKS_POWER: &str = "Detected insufficient power on the PCIe slot";

/// The agent keeps few records, so it is asked only for those that may matter.
pub(super) fn probe() -> Probe {
    let codes = FATAL_XIDS
        .into_iter()
        .chain(NVLINK_XIDS)
        .chain([RECOVERY_XID]);
    let mut wanted = Vec::from_iter(codes.map(|code| format!("): {code},")));
    wanted.extend(["SXid", OFF_THE_BUS, TOO_HOT, LACKS_POWER].map(str::to_owned));
    let ignored = ["Non-fatal", "Nonfatal", ", Data {"]
        .map(str::to_owned)
        .into();
    let check = Kind::KernelLog(KernelLogCheck { wanted, ignored });
    probe::new(PROBE, check, INTERVAL_MS)
}

fn records(log: &str) -> impl Iterator<Item = (u64, &str)> {
    log.lines().filter_map(|line| {
        let (sequence, text) = line.split_once(';')?;
        Some((sequence.parse().ok()?, text))
    })
}

pub(crate) fn last_sequence(log: &str) -> Option<u64> {
    records(log).map(|(sequence, _)| sequence).max()
}

/// The records up to the number `dismissed` have been dealt with.
pub(super) fn judge(log: &str, dismissed: Option<u64>, findings: &mut Findings) {
    for (_, text) in records(log).filter(|(sequence, _)| Some(*sequence) > dismissed) {
        judge_record(text, findings);
    }
}

fn judge_record(text: &str, findings: &mut Findings) -> Option<()> {
    let address = pci_address_in(text)?;
    if text.starts_with("NVRM: Xid (") {
        let (code, rest) = code_in(text)?;
        if is_fatal_xid(code, rest) {
            let meaning = meaning_of(code);
            let words = format!("the GPU at {address} has had Xid {code}{meaning}");
            findings.fault(FaultKind::Xid, &address, &words);
        }
    } else if text.starts_with("NVRM: ") && text.contains(OFF_THE_BUS) {
        let words = format!("the GPU at {address} has fallen off the bus");
        findings.fault(FaultKind::Xid, &address, &words);
    } else if text.starts_with("nvidia-nvswitch") && text.contains(" SXid (") {
        let (code, rest) = code_in(text)?;
        let what = rest.strip_prefix(" Fatal, ")?;
        let words = format!("the NVSwitch at {address} has had the fatal SXid {code} ({what})");
        findings.fault(FaultKind::Sxid, &address, &words);
    } else if text.starts_with("mlx5_core ") && text.contains(TOO_HOT) {
        let words = format!("the adapter at {address} has a module that is too hot");
        findings.fault(FaultKind::Adapter, &address, &words);
    } else if text.starts_with("mlx5_core ") && text.contains(LACKS_POWER) {
        // Some sound machines log this at every boot.
        findings.warn(&format!(
            "the adapter at {address} says that its slot gives too little power"
        ));
    }
    Some(())
}

/// The number after the address, and what follows its comma.
fn code_in(text: &str) -> Option<(u32, &str)> {
    let (_, after_address) = text.split_once("): ")?;
    let (code, rest) = after_address.split_once(',')?;
    Some((code.parse().ok()?, rest))
}

fn is_fatal_xid(code: u32, rest: &str) -> bool {
    FATAL_XIDS.contains(&code)
        || (NVLINK_XIDS.contains(&code) && rest.split_whitespace().any(|word| word == "Fatal"))
        || (code == RECOVERY_XID && !rest.trim_end().ends_with("(None)"))
}

fn meaning_of(code: u32) -> &'static str {
    match code {
        48 | 95 | 140 => " (an uncorrectable memory error)",
        54 => " (a power cable is not connected)",
        64 => " (a row of memory could not be remapped)",
        74 | 144..=150 | 155 => " (an NVLink error)",
        79 => " (it has fallen off the bus)",
        119 | 120 => " (its GSP has failed or does not answer)",
        RECOVERY_XID => " (the driver wants a reset or a reboot)",
        _ => "",
    }
}

/// The first address, as sysfs writes it. An Xid's has no function, which is then 0.
fn pci_address_in(text: &str) -> Option<String> {
    let mut words = text.split([' ', '(', ')', '\\']);
    words.find_map(|word| {
        let word = word.trim_start_matches("PCI:").trim_end_matches(':');
        let (slot, function) = word.split_once('.').unwrap_or((word, "0"));
        let parts = Vec::from_iter(slot.split(':').chain([function]));
        let is_address = parts.iter().map(|part| part.len()).eq([4, 2, 2, 1])
            && parts.concat().chars().all(|c| c.is_ascii_hexdigit());
        is_address.then(|| format!("{slot}.{function}").to_ascii_lowercase())
    })
}

/// What an agent would report of these records.
#[cfg(test)]
pub(super) fn as_reported<'a>(texts: impl Iterator<Item = &'a str>) -> String {
    let Some(Kind::KernelLog(check)) = probe().check.and_then(|it| it.kind) else {
        unreachable!()
    };
    let holds_any = |text: &str, parts: &[String]| parts.iter().any(|part| text.contains(part));
    let kept =
        texts.filter(|text| holds_any(text, &check.wanted) && !holds_any(text, &check.ignored));
    let numbered = kept.enumerate();
    numbered
        .map(|(sequence, text)| format!("{sequence};{text}\n"))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn faults(text: &str, dismissed: Option<u64>) -> Vec<String> {
        let mut findings = Findings::default();
        judge(&as_reported(text.lines()), dismissed, &mut findings);
        let faults = findings.faults.iter();
        faults
            .map(|it| format!("{} {}", it.kind, it.device))
            .collect()
    }

    /// These records are made up, in the drivers' forms.
    #[test]
    fn each_form_of_a_fatal_error_names_its_device() {
        for (text, expected) in [
            (
                "NVRM: Xid (PCI:0000:3B:00): 79, pid='<unknown>', name=<unknown>, GPU has fallen off the bus.",
                "xid 0000:3b:00.0",
            ),
            ("NVRM: Xid (0000:4c:00): 48, DBE", "xid 0000:4c:00.0"),
            (
                "NVRM: GPU 0000:5d:00.0: GPU has fallen off the bus.",
                "xid 0000:5d:00.0",
            ),
            (
                r"NVRM: The NVIDIA GPU 0000:9b:00.0\x0aNVRM: (PCI ID: 10de:2330) has\x0aNVRM: fallen off the bus",
                "xid 0000:9b:00.0",
            ),
            (
                "NVRM: Xid (PCI:0008:01:00): 145, RLW_RXPIPE Fatal XC0 i0 Link 02",
                "xid 0008:01:00.0",
            ),
            (
                "NVRM: Xid (PCI:0008:01:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)",
                "xid 0008:01:00.0",
            ),
            (
                "nvidia-nvswitch1: SXid (PCI:0000:07:00.0): 22013, Fatal, Link 4 is down",
                "sxid 0000:07:00.0",
            ),
            (
                "mlx5_core 0000:1a:00.0: Port module event[error]: module 0, Cable error, High Temperature",
                "adapter 0000:1a:00.0",
            ),
        ] {
            assert_eq!(faults(text, None), [expected], "{text}");
            assert!(faults(text, Some(0)).is_empty());
        }
    }

    #[test]
    fn what_a_users_program_can_cause_or_forge_is_no_fault() {
        for text in [
            "NVRM: Xid (PCI:0000:3b:00): 13, pid=7, name=python, Graphics Exception",
            "NVRM: Xid (PCI:0000:3b:00): 31, pid=7, name=): 79,, MMU Fault",
            "NVRM: Xid (PCI:0000:3b:00): 63, Row Remapper",
            "NVRM: Xid (PCI:0008:01:00): 145, RLW_SRC_TRACK Nonfatal XC0 i0 Link 02",
            "NVRM: Xid (PCI:0008:01:00): 154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)",
            "nvidia-nvswitch1: SXid (PCI:0000:07:00.0): 12028, Non-fatal, Link 3",
            "nvidia-nvswitch1: SXid (PCI:0000:07:00.0): 12028, Severity 0 Engine instance 3",
            "traps: NVRM: Xid (PCI:0000:3b:00): 79, general protection fault",
        ] {
            assert!(faults(text, None).is_empty(), "{text}");
        }
    }
}
