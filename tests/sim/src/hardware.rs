//! A machine's GPUs and RDMA ports, and what the programs that test them print.

use std::net::IpAddr;

use muster_proto::v1::{
    CommandOutput, OperatingSystem, RdmaDetails, RdmaPort, StepOutput, TaskResult, step_output,
};

use crate::cluster::World;
use crate::machine::Machine;

/// How long one direction of a test takes.
pub(crate) const TEST_TICKS: u32 = 8;

#[derive(Default)]
pub struct Hardware {
    /// What each port can carry. Nothing gets through one of 0.
    pub gbps: Vec<u32>,
    /// What the kernel has logged since it booted.
    pub kernel_log: Vec<String>,
    /// What it logs at each boot.
    pub logged_at_boot: Vec<String>,
    /// What the script around each of its pool's checks prints. That is nothing if they pass.
    pub check_output: String,
    /// What `ibnetdiscover` prints here.
    pub fabric_map: String,
    /// It runs a pod that is no DaemonSet's.
    pub has_work: bool,
    /// How many tests it has sent in.
    pub tests_sent: u32,
}

/// An InfiniBand port of the machine with this number.
pub fn port(machine: u64, rail: usize) -> RdmaPort {
    RdmaPort {
        device: format!("mlx5_{rail}"),
        port: 1,
        link_layer: "InfiniBand".into(),
        state: "ACTIVE".into(),
        rate_mbps: 400_000,
        details: Some(RdmaDetails {
            guid: format!("{machine:014x}{rail:02x}"),
            may_discover: true,
            ..RdmaDetails::default()
        }),
        ..RdmaPort::default()
    }
}

pub fn debian() -> OperatingSystem {
    OperatingSystem {
        id: "debian".into(),
        init: "systemd".into(),
        ..OperatingSystem::default()
    }
}

/// What `ib_write_bw` prints at the sender. `None` stands for a receiver that is not there.
pub fn perftest_output(gbps: Option<f64>) -> String {
    match gbps {
        None => "Couldn't connect to its peer\nexit 1\n".to_owned(),
        Some(0.0) => {
            " remote address: LID 0x01\n Completion with error at client\nexit 1\n".to_owned()
        }
        Some(gbps) => format!(
            " remote address: LID 0x01\n #bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]\n \
             65536 1000 0.00 {gbps:.2} 0.7\nexit 0\n"
        ),
    }
}

pub fn result_with_output(step: &str, stdout: String) -> TaskResult {
    let printed = CommandOutput {
        stdout,
        truncated: false,
    };
    let output = StepOutput {
        step: step.to_owned(),
        kind: Some(step_output::Kind::Command(printed)),
    };
    TaskResult {
        outputs: vec![output],
        failure: None,
    }
}

impl Machine {
    /// Gives it sound ports.
    pub fn plug_in(&mut self, number: u64, rails: usize) {
        self.facts.os = Some(debian());
        self.facts.rdma_ports = (0..rails).map(|rail| port(number, rail)).collect();
        self.hardware.gbps = vec![390; rails];
    }

    pub(crate) fn read_kernel_log(&self) -> String {
        let records = self.hardware.kernel_log.iter().enumerate();
        records
            .map(|(sequence, text)| format!("{sequence};{text}\n"))
            .collect()
    }
}

impl World {
    pub(crate) fn send_over_rdma(&mut self, index: usize, rail: usize, peer: IpAddr) -> String {
        self.machines[index].hardware.tests_sent += 1;
        let own = self.machines[index].hardware.gbps[rail];
        let receiver = self.machines.iter().find(|it| it.address == peer && it.on);
        perftest_output(receiver.map(|it| own.min(it.hardware.gbps[rail]).into()))
    }

    pub(crate) fn nodes_with_work(&self) -> String {
        let busy = self.machines.iter().filter(|it| it.hardware.has_work);
        busy.map(|machine| format!("{}\n", machine.name)).collect()
    }
}
