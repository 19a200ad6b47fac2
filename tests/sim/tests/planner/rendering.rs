//! What reaches the machines, as snapshots.

use std::collections::BTreeMap;

use muster_core::distro::{self, Place, Target, Watch};
use muster_core::model::{Inputs, Membership, Probes};
use muster_core::render::haproxy;
use muster_core::render::probe::Pace;
use muster_core::render::templates::{Scope, Subject};
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::step::Action;
use muster_proto::v1::{Facts, ProbeValue, Step};

use crate::sim::{self, Sim};

static NO_PROBES: BTreeMap<String, ProbeValue> = BTreeMap::new();

fn show(steps: &[Step]) -> String {
    let show = |step: &Step| match step.action.as_ref().unwrap() {
        Action::File(file) => format!(
            "## {} ({:o})\n{}",
            step.name,
            file.mode,
            file.content.as_ref().unwrap().masked()
        ),
        Action::Fetch(fetch) => {
            format!(
                "## {} by {} to {}\n",
                fetch.url, fetch.checksums_url, fetch.path
            )
        }
        Action::Command(command) if command.argv[2..].iter().any(|word| word.starts_with("#!")) => {
            format!("## {}\n", command.argv[3..].join(" "))
        }
        Action::Command(command) => format!("## {}\n", command.argv.join(" ")),
        _ => format!("## {}\n", step.name),
    };
    steps.iter().map(show).collect()
}

#[test]
fn kubeadm_gets_the_users_settings_merged_over_the_generated_ones() {
    let mut spec = sim::spec(
        "endpoint: {external: 203.0.113.10, sans: [k8s.example.com]}\npools:\n  lb: {roles: [load-balancer]}\n  \
         heads: {roles: [control-plane, etcd], count: 2}\n  \
         workers: {roles: [worker], labels: {tier: no, node-role.kubernetes.io/gpu: ''}, taints: ['gpu=yes:NoSchedule'], \
         config: {KubeletConfiguration: {maxPods: 42}}}",
    );
    let own = serde_json::json!({
        "ClusterConfiguration": {"apiServer": {"certSANs": ["extra.example.com"]}},
        "KubeletConfiguration": {"maxPods": 200, "failSwapOn": false},
        "nodeRegistration": {"kubeletExtraArgs": [{"name": "v", "value": "2"}]},
    });
    spec.kubernetes.config = own.as_object().unwrap().clone();
    let sim = Sim::formed(spec);
    for (node, task) in [
        ("heads-0", "kubeadm-init"),
        ("heads-1", "kubeadm-join"),
        ("workers-0", "kubeadm-join"),
    ] {
        let mut sent = sim
            .sent
            .iter()
            .filter(|(name, _)| name.as_str() == node)
            .map(|(_, assignment)| assignment);
        let assignment = sent
            .find(|it| {
                it.tasks
                    .iter()
                    .flat_map(|task| &task.steps)
                    .any(|step| step.name.ends_with(task))
            })
            .unwrap();
        let (task, token_id) = (
            &assignment.tasks[0],
            &sim.store
                .cluster
                .worker_credential
                .as_ref()
                .unwrap()
                .token_id,
        );
        let plan = assignment
            .plan
            .iter()
            .flat_map(|plan| &plan.steps)
            .filter(|step| !step.name.ends_with("/kubeadm.yaml"));
        let steps: Vec<_> = plan
            .chain(&task.steps)
            .filter(|step| !step.name.ends_with("ca.crt"))
            .cloned()
            .collect();
        insta::assert_snapshot!(
            node,
            show(&steps)
                .replace(&task.id, "TASK")
                .replace(token_id, "ID")
        );
    }
}

#[test]
fn rke2_and_k3s_give_each_role_its_own_keys_and_token() {
    for (distro, version) in [("rke2", "v1.35.7+rke2r1"), ("k3s", "v1.35.7+k3s1")] {
        let text = format!(
            "version: 1\nname: x\nendpoint: {{internal: 'fd00::1'}}\n\
             kubernetes: {{distro: {distro}, version: {version}, config: {{tls-san: extra, write-kubeconfig-mode: 0640, debug: true}}}}\n\
             pools: {{etcd: {{roles: [etcd]}}, api: {{roles: [control-plane]}}, gpu: {{roles: [worker], labels: {{a: 1.30}}}}}}"
        );
        let spec = muster_core::check("spec", &text, &[]).unwrap().spec;
        let (endpoint, secrets, name) = (
            spec.endpoint.internal.clone().unwrap(),
            sim::join_secrets(),
            "n".parse().unwrap(),
        );
        let mut shown = String::new();
        for (pool_name, pool) in &spec.pools {
            let (address, etcd_peer, founder) = (
                [10, 0, 0, 2].into(),
                Some([10, 0, 0, 3].into()),
                pool_name.as_str() == "etcd",
            );
            let (inputs, rosters, journal) =
                (Inputs::default(), Default::default(), Default::default());
            let facts = Facts {
                architecture: "aarch64".into(),
                ..Facts::default()
            };
            let subject = Subject {
                name: &name,
                pool: pool_name,
                facts: &facts,
                address: Ok(address),
            };
            let mut place = Place {
                spec: &spec,
                pool,
                name: &name,
                probes: Probes(&NO_PROBES),
                sandboxed: false,
                member: false,
            };
            // A blank machine whose /usr/local is read-only.
            let watch = Watch {
                place,
                membership: Membership::Blank,
                outdated: false,
                observer: None,
                listed: false,
                pace: Pace::Eager,
            };
            let absent = ProbeValue {
                outcome: Outcome::Absent.into(),
                ..ProbeValue::default()
            };
            let probes = distro::of(&spec)
                .probes(&watch)
                .into_iter()
                .map(|probe| (probe.name, absent.clone()))
                .collect();
            place.probes = Probes(&probes);
            let target = Target {
                place,
                scope: Scope::of_cluster(&spec, &inputs, Ok(endpoint.clone()), &rosters)
                    .for_node(subject),
                journal: &journal,
                address,
                addresses: vec![address],
                external_address: None,
                provider_id: None,
                endpoint: &endpoint,
                secrets: &secrets,
                ca: None,
                epoch: Default::default(),
                etcd_peer,
                founder,
            };
            let steps = distro::of(&spec).prepare(&target).unwrap();
            let Some(Action::File(join)) = &steps[0].action else {
                panic!("{steps:?}")
            };
            assert_eq!(
                join.content
                    .as_ref()
                    .unwrap()
                    .expose()
                    .contains("server-password"),
                pool.is_server()
            );
            if !pool.is_server() {
                shown += &format!(
                    "# installing\n{}",
                    show(
                        &distro::of(&spec)
                            .install(place, &target.scope, &journal)
                            .unwrap()
                    )
                );
            }
            shown += &format!("# pool {pool_name}\n{}", show(&steps));
        }
        insta::assert_snapshot!(distro, shown);
    }
}

#[test]
fn haproxy_can_tell_its_backends_from_its_own_config() {
    let backends = [("a", "fd00::2"), ("b.example", "10.0.0.1")]
        .map(|(name, ip)| (name.parse().unwrap(), ip.parse().unwrap()))
        .into();
    let config = haproxy::config(&[haproxy::API], &backends, true).unwrap();
    assert_eq!(haproxy::backends_in(&config), backends);
    assert!(haproxy::backends_in("backend own\n  server a 10.0.0.1:80\n").is_empty());
    insta::assert_snapshot!(config);
}
