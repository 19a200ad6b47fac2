//! What must hold for the task of every intent, in every distro.

use std::collections::BTreeMap;

use muster_proto::Secret;
use muster_proto::v1::{Assignment, Facts, Task};

use super::*;
use crate::model::{Credential, Marks, Running, SnapshotFile, SnapshotOccasion, Time};
use crate::render::templates::Subject;

fn snapshot(spec: &Spec, files: BTreeMap<String, SnapshotFile>) -> Snapshot {
    Snapshot {
        name: "saved".to_owned(),
        cluster: spec.name.clone(),
        ca: ClusterCa {
            id: Digest::of("ca"),
            pem: String::new(),
        },
        epoch: Epoch::FIRST,
        distro: spec.kubernetes.distro,
        version: spec.kubernetes.version.clone().unwrap(),
        endpoint: "api.example".parse().unwrap(),
        foundation: spec.foundation(),
        taken: Time(0),
        occasion: SnapshotOccasion::Request,
        node: "other".parse().unwrap(),
        servers: Default::default(),
        files,
    }
}

fn intents(spec: &Spec) -> Vec<Intent> {
    let node: NodeName = "other".parse().unwrap();
    let credential = Credential::default();
    let epoch = Epoch::FIRST.next(Time(7));
    let failed_upgrade = Running {
        settings: None,
        version: "v1.34.3".parse().unwrap(),
        endpoint: "old.example".parse().unwrap(),
        foundation: spec.foundation(),
        local_balancer: false,
    };
    let old = Marks {
        taints: ["gone=1:NoSchedule".to_owned()].into(),
        ..Marks::default()
    };
    vec![
        Intent::Found(credential.clone()),
        Intent::Confirm,
        Intent::Join {
            credential: credential.clone(),
            resume: false,
            registered: false,
        },
        Intent::SetAside,
        Intent::Reset,
        Intent::Mint(credential),
        Intent::Evict {
            node: node.clone(),
            member: Some(1),
        },
        Intent::Restart {
            from: Some(failed_upgrade),
            leads: true,
        },
        Intent::Stop,
        Intent::Dismiss {
            node: node.clone(),
            member: 1,
        },
        Intent::Supersede(epoch),
        Intent::Restore {
            epoch,
            snapshot: Box::new(snapshot(spec, BTreeMap::new())),
            revision_bump: 1,
        },
        Intent::Recover {
            epoch,
            revision_bump: 1,
        },
        Intent::Reconnect {
            epoch,
            registered: true,
        },
        Intent::Uncordon(vec![node.clone()]),
        Intent::Label {
            pool: "workers".parse().unwrap(),
            nodes: vec![node],
            old,
            new: Marks::default(),
        },
    ]
}

/// The task of each intent, for a server and for a worker. Its id names all three.
fn tasks(distro: &str, version: &str) -> Vec<Task> {
    let text = format!(
        "version: 1\nname: x\nendpoint: {{internal: api.example}}\n\
         kubernetes: {{distro: {distro}, version: {version}}}\n\
         pools: {{servers: {{roles: [control-plane, etcd]}}, workers: {{roles: [worker]}}}}"
    );
    let spec = &crate::check("spec", &text, &[]).unwrap().spec;
    let lifecycle = of(spec).lifecycle().unwrap();
    let endpoint = spec.endpoint.internal.as_ref().unwrap();
    let name = &"node".parse().unwrap();
    let address = IpAddr::from([10, 0, 0, 2]);
    let secrets = JoinSecrets {
        server_token: Secret::new("s"),
        agent_token: Secret::new("a"),
    };
    let inputs = Inputs::default();
    let rosters = Default::default();
    let facts = Facts::default();
    let probes = BTreeMap::new();
    let journal = BTreeMap::new();

    let mut tasks = Vec::new();
    for (pool_name, pool) in &spec.pools {
        let subject = Subject {
            name,
            pool: pool_name,
            facts: &facts,
            address: Ok(address),
        };
        let probes = Probes(&probes);
        let target = Target {
            place: Place {
                spec,
                pool,
                name,
                probes,
                sandboxed: false,
                member: true,
            },
            scope: Scope::of_cluster(spec, &inputs, Ok(endpoint.clone()), &rosters)
                .for_node(subject),
            journal: &journal,
            address,
            addresses: vec![address],
            external_address: None,
            provider_id: None,
            endpoint,
            secrets: &secrets,
            ca: None,
            epoch: Default::default(),
            etcd_peer: None,
            founder: false,
        };
        for intent in intents(spec) {
            let id = format!("{distro}, {pool_name}, {}", intent.activity());
            let interruption = lifecycle.interruption(&intent).into();
            let record = TaskRecord {
                id: "task".to_owned(),
                intent,
                issued: Time(0),
            };
            tasks.push(Task {
                id,
                steps: lifecycle.task(&target, &record),
                interruption,
            });
        }
    }
    tasks
}

#[test]
fn every_task_names_its_interruption_and_needs_nothing_that_the_first_agents_lack() {
    let distros = [
        ("kubeadm", "v1.35.7"),
        ("rke2", "v1.35.7+rke2r1"),
        ("k3s", "v1.35.7+k3s1"),
    ];
    for task in distros
        .into_iter()
        .flat_map(|(distro, version)| tasks(distro, version))
    {
        let id = task.id.clone();
        assert_eq!(task.interruption(), task.implied_interruption(), "{id}");
        let needs = Assignment {
            tasks: vec![task],
            ..Assignment::default()
        }
        .needs();
        for later in ["task.interruption", "step.keeps-output"] {
            assert!(!needs.contains(later), "{id} needs {later}");
        }
    }
}

#[test]
fn kubeadm_makes_a_new_api_certificate_in_the_folder_that_its_script_is_given() {
    let tasks = tasks("kubeadm", "v1.35.7");
    let restart = tasks
        .iter()
        .find(|task| task.id.starts_with("kubeadm, servers, restarting"));
    let steps = &restart.unwrap().steps;
    let at = steps
        .iter()
        .position(|step| step.name == "command:api-certificate")
        .unwrap();
    let Some(Action::File(config)) = &steps[at - 1].action else {
        panic!("{steps:?}")
    };
    let Some(Action::Command(script)) = &steps[at].action else {
        panic!("{steps:?}")
    };
    let [.., path, folder] = &script.argv[..] else {
        panic!("{script:?}")
    };
    assert_eq!(config.path, *path);

    let text = config.content.as_ref().unwrap().expose();
    let cluster: serde_json::Value =
        serde_saphyr::from_str(text.split("---\n").nth(1).unwrap()).unwrap();
    assert_eq!(cluster["kind"], "ClusterConfiguration");
    assert_eq!(cluster["certificatesDir"], *folder);
}

#[test]
fn rke2_stays_disabled_during_a_reset_which_a_later_try_does_not_repeat() {
    let tasks = tasks("rke2", "v1.35.7+rke2r1");
    for activity in ["servers, restoring", "servers, becoming"] {
        let task = tasks.iter().find(|task| task.id.contains(activity));
        let steps = &task.unwrap().steps;
        let at = |name: &str| steps.iter().position(|step| step.name == name).unwrap();
        let disabled = &steps[at("stop:rke2-server")..at("enable:rke2-server")];
        assert!(at("disable:rke2-server") < at("stop:rke2-server"));

        let restore = at("command:restore-etcd");
        assert!(disabled.contains(&steps[restore]));
        // Each step that may be skipped comes before the one that records it as done.
        for (index, step) in steps.iter().enumerate() {
            if step.unless_exists.contains("/server/db/muster-") {
                assert!(index <= at(&format!("file:{}", step.unless_exists)));
            }
        }
        assert!(steps[restore].unless_exists.contains("/server/db/muster-"));
    }
}

#[test]
fn k3s_refuses_a_snapshot_that_was_made_under_another_token() {
    let text = "version: 1\nname: x\nkubernetes: {distro: k3s, version: v1.35.7+k3s1}\n\
                pools: {servers: {roles: [control-plane, etcd]}}";
    let spec = &crate::check("spec", text, &[]).unwrap().spec;
    let token = SnapshotFile {
        sha256: Digest::of("then\n"),
        size: 5,
    };
    let saved = snapshot(spec, [("token".to_owned(), token)].into());
    let with_token = |password: &str| {
        let secrets = JoinSecrets {
            server_token: Secret::new(password),
            agent_token: Secret::new("a"),
        };
        let k3s = of(spec).lifecycle().unwrap();
        k3s.can_restore(spec, &Inputs::default(), &secrets, &saved)
    };
    assert_eq!(with_token("then"), Ok(()));
    assert!(with_token("now").unwrap_err().contains("kubernetes.token"));
}
