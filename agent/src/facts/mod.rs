//! What the agent can see of its machine. It reads files only, and asks no metadata service.

mod gpus;
mod instance;
mod machine;
mod network;
mod rdma;

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use muster_proto::v1::Facts;

pub use instance::fqdn;
pub use machine::{MachineIds, boot_id, hostname};

use crate::host::Host;
use crate::report::SharedReport;

/// How soon a late interface or a port that came up is noticed.
const REFRESH: Duration = Duration::from_secs(2);

/// What is costly to read and does not change.
#[derive(Default)]
struct Known {
    bridges: rdma::Bridges,
    pci_functions: Mutex<gpus::KnownFunctions>,
}

pub fn gather(host: &Host) -> Facts {
    gather_with(host, &Known::default())
}

fn gather_with(host: &Host, known: &Known) -> Facts {
    let functions = known.pci_functions.lock();
    let gpu_devices = gpus::find(host, &mut functions.unwrap_or_else(PoisonError::into_inner));
    Facts {
        hostname: hostname(host),
        architecture: std::env::consts::ARCH.to_owned(),
        sandboxed: host.is_sandboxed(),
        addresses: network::addresses(host),
        rdma_ports: rdma::ports(host, &known.bridges),
        gpus: u32::try_from(gpu_devices.len()).unwrap_or(u32::MAX),
        gpu_devices,
        os: Some(machine::operating_system(host)),
        instance: Some(instance::read(host)),
        fqdn: fqdn(host).unwrap_or_default(),
        ..Facts::default()
    }
}

pub async fn keep_fresh(host: Host, report: SharedReport) {
    let known = Arc::new(Known::default());
    loop {
        tokio::time::sleep(REFRESH).await;
        let host = host.clone();
        let known = known.clone();
        let gather = move || gather_with(&host, &known);
        let Ok(facts) = tokio::task::spawn_blocking(gather).await else {
            continue;
        };
        report.update(|report| {
            // These are the link's to set.
            let Facts {
                given_address,
                link_address,
                coordinators,
                ..
            } = report.facts.take().unwrap_or_default();
            report.facts = Some(Facts {
                given_address,
                link_address,
                coordinators,
                ..facts
            });
        });
    }
}
