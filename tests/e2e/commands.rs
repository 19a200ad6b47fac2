//! The command line's contract: files, exit codes, JSON, and the demo.

use std::process::Stdio;

use muster_core::render::addons;
use muster_core::render::templates::Scope;
use muster_core::spec::Spec;
use muster_tests::loopback::Site;
use muster_tests::programs::{Background, Ran, repository};

use crate::{bare_spec, mode};

#[test]
fn init_writes_what_is_missing_and_overwrites_nothing() {
    let site = Site::offline("mine");
    let secrets = site.read("muster.secrets");
    assert_eq!(
        (
            site.read("cluster.yaml").as_str(),
            mode(&site.path("muster.secrets"))
        ),
        ("mine", 0o600)
    );
    site.muster(&["init"]).fails(1, "never overwritten");
    std::fs::remove_file(site.path("cluster.yaml")).unwrap();
    site.muster(&["init"]).ok();
    site.muster(&["check"]).ok();
    site.muster(&["token", "haeds"])
        .fails(0, "no pool `haeds`; did you mean `heads`?");
    assert_eq!(site.read("muster.secrets"), secrets);
}

#[test]
fn each_distros_starter_is_valid_and_kubeadms_gives_its_network_plugin_the_pod_range() {
    let starter = |args: &[&str]| {
        let site = Site::offline("");
        std::fs::remove_file(site.path("cluster.yaml")).unwrap();
        site.muster(&[&["init"], args].concat()).ok();
        let checked = site.muster(&[
            "check",
            "-o",
            "json",
            "--set",
            "kubernetes.pod-cidrs=10.9.0.0/16",
        ]);
        assert_eq!(checked.stderr, "");
        serde_json::from_str::<Spec>(&checked.ok()).unwrap()
    };
    for distro in ["kubeadm", "rke2", "k3s", "none"] {
        let kubernetes = starter(&["--distro", distro]).kubernetes;
        assert_eq!(kubernetes.distro.to_string(), distro);
        assert_eq!(kubernetes.prepare, distro != "none");
    }

    let spec = starter(&[]);
    let (inputs, rosters) = Default::default();
    let scope = Scope::of_cluster(&spec, &inputs, Ok("10.0.0.1".parse().unwrap()), &rosters);
    let values = addons::render(&scope, &spec.addons[0])
        .unwrap()
        .values
        .expose();
    assert!(values.contains("podCidr: '10.9.0.0/16'"), "{values}");
}

#[test]
fn bad_usage_and_bad_specs_exit_with_2_and_make_no_secrets() {
    let site = Site::offline(&bare_spec("{cuont: 1}"));
    site.muster(&["check"]).fails(
        2,
        "cluster.yaml:5: pools.nodes.cuont: unknown key; did you mean `count`?",
    );
    site.muster(&["check", "missing.yaml"])
        .fails(2, "cannot read missing.yaml");
    site.muster(&["status"]).fails(2, "MUSTER_COORDINATOR");
    site.muster(&["user-data", "nodes"])
        .fails(2, "--coordinator");
    site.muster(&["token", "nodes", "--secrets", "absent"])
        .fails(2, "for a new cluster run `muster init`");
    assert!(!site.path("absent").exists());
}

#[test]
fn apply_waits_for_the_coordinator_and_reads_standard_input() {
    let mut site = Site::serving(&bare_spec("{}"));
    site.stop();
    site.muster(&["status"]).fails(1, "cannot connect");
    site.muster(&["apply", "--timeout", "1s"])
        .fails(1, "timed out after 1s: waiting for the coordinator");
    let spec = std::fs::File::open(site.path("cluster.yaml")).unwrap();
    let apply = Background::start(
        site.command("muster")
            .args(["apply", "-", "--set", "pools.nodes.count=0"])
            .stdin(spec)
            .stdout(Stdio::null()),
        site.path("apply.log"),
    );
    apply.says("waiting for the coordinator");
    site.serve(&[]);
    site.wait();
    assert_eq!(site.status()["cluster"]["generation"], 2);
    assert!(
        site.muster(&["apply"])
            .ok()
            .contains("It changes pools.nodes.count.")
    );
}

#[test]
fn wait_says_what_is_missing_when_it_times_out_and_status_has_its_documented_fields() {
    let site = Site::serving(&bare_spec("{count: 2}"));
    let _agent = site.agent("n1", "nodes", 9);
    let node = site.node("n1", "configured", "");
    site.muster(&["wait", "--timeout", "3s"])
        .fails(1, "pool nodes has 1 of 2 machines enrolled");
    assert_eq!(
        (&node["pool"], &node["address"], &node["online"]),
        (&"nodes".into(), &"127.0.0.9".into(), &true.into())
    );
    assert_eq!(
        site.status()["pools"][0],
        serde_json::json!({"name": "nodes", "roles": [], "expected": 2, "enrolled": 1, "ready": 1})
    );
}

#[test]
fn the_demo_configures_six_nodes_and_every_path_that_it_names_exists() {
    let site = Site::offline("");
    let said = site.muster(&["demo", "--dir", "demo"]).ok();
    assert!(
        said.contains("No Kubernetes is started") && said.contains("simulated"),
        "{said}"
    );
    assert_eq!(
        said.lines()
            .filter(|line| line.contains("  configured  "))
            .count(),
        6,
        "{said}"
    );
    let paths: Vec<_> = said
        .split_whitespace()
        .filter(|word| word.contains("/etc/"))
        .collect();
    assert!(
        paths.len() > 3
            && paths
                .iter()
                .all(|path| site.path("demo").join(path).exists()),
        "{said}"
    );
    assert!(
        !site
            .read("demo/head-0/etc/rancher/rke2/config.yaml.d/40-muster-join.yaml")
            .contains("server:")
    );
}

#[test]
fn the_demo_keeps_its_fleet_and_its_page_until_it_is_interrupted() {
    let site = Site::offline("");
    let mut demo = site.follow("said", &["demo", "--keep", "--dir", "demo"]);
    site.holds("said", " status\n");
    let said = site.read("said");
    let line = |start: &str| {
        let mut lines = said.lines().map(str::trim);
        lines.find(|line| line.starts_with(start)).unwrap()
    };
    let arguments = line("muster --coordinator").split(' ').skip(1);
    let mut status = site.command("muster");
    let status = Ran::of(status.current_dir(site.path("demo")).args(arguments)).ok();
    assert!(status.contains("6 of 6 nodes done"), "{status}");
    let url = format!("{}api/nodes/gpu-0", line("http://127.0.0.1:"));
    muster_tests::until(muster_tests::loopback::LIMIT, || {
        let mut curl = site.command_at("curl");
        let node = Ran::of(curl.args(["-fsS", "--noproxy", "*", &url])).result()?;
        node.contains(r#""online":true"#).then_some(()).ok_or(node)
    });

    let children = format!("/proc/{0}/task/{0}/children", demo.id());
    let agents = std::fs::read_to_string(children).unwrap();
    assert_eq!(agents.split_whitespace().count(), 6);
    demo.signal("INT");
    site.holds("said", "Everything has stopped");
    muster_tests::until(muster_tests::loopback::LIMIT, || {
        demo.has_ended().then_some(()).ok_or_else(|| demo.log())
    });
    for agent in agents.split_whitespace() {
        assert!(!std::path::Path::new("/proc").join(agent).exists());
    }
}

#[test]
fn every_example_is_valid() {
    let site = Site::offline("");
    let examples = repository()
        .join("examples")
        .read_dir()
        .unwrap()
        .map(|example| example.unwrap().path().join("cluster.yaml"));
    for spec in examples.chain([repository().join("tests/lab/cluster.yaml")]) {
        let ran = Ran::of(site.command("muster").arg("check").arg(&spec));
        assert!(
            ran.code == Some(0) && ran.stderr.is_empty(),
            "{spec:?}: {ran:?}"
        );
    }
}

#[test]
fn every_test_that_the_page_of_faults_names_exists() {
    let mut grep = std::process::Command::new("grep");
    grep.args([
        "-rhE",
        "--include=*.rs",
        "^ *(async )?fn ",
        "agent",
        "coordinator",
        "proto",
        "tests",
    ]);
    let functions = muster_tests::programs::Ran::of(grep.current_dir(repository())).ok();
    let page = std::fs::read_to_string(repository().join("docs/internals/faults.md")).unwrap();
    let cells = page
        .lines()
        .filter_map(|line| line.strip_suffix(" |")?.rsplit(" | ").next());
    let names = Vec::from_iter(
        cells
            .flat_map(|cell| cell.split('`').skip(1).step_by(2))
            .filter(|name| !name.contains('=')),
    );
    assert!(names.len() > 50);
    names
        .iter()
        .for_each(|name| assert!(functions.contains(name), "there is no test {name}"));
}

#[test]
fn a_nodes_name_may_be_given_in_upper_case() {
    let site = Site::serving(&bare_spec("{count: 2}"));
    let token = site.muster(&["token", "nodes", "--node", "GPU-01"]).ok();
    let _by_flag = site.agent_in("first", "GPU-01", &token, 1);
    site.write("second/etc/muster/token", &site.token("nodes"));
    site.write("second/etc/muster/agent.yaml", "name: GPU-02");
    let run = ["run", "--root", "second", "--coordinator", &site.address];
    let _by_file = Background::start(site.command("muster-agent").args(run), site.path("2.log"));
    site.muster(&["wait", "--machine", "GPU-01,gpu-02", "--timeout", "60s"])
        .ok();
    site.node("gpu-01", "configured", "");
    for command in [
        &["explain"][..],
        &["logs"],
        &["events", "--node"],
        &["node", "remove"],
    ] {
        site.muster(&[command, &["GPU-02"]].concat()).ok();
    }
    let user_data = site
        .muster(&["user-data", "nodes", "--name", "GPU-03"])
        .ok();
    assert!(user_data.contains("gpu-03"));
}

#[test]
fn an_empty_variable_counts_as_unset_unless_it_is_the_databases() {
    let site = Site::serving(&bare_spec("{}"));
    let empty = [
        "MUSTER_COORDINATOR",
        "MUSTER_SECRETS",
        "MUSTER_LOG_FORMAT",
        "MUSTER_METRICS",
    ];
    let empty = empty.map(|name| (name, ""));
    Ran::of(site.command("muster").arg("status").envs(empty)).ok();
    Ran::of(
        site.command("muster-agent")
            .args(["facts", "--root", "n1"])
            .envs(empty),
    )
    .ok();

    let mut serve = site.command("muster");
    serve
        .args(["serve", "--state", "other", "--listen", "127.0.0.1:0"])
        .envs(empty);
    Background::start(&mut serve, site.path("other.log")).says("listening on");
    Ran::of(serve.env("MUSTER_DATABASE", "").stderr(Stdio::piped())).fails(2, "database's URL");
}

#[test]
fn man_makes_its_folder() {
    let site = Site::offline("");
    Ran::of(site.command("muster").args(["man", "man/one"])).ok();
    Ran::of(
        site.command("muster-agent")
            .args(["man", "man/two", "--root", "n1"]),
    )
    .ok();
    assert!(site.path("man/one/muster.1").exists() && site.path("man/two/muster-agent.1").exists());
}

#[test]
fn the_largest_counts_add_up() {
    let site = Site::serving(&bare_spec("{count: 4000000000}"));
    site.muster(&["apply", "--set", "pools.other.count=4000000000"])
        .ok();
    site.shows(&["status"], &["0 of 8000000000 nodes done"]);
}

#[test]
fn a_command_says_that_a_paused_coordinator_does_not_answer() {
    let site = Site::serving(&bare_spec("{}"));
    site.coordinator().signal("STOP");
    let status = site.follow("status", &["status"]);
    site.muster(&["apply", "--timeout", "1s"])
        .fails(1, "timed out after 1s: the coordinator has not answered");
    status.says(&format!(
        "waiting for the coordinator at {} to answer",
        site.address
    ));
}
