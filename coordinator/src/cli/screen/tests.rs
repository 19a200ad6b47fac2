use muster_proto::v1::{
    ClusterStatus, Explanation, LogLine, NodeStatus, PoolStatus, Problem, RefusedMachine,
    ServiceLog, Status,
};

use super::status::Extent;
use super::*;

const HOSTILE: &str = "hook:a failed: one\x1b[2J\x1b]0;title\x07 二";

fn node(index: u32, phase: Phase, summary: &str) -> NodeStatus {
    NodeStatus {
        name: format!("gpu-{index}"),
        pool: "gpu".into(),
        address: "10.0.0.1".into(),
        online: true,
        done: phase == Phase::Ready,
        phase: phase.into(),
        reason: summary.into(),
        summary: summary.into(),
        since_ms: 1000,
        ..NodeStatus::default()
    }
}

fn fleet(ready: u32) -> Status {
    let cluster = ClusterStatus {
        name: "training".into(),
        phase: Phase::Failed.into(),
        distro: "kubeadm".into(),
        version: "v1.34.3".into(),
        endpoint: "lb:6443".into(),
        generation: 2,
        ..ClusterStatus::default()
    };
    let problem = Problem {
        phase: Phase::Failed.into(),
        summary: format!("gpu-0: {HOSTILE}"),
        command: "muster node retry gpu-0".into(),
        count: 1,
        nodes: vec!["gpu-0".into()],
        ..Problem::default()
    };
    Status {
        cluster: Some(cluster),
        pools: vec![PoolStatus {
            name: "gpu".into(),
            roles: vec!["worker".into()],
            expected: ready + 2,
            enrolled: ready + 1,
            ready,
        }],
        nodes: (1..=ready)
            .map(|index| node(index, Phase::Ready, ""))
            .chain([node(0, Phase::Failed, HOSTILE)])
            .collect(),
        problems: vec![problem],
        refused: vec![RefusedMachine {
            name: "gpu-x".into(),
            address: "10.0.0.9".into(),
            reason: "the pool token has expired".into(),
            since_ms: 1,
        }],
        now_ms: 253_000,
        ..Status::default()
    }
}

#[test]
fn a_small_cluster_is_shown_whole_and_a_nodes_escape_codes_as_text() {
    insta::assert_snapshot!(status::render(
        Screen::new(None, 60, false),
        &fleet(2),
        Extent::OneScreen
    ));
}

#[test]
fn six_thousand_nodes_fit_any_screen_with_the_failed_one_first() {
    for width in [20, 40, 79, 200] {
        let text = status::render(
            Screen::new(Some(width), 40, true),
            &fleet(6000),
            Extent::OneScreen,
        );
        assert!(
            text.lines().count() <= 40
                && text.lines().all(|line| measure_text_width(line) <= width),
            "{text}"
        );
        assert!(!text.contains("[2J\x1b") && !text.contains("\x1b[2J") && !text.contains('\x07'));
    }
    insta::assert_snapshot!(status::render(
        Screen::new(Some(60), 24, false),
        &fleet(6000),
        Extent::OneScreen
    ));
    let everything = status::render(
        Screen::new(Some(60), 24, false),
        &fleet(6000),
        Extent::Everything,
    );
    assert_eq!(
        everything
            .lines()
            .filter(|line| line.starts_with("gpu-"))
            .count(),
        6001
    );
}

#[test]
fn many_long_problems_are_cut_to_a_line_each_on_a_small_terminal() {
    let mut status = fleet(7);
    let long = Problem {
        summary: "words ".repeat(30),
        ..status.problems[0].clone()
    };
    status.problems = vec![long; 8];
    insta::assert_snapshot!(status::render(
        Screen::new(Some(80), 23, false),
        &status,
        Extent::OneScreen
    ));
}

#[test]
fn an_explanation_has_the_chain_the_roots_words_and_the_command() {
    let explanation = Explanation {
        node: Some(node(3, Phase::Waiting, "")),
        chain: vec![
            "gpu-3 waits for the API".into(),
            "which waits for head-0".into(),
            format!("where {HOSTILE}"),
        ],
        root: "head-0".into(),
        output: vec![LogLine {
            at_ms: 0,
            step: "hook:a".into(),
            text: HOSTILE.into(),
        }],
        services: vec![ServiceLog {
            service: "kubelet".into(),
            lines: vec![HOSTILE.into()],
        }],
        command: "muster node retry head-0".into(),
        now_ms: 3_700_000,
        ..Explanation::default()
    };
    insta::assert_snapshot!(explanation::render(
        Screen::new(Some(72), 24, false),
        &explanation
    ));
}
