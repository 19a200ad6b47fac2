//! Renders every file and hook for made-up nodes, so that `check` finds what would fail on real ones.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use muster_proto::v1::{Facts, Instance, InterfaceAddress, OperatingSystem};
use muster_proto::{Host, NodeName, PoolName};
use serde_json::Value;

use super::layout::Layout;
use super::templates::{self, Rosters, Scope, Subject};
use super::{addons, clashes, fabric, files, hooks, packages, proxy, system};
use crate::model::{Inputs, Reason};
use crate::spec::{DistroName, Layer, Pool, Problem, Settings, Spec};

const SAMPLE_ADDRESS: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));
/// Enough for nearly every template, and quick to render for each entry of `nodes`.
const FEW_SAMPLE_NODES: u32 = 100;
const MAX_SAMPLE_NODES: u32 = 10_000;

pub fn rehearse(spec: &Spec, inputs: &Inputs) -> Vec<Problem> {
    rehearse_until(spec, inputs, &|| false)
}

/// The same, except that it ends with a problem once nobody waits for it.
pub(crate) fn rehearse_until(
    spec: &Spec,
    inputs: &Inputs,
    is_abandoned: &dyn Fn() -> bool,
) -> Vec<Problem> {
    let problems = rehearse_with(spec, inputs, &BTreeSet::new(), is_abandoned);
    if problems.is_empty() {
        return problems;
    }
    // A template may name a node beyond the first few, such as `pools.gpu[127]`.
    let mut large_pools = pools_in_templates(spec, inputs);
    large_pools.retain(|name| {
        spec.pools
            .get(name)
            .is_some_and(|pool| pool.count > FEW_SAMPLE_NODES)
    });
    if large_pools.is_empty() {
        problems
    } else {
        rehearse_with(spec, inputs, &large_pools, is_abandoned)
    }
}

fn rehearse_with(
    spec: &Spec,
    inputs: &Inputs,
    whole_pools: &BTreeSet<PoolName>,
    is_abandoned: &dyn Fn() -> bool,
) -> Vec<Problem> {
    let Ok(sample) = "sample".parse::<NodeName>() else {
        return Vec::new();
    };
    let roster = |(name, pool): (&PoolName, &Pool)| {
        let most = if whole_pools.contains(name) {
            MAX_SAMPLE_NODES
        } else {
            FEW_SAMPLE_NODES
        };
        (
            name.clone(),
            vec![(sample.clone(), SAMPLE_ADDRESS); pool.count.min(most) as usize],
        )
    };
    let rosters: Rosters = spec.pools.iter().map(roster).collect();
    let facts = sample_facts();
    let cluster = Scope::of_cluster(spec, inputs, Ok(Host::Ip(SAMPLE_ADDRESS)), &rosters);
    // Many nodes share a layout, whose paths need only one look.
    let mut path_faults = BTreeMap::new();
    let mut faults = |pool: &PoolName, name: &NodeName| {
        if is_abandoned() {
            return vec!["the check was given up".to_owned()];
        }
        let node = Subject {
            name,
            pool,
            facts: &facts,
            address: Ok(SAMPLE_ADDRESS),
        };
        let scope = cluster.clone().for_node(node);
        let layout = Layout::of(&scope);
        let mut faults = node_faults(&scope, pool, name);
        faults.extend(clashes::with_muster(&scope, pool, &layout));
        let of_paths = path_faults.entry(Arc::as_ptr(&layout));
        faults.extend_from_slice(of_paths.or_insert_with(|| clashes::of_paths(&layout)));
        faults
    };
    let mut problems = Vec::new();
    // A fault of the cluster's own layer is the same in every pool, and is reported once.
    let mut seen = BTreeSet::new();
    let mut refuse = |path: [&str; 2], faults: Vec<String>| {
        for fault in faults {
            if seen.insert(fault.clone()) {
                problems.push(Problem::error(&path, fault));
            }
        }
    };
    for pool in spec.pools.keys() {
        refuse(["pools", pool.as_str()], faults(pool, &sample));
    }
    // A node's pool is not known offline, so its entry must work in at least one.
    for name in spec.nodes.keys() {
        let mut by_pool = Vec::new();
        for pool in spec.pools.keys() {
            by_pool.push(faults(pool, name));
            if by_pool.last().is_some_and(Vec::is_empty) {
                break;
            }
        }
        let fewest = by_pool.into_iter().min_by_key(Vec::len);
        refuse(["nodes", name.as_str()], fewest.unwrap_or_default());
    }
    for (index, addon) in spec.addons.iter().enumerate() {
        if let Err(reason) = addons::render(&cluster, addon) {
            refuse(["addons", &index.to_string()], vec![fault(reason)]);
        }
    }
    problems
}

/// Renders everything that one node would get, and says what fails.
fn node_faults(scope: &Scope, pool: &PoolName, name: &NodeName) -> Vec<String> {
    let spec = scope.spec;
    let empty_journal = BTreeMap::new();
    let mut failures = vec![
        Layout::of(scope).render(scope).err(),
        system::hosts(scope, &empty_journal).err(),
        packages::steps(scope, &empty_journal).err(),
    ];
    for hook in scope.layers.iter().flat_map(|layer| layer.hooks) {
        failures.push(hooks::steps(scope, hook).err());
    }
    let configs = templated_configs(spec, pool, name);
    failures.extend([
        scope.external_address().err(),
        scope.provider_id().err(),
        scope
            .render_values("`registries`", &spec.kubernetes.registries)
            .err(),
        configs
            .iter()
            .find_map(|config| scope.render_values("`config`", config).err()),
        proxy::environment(scope).err(),
    ]);
    if let Some(wanted) = spec.pools.get(pool).and_then(Pool::fabric) {
        failures.push(fabric::topology(&wanted, scope.inputs).err());
    }
    failures.into_iter().flatten().map(fault).collect()
}

/// Each `config` that applies to a node, if the distro fills them in. kubeadm's are no templates.
fn templated_configs<'a>(spec: &'a Spec, pool: &PoolName, node: &NodeName) -> Vec<&'a Settings> {
    if spec.kubernetes.distro == DistroName::Kubeadm {
        return Vec::new();
    }
    let mut configs = vec![&spec.kubernetes.config];
    configs.extend(spec.pools.get(pool).map(|pool| &pool.config));
    configs.extend(spec.nodes.get(node).map(|node| &node.config));
    configs
}

fn sample_facts() -> Facts {
    let [
        hostname,
        cloud,
        id,
        region,
        zone,
        dmi_vendor,
        dmi_product,
        dmi_serial,
        dmi_uuid,
    ] = ["sample"; 9].map(str::to_owned);
    Facts {
        hostname,
        fqdn: "sample.example.com".into(),
        architecture: "x86_64".into(),
        addresses: vec![InterfaceAddress {
            address: SAMPLE_ADDRESS.to_string(),
            ..InterfaceAddress::default()
        }],
        os: Some(OperatingSystem {
            id: "debian".into(),
            version: "12".into(),
            ..OperatingSystem::default()
        }),
        instance: Some(Instance {
            cloud,
            id,
            region,
            zone,
            dmi_vendor,
            dmi_product,
            dmi_serial,
            dmi_uuid,
        }),
        ..Facts::default()
    }
}

fn fault(reason: Reason) -> String {
    if let Reason::Template { what, fault } = reason {
        format!("{what}: {fault}")
    } else {
        reason.to_string()
    }
}

/// The pools whose nodes any template looks at.
pub fn pools_in_templates(spec: &Spec, inputs: &Inputs) -> BTreeSet<PoolName> {
    let mut pools = BTreeSet::new();
    for_each_template(spec, inputs, |bytes| {
        let text = muster_proto::encoding::decode_lossily(bytes);
        pools.extend(templates::pools_used(spec, &text).cloned());
    });
    pools
}

/// Visits every text in the spec and its sources that is filled in as a template.
fn for_each_template(spec: &Spec, inputs: &Inputs, mut visit: impl FnMut(&[u8])) {
    // These collect the keys that are one template each, and the maps whose texts all are.
    let mut texts: Vec<&String> = Vec::from_iter(&spec.kubernetes.provider_id);
    let mut maps = vec![&spec.kubernetes.registries, &spec.kubernetes.config];

    for Layer { host, hooks, .. } in spec.layers() {
        texts.extend(host.hosts.values());
        texts.extend(host.repositories.values().map(|repository| &repository.url));
        for placement in host.files.values().filter(|placement| placement.template) {
            let Ok(resolved) = files::resolve(placement, inputs) else {
                continue;
            };
            for (_, body) in resolved.files("") {
                visit(body.bytes);
            }
        }
        for hook in hooks.iter().filter(|hook| hook.template) {
            for script in hooks::scripts(hook, inputs) {
                visit(script.bytes);
            }
        }
    }
    for addon in spec.addons.iter().filter(|addon| addon.template) {
        for manifest in addons::manifests(addon, inputs) {
            visit(manifest);
        }
        for source in addon.chart.iter().flat_map(|chart| &chart.values_files) {
            visit(inputs.file(source).unwrap_or_default());
        }
        maps.extend(addon.chart.as_ref().map(|chart| &chart.values));
    }
    for pool in spec.pools.values() {
        texts.extend(&pool.external_address);
        maps.push(&pool.config);
    }
    for node in spec.nodes.values() {
        texts.extend(&node.external_address);
        maps.push(&node.config);
    }
    if let Some(proxy) = &spec.network.proxy {
        texts.extend(&proxy.http);
        texts.extend(&proxy.https);
    }

    for text in texts {
        visit(text.as_bytes());
    }
    for map in maps {
        for text in templates::texts(&mut Value::Object(map.clone())) {
            visit(text.as_bytes());
        }
    }
}
