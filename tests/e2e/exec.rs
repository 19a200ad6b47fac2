//! `muster exec`. An agent under `--root` runs nothing, so most nodes here are scripted clients of
//! the agents' protocol. The agent's own tests run real commands.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::{Arc, Mutex};

use muster_proto::capability;
use muster_proto::tls::ClientCredential;
use muster_proto::v1::agent_client::AgentClient;
use muster_proto::v1::enrol_response::Outcome;
use muster_proto::v1::{
    AgentMessage, EnrolRequest, ExecCommand, ExecOrder, ExecProgress, ExecResult, Hello,
    agent_message, coordinator_message, exec_result,
};
use muster_tests::loopback::{LIMIT, Site};
use muster_tests::programs::Background;
use muster_tests::until;
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::bare_spec;
use crate::trust::channel;

/// An enrolled machine, whose agent gives the same answer to every command.
struct Machine {
    name: String,
    key: String,
    certificate: Vec<u8>,
    capabilities: Vec<String>,
    answer: ExecProgress,
    /// Every command that it has been sent, on any connection.
    commands: Arc<Mutex<Vec<ExecCommand>>>,
    /// The last list of orders.
    orders: Arc<Mutex<Vec<ExecOrder>>>,
    /// Dropping this ends the connection.
    runtime: Option<Runtime>,
}

fn ending(stdout: &str, stderr: &str, code: i32) -> ExecProgress {
    ExecProgress {
        stdout: stdout.into(),
        stderr: stderr.into(),
        result: Some(ExecResult::new(exec_result::Kind::Exited, code)),
        ..ExecProgress::default()
    }
}

fn endless() -> ExecProgress {
    ExecProgress {
        stdout: "begun\n".into(),
        ..ExecProgress::default()
    }
}

fn runtime() -> Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(1).enable_all().build().unwrap()
}

impl Machine {
    fn enrol(site: &Site, name: &str, answer: ExecProgress) -> Self {
        let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ED25519).unwrap();
        let signing_request = rcgen::CertificateParams::default().serialize_request(&key);
        let request = EnrolRequest {
            certificate_request: signing_request.unwrap().der().to_vec(),
            ..crate::limits::request(name, &site.token("nodes"))
        };
        let enrol = async {
            AgentClient::new(channel(site, None).await)
                .enrol(request)
                .await
        };
        let outcome = runtime().block_on(enrol).unwrap().into_inner().outcome;
        let Some(Outcome::Admitted(issued)) = outcome else {
            panic!("{outcome:?}");
        };
        Self {
            name: name.into(),
            key: key.serialize_pem(),
            certificate: issued.certificate,
            capabilities: vec![capability::EXEC.into()],
            answer,
            commands: Arc::default(),
            orders: Arc::default(),
            runtime: None,
        }
    }

    fn connected(site: &Site, name: &str, answer: ExecProgress) -> Self {
        let mut machine = Self::enrol(site, name, answer);
        machine.connect(site);
        machine
    }

    fn connect(&mut self, site: &Site) {
        let runtime = self.runtime.insert(runtime());
        let credential = ClientCredential {
            certificate: self.certificate.clone().into(),
            key: rcgen::KeyPair::from_pem(&self.key).unwrap().into(),
        };
        let (messages, outgoing) = mpsc::unbounded_channel();
        let send = move |kind| messages.send(AgentMessage { kind: Some(kind) }).unwrap();
        send(agent_message::Kind::Hello(Hello {
            name: self.name.clone(),
            capabilities: self.capabilities.clone(),
            boot_id: self.name.clone(),
            ..Hello::default()
        }));
        let mut client = AgentClient::new(runtime.block_on(channel(site, Some(credential))));
        let attached = runtime.block_on(client.attach(UnboundedReceiverStream::new(outgoing)));
        let mut incoming = attached.unwrap().into_inner();
        let answer = self.answer.clone();
        let commands = self.commands.clone();
        let orders = self.orders.clone();
        runtime.spawn(async move {
            let _connection = client;
            let mut answered = BTreeSet::new();
            while let Ok(Some(message)) = incoming.message().await {
                let Some(coordinator_message::Kind::Exec(list)) = message.kind else {
                    continue;
                };
                orders.lock().unwrap().clone_from(&list.orders);
                for ExecOrder { id, command } in list.orders {
                    if !answered.insert((id, command.is_some())) {
                        continue;
                    }
                    let progress = match command {
                        Some(command) => {
                            commands.lock().unwrap().push(command);
                            answer.clone()
                        }
                        None => ExecProgress::default(),
                    };
                    send(agent_message::Kind::Exec(ExecProgress { id, ..progress }));
                }
            }
        });
    }

    /// The command lines that it has been sent.
    fn has_run(&self) -> Vec<String> {
        let commands = self.commands.lock().unwrap();
        commands.iter().map(|it| it.argv.join("|")).collect()
    }

    fn awaits_withdrawal(&self) {
        until(LIMIT, || match self.orders.lock().unwrap().as_slice() {
            [] => Ok(()),
            orders => Err(format!("{orders:?}")),
        });
    }
}

fn words(line: &str) -> Vec<&str> {
    line.split(' ').collect()
}

#[test]
fn one_node_gets_the_arguments_as_they_are_and_its_streams_come_back_bare_and_as_text() {
    let site = Site::serving(&bare_spec("{}"));
    let good = Machine::connected(&site, "n1", ending("a\tb\r\n\n\x1b[2Jc", "note\n", 0));
    let _bad = Machine::connected(&site, "n2", ending("out\n", "", 3));

    let ran = site.muster(&["exec", "n1", "--", "ls", "a b", "", "--pool", "$X;", "--"]);
    assert_eq!(ran.stderr, "note\n");
    assert_eq!(ran.ok(), "a\tb\n\n\u{fffd}[2Jc");
    assert_eq!(good.has_run(), ["ls|a b||--pool|$X;|--"]);
    let failed = site.muster(&words("exec n2 -- false"));
    failed.fails(1, "error: n2: exit code 3");
    assert_eq!(failed.stdout, "out\n");

    let events = site.muster(&words("events --node n1")).ok();
    let recorded = r#"owner from 127.0.0.1: ran on n1: ls "a b" "" --pool "$X;" --"#;
    assert!(events.contains(recorded), "{events}");
    site.shows(&words("events --node n2"), &["`false`: exit code 3"]);
}

#[test]
fn a_pool_is_grouped_by_output_and_each_node_that_cannot_run_it_says_why() {
    let site = Site::serving(&bare_spec("{count: 6}"));
    let _machines = [
        Machine::connected(&site, "n1", ending("same\n", "", 0)),
        Machine::connected(&site, "n2", ending("other\n", "oops\n", 2)),
        Machine::connected(&site, "n3", ending("same\n", "", 0)),
    ];
    let mut offline = Machine::enrol(&site, "n4", ending("", "", 0));
    let mut old = Machine::enrol(&site, "n5", ending("", "", 0));
    old.capabilities.clear();
    old.connect(&site);
    let _real = site.agent("n6", "nodes", 6);
    site.node("n6", "configured", "");

    let touched = site.path("touched");
    let touch = ["--", "touch", touched.to_str().unwrap()];
    let ran = site.muster(&[&["exec", "--pool", "nodes"][..], &touch].concat());
    assert_eq!(ran.stdout.matches("  same\n").count(), 1, "{ran:?}");
    assert!(ran.stdout.contains("n2:\n  other\n"), "{ran:?}");
    for line in [
        "n2 (standard error):\n  oops\n",
        "n1, n3: exit code 0\nn2: exit code 2\n",
        "n4: not run: its agent is not connected",
        "n5: not run: its agent is too old",
        "n6: not run: its agent was started with --root",
        "did not succeed on 4 of 6 nodes",
    ] {
        ran.fails(1, line);
    }
    assert!(!touched.exists() && old.has_run().is_empty());

    offline.connect(&site);
    let ran = site.muster(&words("exec --all -o json -- second"));
    assert_eq!(offline.has_run(), ["second"]);
    let answer: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!(ran.code, Some(1));
    assert_eq!(answer["groups"][0], json!(["n1", "n3"]));
    assert_eq!(
        answer["nodes"][1],
        json!({"name": "n2", "result": "exited", "exit_code": 2, "summary": "exit code 2",
               "stdout": "other\n", "stderr": "oops\n", "dropped_bytes": 0})
    );
    assert_eq!(answer["nodes"][4]["exit_code"], Value::Null);
    site.muster(&words("exec n1 n3 n4 -- third")).ok();
}

#[test]
fn secrets_are_masked_in_the_output_and_in_the_events_which_hold_a_long_command_whole() {
    let site = Site::serving(&bare_spec("{}"));
    site.write("key", "canary \"one\"\ncanary two\n");
    site.muster(&["apply", "--set", "secrets={key: {file: key}}"])
        .ok();
    let token = site.token("nodes");
    let secrets: Value = serde_json::from_str(&site.read("muster.secrets")).unwrap();
    let printed = format!(
        "canary two\ntoken={token}{}\n",
        secrets["token-key"].as_str().unwrap()
    );
    let _machine = Machine::connected(&site, "n1", ending(&printed, "canary \"one\"\n", 0));

    let long = "x".repeat(2000) + "END";
    let ran = site.muster(&["exec", "n1", "--", "echo", "canary \"one\"", &long]);
    assert_eq!(ran.stderr, "<secret>\n");
    assert_eq!(ran.ok(), "<secret>\ntoken=<secret>\n<secret>\n");
    let events = site.muster(&["events"]).ok();
    assert!(events.contains("echo \"<secret>\" xxx") && events.contains("xEND"));
    assert!(!(events + &site.coordinator().log()).contains("canary"));
}

#[test]
fn nothing_runs_for_a_viewer_or_a_bad_request_or_once_the_spec_turns_exec_off() {
    let mut site = Site::serving(&bare_spec("{}"));
    let mut machine = Machine::connected(&site, "n1", ending("", "", 0));
    site.muster(&words("operator add vera --role viewer")).ok();
    let too_long = format!("n1 -- {}", "x".repeat(17_000));
    for (arguments, code, message) in [
        ("--secrets vera.operator n1 -- id", 1, "needs an admin"),
        ("-- id", 2, "say where to run it"),
        ("n1", 2, "COMMAND"),
        ("n1 -- ", 2, "name the program"),
        ("n1 --pool nodes -- id", 2, "cannot be used with"),
        ("n1 n9 -- id", 1, "no enrolled node n9, so nothing was run"),
        ("--pool gpu -- id", 1, "there is no pool gpu"),
        ("--pool other -- id", 1, "pool other has no nodes"),
        ("n1 --timeout 0s -- id", 2, "--timeout must be"),
        ("n1 --timeout 9000y -- id", 2, "--timeout must be"),
        ("n1 --concurrency 0 -- id", 2, "--concurrency must be"),
        (too_long.as_str(), 2, "longer than 16 KiB"),
    ] {
        site.muster(&words(&format!("exec {arguments}")))
            .fails(code, message);
    }
    site.muster(&words("apply --set exec=false")).ok();
    site.serve(&[]);
    machine.connect(&site);
    site.muster(&words("exec n1 -- id"))
        .fails(1, "`exec: false`");
    site.muster(&["apply"]).ok();
    site.muster(&words("exec n1 -- allowed")).ok();
    assert_eq!(machine.has_run(), ["allowed"]);
}

#[test]
fn output_streams_and_ctrl_c_withdraws_the_command_before_the_next_node_has_its_turn() {
    let site = Site::serving(&bare_spec("{count: 3}"));
    let machines = ["n1", "n2", "n3"].map(|name| Machine::connected(&site, name, endless()));
    let exec = site.follow("out", &words("exec --all --concurrency 2 -- hang"));
    site.holds("out", "  begun\n");
    until(LIMIT, || match machines.each_ref().map(Machine::has_run) {
        [first, second, _] if first == ["hang"] && second == ["hang"] => Ok(()),
        so_far => Err(format!("{so_far:?}")),
    });
    exec.signal("INT");
    exec.says("interrupted");
    machines.iter().for_each(Machine::awaits_withdrawal);
    site.shows(&["events"], &["interrupted with 3 unfinished"]);
    assert!(machines[2].has_run().is_empty());
}

#[test]
fn ctrl_c_withdraws_the_command_though_nobody_reads_its_output() {
    let site = Site::serving(&bare_spec("{}"));
    let flood = ExecProgress {
        stdout: "line\n".repeat(200_000),
        ..ExecProgress::default()
    };
    let machine = Machine::connected(&site, "n1", flood);
    let (mut reader, writer) = std::io::pipe().unwrap();
    let exec = Background::start(
        site.command("muster")
            .args(words("exec n1 -- flood"))
            .stdout(writer),
        site.path("exec.log"),
    );
    reader.read_exact(&mut [0]).unwrap();
    exec.signal("INT");
    machine.awaits_withdrawal();
}

#[test]
fn a_command_is_not_sent_again_after_a_reconnect_or_a_restart_of_the_coordinator() {
    let mut site = Site::serving(&bare_spec("{}"));
    let mut machine = Machine::connected(&site, "n1", endless());
    let first = site.follow("first", &words("exec n1 -- first"));
    site.holds("first", "begun\n");
    machine.connect(&site);
    first.says("n1: no result: its agent's connection ended");

    let second = site.follow("second", &words("exec n1 -- second"));
    site.holds("second", "begun\n");
    site.serve(&[]);
    second.says("the command is not run again");
    machine.answer = ending("", "", 0);
    machine.connect(&site);
    site.muster(&words("exec n1 -- third")).ok();
    assert_eq!(machine.has_run(), ["first", "second", "third"]);
}

#[test]
fn revoking_an_admin_withdraws_their_command() {
    let site = Site::serving(&bare_spec("{}"));
    let machine = Machine::connected(&site, "n1", endless());
    site.muster(&words("operator add ada --role admin")).ok();
    let exec = site.follow("out", &words("exec --secrets ada.operator n1 -- hang"));
    site.holds("out", "begun\n");
    site.muster(&words("operator revoke ada")).ok();
    exec.says("was revoked");
    machine.awaits_withdrawal();
    site.shows(&["events"], &["ada from 127.0.0.1: ran on n1: hang"]);
}
