//! Compares a machine's GPUs and InfiniBand ports with what its pool expects.

use std::collections::BTreeMap;

use muster_proto::v1::{Facts, Step};

use crate::model::{Reason, Revision};
use crate::render::templates::Scope;
use crate::render::{fabric, packages};
use crate::spec::{Infiniband, Link, PackageManager, Pool};

pub(crate) struct Fitness {
    /// The fabric that the pool asks for, if any.
    pub fabric: Option<Infiniband>,
    /// The steps that set the ports up. There are none while the ports fall short, so a running
    /// node keeps its `nccl.conf`.
    pub steps: Vec<Step>,
    /// What the machine lacks, in words.
    pub shortfall: Option<String>,
}

/// Installs the programs for the fabric test and the topology labels, where they are missing.
pub(crate) fn tools(pool: &Pool, scope: &Scope) -> Result<Vec<Step>, Reason> {
    let Some(wanted) = pool.fabric() else {
        return Ok(Vec::new());
    };
    let mut tools = Vec::new();
    if wanted.test.is_some() {
        tools.push("perftest ib_write_bw");
        // Debian's perftest only recommends the drivers that it needs.
        if packages::manager(scope)? == Some(PackageManager::Apt) {
            tools.push("ibverbs-providers ib_write_bw");
        }
    }
    if pool.topology_labels.is_some() && wanted.link() == Link::Infiniband {
        tools.push("infiniband-diags ibnetdiscover");
    }
    if tools.is_empty() {
        return Ok(Vec::new());
    }
    packages::install(scope, "fabric-tools", &BTreeMap::new(), &tools)
}

pub(crate) fn inspect(pool: &Pool, facts: &Facts, revision: Revision) -> Fitness {
    let mut lacks = Vec::new();
    if let Some(gpus) = pool.expected_gpus()
        && facts.gpus < gpus
    {
        lacks.push(format!("it has {} of {gpus} GPUs", facts.gpus));
    }

    let wanted = if revision >= Revision::SECOND {
        pool.fabric()
    } else {
        pool.first_fabric()
    };
    let mut steps = Vec::new();
    if let Some(wanted) = &wanted {
        match fabric::choose(wanted, &fabric::ports_at(revision, &facts.rdma_ports)) {
            Ok(chosen) => steps.extend(chosen.steps_at(revision, wanted)),
            Err(lack) => lacks.push(lack),
        }
    }
    let shortfall = (!lacks.is_empty()).then(|| lacks.join(", and "));
    Fitness {
        fabric: wanted,
        steps,
        shortfall,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_machine_falls_short_only_with_fewer_gpus_than_its_pool_expects() {
        let pool: Pool = serde_json::from_str(r#"{"roles": ["worker"], "gpus": 8}"#).unwrap();
        let shortfall = |gpus| {
            inspect(
                &pool,
                &Facts {
                    gpus,
                    ..Facts::default()
                },
                Revision::LATEST,
            )
            .shortfall
        };
        assert_eq!(shortfall(7).as_deref(), Some("it has 7 of 8 GPUs"));
        assert_eq!(shortfall(8), None);
    }
}
