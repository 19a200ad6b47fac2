//! The API outlasts a load balancer: by a floating address, and by each node's own balancer.

use std::io::Write;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use muster_tests::lab::{self, COORDINATOR, LIMIT, Lab, Machine};
use muster_tests::release::Release;
use muster_tests::{example, until};
use serde_json::{Value, json};

use crate::{HEADS, WORKERS, expect, machine};

const FLOATING: &str = "10.77.0.5";
const BALANCERS: [Machine; 3] = [
    machine("lb-0", "lb", "10.77.0.11"),
    machine("lb-1", "lb", "10.77.0.12"),
    machine("lb-2", "lb", "10.77.0.13"),
];
/// How soon the API must answer again.
const TARGET: Duration = Duration::from_secs(5);

/// Runs the command in its arguments ten times a second, until a line comes or its input ends. For
/// each call it prints when that ended, and its exit code.
const CALLER: &str = r#"while read -r -t 0.1; (($? > 128)); do
    "$@" </dev/null >/dev/null 2>&1
    echo "$? $EPOCHREALTIME" >>calls
done"#;
/// Takes the admin's credentials out of the kubeconfig, with the kubectl in `$0`.
const UNPACK_KUBECONFIG: &str = r#"set -e
part() { "$0" config view --raw --output="jsonpath={$1}" | base64 -d; }
part '.clusters[0].cluster.certificate-authority-data' >ca.pem
part '.users[0].user.client-certificate-data' >admin.pem
part '.users[0].user.client-key-data' >>admin.pem"#;

struct Calls {
    failed: usize,
    /// The longest time between two answers.
    longest_silence: Duration,
}

/// Calls again and again from before `act` until a few calls have been answered after it.
fn calls_during(lab: &Lab, call: &[&str], what: &str, act: impl FnOnce()) -> Calls {
    lab.write("calls", "");
    let log = || std::fs::read_to_string(lab.file("calls")).unwrap();
    let await_answers = || {
        let earlier = log().lines().count();
        until(LIMIT, || {
            let log = log();
            let answers = log.lines().skip(earlier).filter(|it| it.starts_with("0 "));
            (answers.count() >= 5)
                .then_some(())
                .ok_or(format!("{what}: no answers"))
        })
    };
    let mut caller = lab.operator(Path::new("bash"));
    caller.args(["-c", CALLER, "caller"]).args(call);
    let mut caller = caller.stdin(Stdio::piped()).spawn().unwrap();
    await_answers();
    act();
    await_answers();
    caller.stdin.take().unwrap().write_all(b"\n").unwrap();
    caller.wait().unwrap();

    let log = log();
    let answered = log.lines().filter_map(|line| line.strip_prefix("0 "));
    let times = Vec::from_iter(answered.map(|time| time.parse::<f64>().unwrap()));
    let silences = times.windows(2).map(|pair| pair[1] - pair[0]);
    let calls = Calls {
        failed: log.lines().count() - times.len(),
        longest_silence: Duration::from_secs_f64(silences.fold(0.0, f64::max)),
    };
    println!(
        "{what}: {} of {} calls failed, and the longest time without an answer was {:.1?}",
        calls.failed,
        log.lines().count(),
        calls.longest_silence
    );
    calls
}

/// Prints what keepalived and HAProxy have said, if the scenario fails.
struct BalancerLogs<'a>(&'a Lab, &'a [Machine]);

impl Drop for BalancerLogs<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for machine in self.1 {
            let units = ["-u", "keepalived", "-u", "haproxy", "-n", "50"];
            eprintln!(
                "--- {}\n{}",
                machine.name,
                self.0.journal(machine.name, &units)
            );
        }
        eprintln!("{}", self.0.muster(&["status"]).stdout);
    }
}

fn boot_with_coordinator(lab: &Lab, machines: &[Machine]) {
    let coordinator = machine("coordinator", "", COORDINATOR);
    lab.boot_with(coordinator, &lab.muster(&["user-data", "--serve"]).ok());
    lab.boot(machines, "cloud-config");
}

/// Waits until just one of these has the address, by the machines' own word.
fn holder(lab: &Lab, among: &[Machine], floating: &str) -> Machine {
    let has_it = |machine: &&Machine| {
        let addresses = lab.on(**machine, "ip -brief address").ok();
        addresses.contains(&format!(" {floating}/"))
    };
    until(LIMIT, || {
        match Vec::from_iter(among.iter().filter(has_it))[..] {
            [only] => Ok(*only),
            ref holders => Err(format!("{} machines have {floating}", holders.len())),
        }
    })
}

fn status_names_holder(lab: &Lab, holder: Machine) {
    until(LIMIT, || {
        let cluster = lab.status()?["cluster"].take();
        let is_named = cluster["floating_holders"] == json!([holder.name]);
        is_named.then_some(()).ok_or(cluster.to_string())
    });
}

fn all_but(machines: &[Machine], gone: Machine) -> Vec<Machine> {
    let others = machines.iter().filter(|it| it.name != gone.name);
    others.copied().collect()
}

fn the_api_outlasts_each_load_balancer(lab: &Lab, mut spec: Value) {
    let pair = &BALANCERS[..2];
    let _logs = BalancerLogs(lab, pair);
    spec["endpoint"] = json!({"floating": FLOATING});
    spec["pools"] = json!({
        "lb": {"roles": ["load-balancer"], "count": 2},
        "heads": {"roles": ["control-plane", "etcd"]},
        "workers": {"roles": ["worker"]},
    });
    let nodes = [HEADS[0], WORKERS[0]];
    boot_with_coordinator(lab, &[pair, &nodes].concat());
    example::apply(lab, &spec);
    lab.wait();

    let mut unpack = lab.operator(Path::new("sh"));
    unpack
        .args(["-c", UNPACK_KUBECONFIG])
        .arg(lab::tool("kubectl"));
    assert!(unpack.status().unwrap().success());
    let call = format!(
        "curl --fail --noproxy * --connect-timeout 0.5 --max-time 2 --cacert ca.pem --cert admin.pem \
         https://{FLOATING}:6443/api/v1/namespaces/default"
    );
    let call = Vec::from_iter(call.split_whitespace());
    let mut silences = Vec::new();

    let first = holder(lab, pair, FLOATING);
    let second = all_but(pair, first)[0];
    status_names_holder(lab, first);
    let cut = calls_during(lab, &call, "the holder loses power", || {
        lab.power("power-cut", first)
    });
    silences.push(cut.longest_silence);
    status_names_holder(lab, second);
    lab.power("power-on", first);
    lab.wait();
    assert_eq!(holder(lab, pair, FLOATING).name, second.name);

    // systemd would start it again before keepalived had noticed.
    let kill_for_good = "mkdir -p /run/systemd/system/haproxy.service.d && cd /run/systemd/system && \
        printf '[Service]\\nRestart=no\\n' >haproxy.service.d/stay-down.conf && \
        systemctl daemon-reload && pkill -KILL -x haproxy";
    let killed = calls_during(lab, &call, "the holder's HAProxy is killed", || {
        lab.on(second, kill_for_good).ok();
    });
    silences.push(killed.longest_silence);
    status_names_holder(lab, first);
    lab.node(second, "waiting", "the API does not answer through it");
    lab.muster(&["node", "retry", second.name]).ok();
    lab.wait();

    lab.write("lab/auto-reboot", "");
    let boots = || {
        pair.iter()
            .map(|it| lab.on(*it, "cat /proc/sys/kernel/random/boot_id").ok())
    };
    let before = Vec::from_iter(boots());
    let script = format!("! ip -brief address | grep ' {FLOATING}/' && exit 194");
    spec["pools"]["lb"]["hooks"] =
        json!([{"name": "reboot", "at": "pre-install", "reboot": true, "script": script}]);
    let rollout = calls_during(lab, &call, "both are rebooted in a rollout", || {
        example::run(lab, &spec, &["apply", "--yes"]).ok();
        lab.wait();
    });
    silences.push(rollout.longest_silence);
    assert!(boots().all(|boot| !before.contains(&boot)));
    expect::ready_nodes(lab, &nodes);
    assert!(silences.iter().all(|it| *it < TARGET), "{silences:?}");
    // Each of the two handovers may break the one call that is under way.
    assert!(rollout.failed <= 2, "{} calls failed", rollout.failed);
}

#[test]
fn a_floating_address_keeps_kubeadms_api_within_reach() {
    let lab = Lab::start();
    the_api_outlasts_each_load_balancer(&lab, example::of_the_lab(&lab));
}

fn on_the_stand_in(distro: &'static str) {
    let lab = Lab::start();
    let mut spec = json!({"version": 1, "name": "lab", "kubernetes": {}});
    Release::stand_in(&lab, distro, 1).push(&mut spec);
    the_api_outlasts_each_load_balancer(&lab, spec);
}

#[test]
fn a_floating_address_keeps_rke2s_api_within_reach() {
    on_the_stand_in("rke2");
}

#[test]
fn a_floating_address_keeps_k3ss_api_within_reach() {
    on_the_stand_in("k3s");
}

#[test]
fn a_floating_ipv6_address_stays_put_for_a_new_peer_and_leaves_a_hung_or_removed_holder() {
    const ADDRESS: &str = "fd77::5";
    let lab = Lab::start();
    let _logs = BalancerLogs(&lab, &BALANCERS);
    let mut spec = json!({
        "version": 1,
        "name": "lab",
        "kubernetes": {"distro": "none"},
        "endpoint": {"floating": ADDRESS},
        "pools": {"lb": {"roles": ["load-balancer"], "count": 2}},
    });
    let wait = || lab.muster(&["wait", "--timeout", "120s"]).ok();
    boot_with_coordinator(&lab, &BALANCERS[1..]);
    example::apply(&lab, &spec);
    wait();
    let first = holder(&lab, &BALANCERS[1..], ADDRESS);
    let connect = format!("</dev/tcp/{ADDRESS}/6443");
    let call = ["timeout", "1", "bash", "-c", &connect];

    let process = || {
        lab.on(first, "systemctl show --property=MainPID keepalived")
            .ok()
    };
    let before = process();
    let grown = calls_during(&lab, &call, "a peer with a higher priority joins", || {
        spec["pools"]["lb"]["count"] = json!(3);
        example::apply(&lab, &spec);
        lab.boot(&BALANCERS[..1], "cloud-config");
        wait();
        until(LIMIT, || {
            lab.on(
                BALANCERS[0],
                "journalctl -u keepalived | grep 'Entering BACKUP'",
            )
            .result()
        });
    });
    assert_eq!(holder(&lab, &BALANCERS, ADDRESS).name, first.name);
    assert_eq!((grown.failed, process()), (0, before));

    lab.on(first, "pkill -STOP -x haproxy").ok();
    let second = holder(&lab, &all_but(&BALANCERS, first), ADDRESS);
    lab.on(first, "pkill -CONT -x haproxy").ok();
    status_names_holder(&lab, second);

    let staying = all_but(&BALANCERS, second);
    let removal = calls_during(&lab, &call, "the holder is removed", || {
        lab.muster(&["node", "remove", second.name]).ok();
        spec["pools"]["lb"]["count"] = json!(2);
        example::apply(&lab, &spec);
        wait();
    });
    lab.on(
        second,
        "! pgrep -x keepalived && ! systemctl is-enabled keepalived",
    )
    .ok();

    let third = holder(&lab, &staying, ADDRESS);
    let cut = calls_during(&lab, &call, "the holder loses power", || {
        lab.power("power-cut", third)
    });
    assert!(removal.longest_silence < TARGET && cut.longest_silence < TARGET);
}

fn kubelets_server(lab: &Lab, node: Machine) -> String {
    let lines = lab
        .on(node, "grep server /etc/kubernetes/kubelet.conf")
        .ok();
    Vec::from_iter(lines.split_whitespace()).join(" ")
}

const OWN_BALANCER: &str = "server: https://127.0.0.1:6444 tls-server-name: kubernetes";

#[test]
fn with_their_own_balancers_nodes_stay_ready_without_the_load_balancer() {
    /// Kubernetes calls a Node NotReady when it has not heard of it for 50 s, and looks every 5 s.
    const LONGER_THAN_GRACE: Duration = Duration::from_secs(70);
    let lab = Lab::start();
    let nodes = [&HEADS[..], &WORKERS[..1]].concat();
    let _logs = BalancerLogs(&lab, &nodes);
    let mut spec = example::of_the_lab(&lab);
    spec["endpoint"] = json!({"local": true});
    spec["pools"]["workers"]["count"] = json!(1);
    // As before Kubernetes 1.33, a server that joins does not use its own API.
    spec["kubernetes"]["config"]["ClusterConfiguration"]["featureGates"] =
        json!({"ControlPlaneKubeletLocalMode": false});
    boot_with_coordinator(&lab, &[&BALANCERS[..1], &nodes].concat());
    lab.on(WORKERS[0], "rm /usr/bin/kubectl").ok();
    example::apply(&lab, &spec);
    lab.wait_for(LIMIT * 2);
    let on_own_balancer = nodes
        .iter()
        .filter(|it| kubelets_server(&lab, **it) == OWN_BALANCER);
    assert_eq!(on_own_balancer.count(), 3, "all but the founder");

    // The server that the worker's kubelet is connected to goes down as well.
    let sessions = until(LIMIT, || {
        let lasting = "ss -Htn state established 'dport = :6443' | grep .";
        lab.on(WORKERS[0], lasting).result()
    });
    let dead = *HEADS
        .iter()
        .find(|it| sessions.contains(it.address))
        .unwrap();
    let servers = all_but(&HEADS, dead);
    lab.power("power-cut", BALANCERS[0]);
    lab.power("power-cut", dead);

    let server = format!("--server=https://{}:6443", servers[0].address);
    let ready_since = |node: &Machine| {
        let ready = r#"{.status.conditions[?(@.type=="Ready")]"#;
        let output = format!("--output=jsonpath={ready}['status', 'lastTransitionTime']}}");
        until(LIMIT, || {
            lab.kubectl(&[&server, "get", "node", node.name, &output])
                .result()
        })
    };
    let living = all_but(&nodes, dead);
    let before = Vec::from_iter(living.iter().map(ready_since));
    assert!(
        before.iter().all(|it| it.starts_with("True ")),
        "{before:?}"
    );
    let cut = Instant::now();
    // The dead server shows that Kubernetes is judging Nodes all the while.
    until(LIMIT, || {
        let state = ready_since(&dead);
        let has_lasted = state.starts_with("Unknown ") && cut.elapsed() > LONGER_THAN_GRACE;
        has_lasted.then_some(()).ok_or(state)
    });
    assert_eq!(Vec::from_iter(living.iter().map(ready_since)), before);
    println!(
        "{:.0?} without the load balancer and {}, no other Node was NotReady",
        cut.elapsed(),
        dead.name
    );
}

#[test]
fn running_nodes_move_to_their_own_balancers_and_back_in_a_rollout() {
    let lab = Lab::start();
    let (balancer, worker) = (BALANCERS[0], WORKERS[0]);
    let nodes = [HEADS[0], worker];
    let _logs = BalancerLogs(&lab, &nodes);
    let mut spec = example::of_the_lab(&lab);
    spec["pools"]["heads"]["count"] = json!(1);
    spec["pools"]["workers"]["count"] = json!(1);
    boot_with_coordinator(&lab, &[balancer, HEADS[0], worker]);
    example::apply(&lab, &spec);
    lab.wait();
    let at_endpoint = kubelets_server(&lab, worker);
    assert!(at_endpoint.contains(balancer.address));

    for (is_local, server) in [(true, OWN_BALANCER), (false, &at_endpoint)] {
        spec["endpoint"] = json!({"local": is_local});
        example::run(&lab, &spec, &["apply"]).fails(2, "this disrupts running nodes");
        example::run(&lab, &spec, &["apply", "--yes"]).ok();
        lab.wait();
        assert_eq!(kubelets_server(&lab, worker), server);
        let port = if is_local { 6444 } else { 6443 };
        let connected = format!("ss -Htnp state established 'dport = :{port}' | grep kubelet");
        until(LIMIT, || lab.on(worker, &connected).result());
        expect::ready_nodes(&lab, &nodes);
    }
    for node in nodes {
        lab.on(node, "! pgrep -x haproxy && ! systemctl is-enabled haproxy")
            .ok();
    }
}
