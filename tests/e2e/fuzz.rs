//! Seeded mutations of good input, for every parser that is muster's own. None may panic, and none
//! may quote a secret. `MUSTER_FUZZ_ROUNDS` runs more.

use std::collections::BTreeMap;

use muster::backup::Backup;
use muster::credential::Credential;
use muster::secrets::Secrets;
use muster_core::model::{JoinSecrets, Time};
use muster_core::planner::{Application, Planner};
use muster_core::render::{haproxy, kubeconfig};
use muster_core::spec::Override;
use muster_proto::token::Claims;
use muster_proto::v1::probe_value::Outcome;
use muster_proto::v1::step::Action;
use muster_proto::v1::{
    Facts, Hello, Instance, InterfaceAddress, ProbeValue, RdmaPort, Report, Text,
};
use muster_proto::{CoordinatorAddress, Digest, Host, Identity, PoolToken, Secret, capability};

use crate::formats::fixture;

const PIECES: [&str; 28] = [
    "\n",
    "\r\n",
    "\0",
    "\t",
    " ",
    ": ",
    "- ",
    "&a ",
    "*a",
    "<<: ",
    "{{",
    "}}",
    "{%",
    "[",
    "]",
    "'",
    "\"",
    "\\",
    "é",
    "\u{feff}",
    "_",
    "..",
    "/",
    "-1",
    "0",
    "18446744073709551616",
    "null",
    "|",
];

fn rounds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("MUSTER_FUZZ_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}

fn mutate(text: &str, rng: &mut fastrand::Rng) -> String {
    let mut chars = Vec::from_iter(text.chars());
    for _ in 0..rng.usize(1..4) {
        let start = rng.usize(..=chars.len());
        let end = (start + rng.usize(..12)).min(chars.len());
        let copy = chars[rng.usize(..=start)..start]
            .iter()
            .take(60)
            .copied()
            .collect();
        match rng.u8(..8) {
            0 => chars.truncate(start),
            1 => drop(chars.splice::<_, Vec<_>>(start..start, copy)),
            2 | 3 => drop(chars.drain(start..end)),
            _ => drop(chars.splice(start..end, PIECES[rng.usize(..PIECES.len())].chars())),
        }
    }
    String::from_iter(chars)
}

fn fuzz(sample: &str, usual_rounds: u64, parse: impl Fn(&str) + std::panic::RefUnwindSafe) {
    for seed in rounds(usual_rounds) {
        let input = mutate(sample, &mut fastrand::Rng::with_seed(seed));
        assert!(
            std::panic::catch_unwind(|| parse(&input)).is_ok(),
            "seed {seed}: {input:?}"
        );
    }
}

#[test]
fn no_spec_or_override_makes_check_panic() {
    let spec = fixture("cluster.yaml");
    let demo = include_str!("../../examples/crusoe-rke2/cluster.yaml");
    for sample in [&spec, demo] {
        fuzz(sample, 600, |text| {
            drop(muster_core::check("fuzz", text, &[]).map_err(|problems| problems.to_string()))
        });
    }
    fuzz(r"pools.gpu.labels.a\.b/c={x: [1.30, 0640]}", 300, |text| {
        drop(
            text.parse::<Override>()
                .map(|set| muster_core::check("fuzz", demo, &[set])),
        )
    });
}

#[test]
fn no_token_address_or_stored_file_makes_a_parser_panic_or_quote_a_secret() {
    let (token, secrets) = (
        fixture("token"),
        Secrets::parse(&fixture("muster.secrets")).unwrap(),
    );
    let mac = token.trim().rsplit('_').next().unwrap();
    fuzz(&token, 3000, |text| match text.parse::<PoolToken>() {
        Ok(changed) => assert!(
            changed.verify(&secrets.token_key).is_none()
                || changed.unverified_claims()
                    == token.parse::<PoolToken>().unwrap().unverified_claims()
        ),
        Err(error) => assert!(!error.to_string().contains(mac)),
    });
    fuzz("[2001:db8::1]:7443", 3000, |text| {
        if let Ok(address) = text.parse::<CoordinatorAddress>() {
            assert_eq!(
                address
                    .to_string()
                    .parse::<CoordinatorAddress>()
                    .unwrap()
                    .to_string(),
                address.to_string()
            );
        }
    });
    fuzz("muster://node/pool/name", 3000, |text| {
        drop(text.parse::<Identity>())
    });
    fuzz(&fixture("muster.secrets"), 1000, |text| {
        assert!(
            Secrets::parse(text)
                .err()
                .is_none_or(|error| !error.to_string().contains(secrets.token_key.expose()))
        )
    });
    fuzz(&fixture("ada.operator"), 1000, |text| {
        drop(Credential::parse(text))
    });
    fuzz(&fixture("backup"), 300, |text| {
        drop(Backup::open(text, &secrets))
    });
    let config = haproxy::config(
        &[haproxy::API],
        &[("head-0".parse().unwrap(), [10, 0, 0, 1].into())].into(),
        false,
    )
    .unwrap();
    fuzz(&config, 1000, |text| drop(haproxy::backends_in(text)));
    let admin = "clusters: [{cluster: {certificate-authority-data: YQ==}}]\nusers: [{user: {client-certificate-data: YQ==, client-key-data: YQ==}}]";
    fuzz(admin, 1000, |text| {
        drop(kubeconfig::for_operator(
            &Secret::new(text),
            "a",
            &Host::Ip([10, 0, 0, 1].into()),
            false,
        ))
    });
}

const HOSTILE: &str = "x\n  INJECTED: $(INJECTED) `INJECTED`/../INJECTED";

fn hostile_facts() -> Facts {
    let text = || HOSTILE.to_owned();
    let port = RdmaPort {
        device: text(),
        link_layer: "InfiniBand".into(),
        state: "ACTIVE".into(),
        ..RdmaPort::default()
    };
    let address = |address: &str| InterfaceAddress {
        interface: text(),
        address: address.into(),
        default_route: true,
    };
    Facts {
        hostname: text(),
        fqdn: text(),
        architecture: "x86_64".into(),
        coordinators: vec![text()],
        addresses: vec![address(HOSTILE), address("10.0.0.1")],
        rdma_ports: vec![
            RdmaPort {
                device: "mlx5_0".into(),
                ..port.clone()
            },
            port,
        ],
        instance: Some(Instance {
            id: text(),
            zone: text(),
            ..Instance::default()
        }),
        ..Facts::default()
    }
}

/// Every node answers every probe with something like what one of them expects.
#[test]
fn no_report_makes_the_planner_panic_and_no_fact_gets_into_a_command_a_path_or_a_setting() {
    let ca = serde_json::from_str::<serde_json::Value>(&fixture("muster.secrets")).unwrap()["ca"]["certificate"].as_str().unwrap().to_owned();
    let members = r#"{"header":{"member_id":"1"},"members":[{"ID":"1","id":1,"name":"heads","peerURLs":["https://10.0.0.1:2380"]}]}"#;
    let running = fixture("agent/running.json");
    let answers = [
        "",
        "member\n",
        "founding",
        &ca,
        members,
        &running,
        "heads\tTrue\t\t\n",
        "v1.34.3",
        HOSTILE,
    ];
    let mut steps_seen = 0;
    for seed in rounds(60) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let distro = [
            "kubeadm, version: v1.34.3",
            "rke2, version: v1.34.3+rke2r1",
            "k3s, version: v1.34.3+k3s1",
        ][seed as usize % 3];
        let spec = format!(
            "version: 1\nname: a\nkubernetes: {{distro: {distro}}}\nnetwork: {{proxy: {{http: 'http://proxy:3128'}}}}\n\
             pools: {{lb: {{roles: [load-balancer]}}, heads: {{roles: [control-plane, etcd]}}, gpu: {{roles: [worker], infiniband: {{ports: 1}}}}}}"
        );
        let (spec, mut now) = (
            muster_core::check("fuzz", &spec, &[]).unwrap().spec,
            Time(1 << 40),
        );
        let mut planner = Planner::new(
            spec.clone(),
            JoinSecrets {
                server_token: Secret::new("server"),
                agent_token: Secret::new("agent"),
            },
            now,
        );
        planner.apply(spec, Default::default(), false, now).unwrap();
        let mut reports = BTreeMap::new();
        for name in ["lb", "heads", "gpu"] {
            let (key, token) = (
                Digest::of(name),
                Ok(Claims {
                    pool: name.parse().unwrap(),
                    generation: 1,
                    expires: None,
                    node: None,
                    ca: Digest::of(""),
                }),
            );
            let application = Application {
                key,
                name: name.parse().unwrap(),
                full_name: None,
                source: [10, 0, 0, 1].into(),
                address: None,
                machine_ids: Vec::new(),
                token,
                previous: None,
            };
            planner.enrol(application, now).unwrap();
            let hello = Hello {
                capabilities: capability::SUPPORTED
                    .iter()
                    .map(ToString::to_string)
                    .collect(),
                ..Hello::default()
            };
            reports.insert(
                planner.attach(key, hello).unwrap(),
                Report {
                    facts: Some(hostile_facts()),
                    ..Report::default()
                },
            );
        }
        for round in 0..12 {
            now = now + muster_core::planner::TICK;
            reports
                .iter()
                .for_each(|(name, report)| planner.report(name, report.clone(), now));
            for (name, assignment) in planner
                .decide(now, &mut |bytes| rng.fill(bytes))
                .assignments
            {
                for step in assignment
                    .plan
                    .iter()
                    .flat_map(|plan| &plan.steps)
                    .chain(assignment.tasks.iter().flat_map(|task| &task.steps))
                {
                    let written = if let Some(Action::File(file)) = &step.action {
                        file.content.as_ref().map(Text::expose)
                    } else {
                        None
                    };
                    assert!(
                        !format!("{step:?}{written:?}").contains("INJECTED"),
                        "seed {seed}: {step:?} {written:?}"
                    );
                    steps_seen += 1;
                }
                for probe in assignment.probes {
                    let answer = answers[rng.usize(..answers.len())];
                    let text = if rng.bool() {
                        mutate(answer, &mut rng)
                    } else {
                        answer.to_owned()
                    };
                    let (outcome, text) =
                        if round < 4 && !probe.name.contains("version") || rng.bool() {
                            (Outcome::Absent, String::new())
                        } else {
                            (Outcome::Found, text)
                        };
                    reports.get_mut(&name).unwrap().probes.insert(
                        probe.name,
                        ProbeValue {
                            outcome: outcome.into(),
                            text,
                            http_status: 200,
                            sample: round,
                            ..ProbeValue::default()
                        },
                    );
                }
            }
            drop((
                planner.status(now),
                planner.overview(),
                Vec::from_iter(reports.keys().map(|name| planner.explain(name, now))),
            ));
        }
    }
    assert!(steps_seen > 1000, "only {steps_seen} steps were made");
}
