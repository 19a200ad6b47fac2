use muster_proto::v1::{OutputLine, Phase};

use super::*;

fn name(text: &str) -> NodeName {
    text.parse().unwrap()
}

fn piece(run: u64, first: u64, texts: &[&str]) -> Output {
    let line = |text: &&str| OutputLine {
        text: (*text).to_owned(),
        ..OutputLine::default()
    };
    Output {
        run,
        first,
        lines: texts.iter().map(line).collect(),
    }
}

async fn texts(history: &History, node: &str, from: Position) -> Vec<String> {
    let lines = history.lines(name(node), from).await.unwrap().content.lines;
    lines.into_iter().map(|line| line.text).collect()
}

#[tokio::test]
async fn lines_that_come_twice_are_kept_once_and_a_gap_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let history = History::open(dir.path());
    for output in [
        piece(1, 0, &["a", "b"]),
        piece(1, 1, &["b", "c"]),
        piece(1, 0, &["a"]),
        piece(1, 5, &["f"]),
        piece(2, 0, &["\x1b"]),
    ] {
        history.output(&name("n"), Time(1), output);
    }
    assert_eq!(
        texts(&history, "n", Position::START).await,
        ["a", "b", "c", "2 lines are missing here", "f", "\u{fffd}"]
    );
    assert_eq!(
        texts(&history, "n", Position::Tail(2)).await,
        ["f", "\u{fffd}"]
    );
}

#[tokio::test]
async fn a_flood_of_output_or_refusals_pushes_out_only_its_own_kind() {
    let dir = tempfile::tempdir().unwrap();
    let history = History::open(dir.path());
    history.output(&name("quiet"), Time(1), piece(1, 0, &["kept"]));
    history.event(Time(1), Author::Muster, Kind::Apply, None, "kept");
    let long = "x".repeat(900);
    for number in 0..3000 {
        history.output(
            &name("loud"),
            Time(1),
            piece(1, number, &[&format!("{number} {long}")]),
        );
        history.event(Time(1), Author::Muster, Kind::Refuse, None, "refused");
    }
    let loud = texts(&history, "loud", Position::START).await;
    assert!(loud.len() > 900 && (loud.concat().len() as i64) < output::BYTES_OF_A_NODE);
    assert!(loud.last().unwrap().starts_with("2999 "));
    assert_eq!(texts(&history, "quiet", Position::START).await, ["kept"]);

    let (mut events, mut from) = (Vec::new(), Some(Position::START));
    while let Some(position) = from {
        let page = history.events(None, position).await.unwrap();
        events.extend(page.content.events);
        from = page.more.then_some(page.next);
    }
    assert_eq!(
        (events[0].text.as_str(), events.len() as i64),
        ("kept", 1 + events::KEPT[3])
    );
}

#[tokio::test]
async fn a_timeline_ends_when_its_node_is_first_done_and_its_spans_add_up() {
    let dir = tempfile::tempdir().unwrap();
    let history = History::open(dir.path());
    history.event(Time(0), Author::Muster, Kind::Enrol, Some(&name("n")), "");
    for (at, label) in [
        (1000, "a"),
        (1500, "b"),
        (4000, "a"),
        (4100, ""),
        (9000, "later"),
    ] {
        let (node, done) = (name("n"), label.is_empty());
        history.transitions(vec![Transition {
            node,
            at: Time(at),
            phase: Phase::Applying,
            cause: "",
            label: label.into(),
            summary: String::new(),
            done,
        }]);
        history.flush().await;
    }
    let overview = history
        .add_timelines(OverviewResponse::default())
        .await
        .unwrap();
    let spent = Vec::from_iter(
        overview
            .spent
            .iter()
            .map(|spent| (spent.label.as_str(), spent.mean_ms)),
    );
    assert_eq!(
        (spent, overview.timelines[0].done_ms),
        (vec![("b", 2500), ("a", 600)], 4100)
    );
}

#[tokio::test]
async fn a_removal_stops_a_timeline_and_one_that_is_undone_lets_it_go_on() {
    let dir = tempfile::tempdir().unwrap();
    let history = History::open(dir.path());
    let begin = |node: &str, at, label: &str| {
        history.transitions(vec![Transition {
            node: name(node),
            at: Time(at),
            phase: Phase::Waiting,
            cause: "",
            label: label.into(),
            summary: String::new(),
            done: label.is_empty(),
        }]);
    };
    for node in ["connected", "away"] {
        history.event(Time(0), Author::Muster, Kind::Enrol, Some(&name(node)), "");
        begin(node, 1000, "machine");
    }
    begin("away", 2000, "offline");
    history.removal(&name("connected"), Time(4000));
    history.removal(&name("away"), Time(9000));
    let much_later = OverviewResponse {
        now_ms: 1_000_000,
        ..OverviewResponse::default()
    };
    let spent = history.add_timelines(much_later).await.unwrap().spent;
    assert_eq!(
        (
            spent[0].label.as_str(),
            spent[0].longest_ms,
            spent[0].mean_ms
        ),
        ("machine", 3000, 2000)
    );
    assert!(spent[1..].iter().all(|other| other.longest_ms == 0));

    begin("connected", 12_000, "");
    let timeline = history.timeline(name("connected")).await.unwrap().unwrap();
    assert_eq!(timeline.done_ms, 12_000);
}

#[tokio::test]
async fn a_damaged_file_is_named_and_left_alone() {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("history.db"), [b'x'; 4096]).unwrap();
    let history = History::open(dir.path());
    history.event(Time(1), Author::Muster, Kind::Apply, None, "lost");
    let error = history
        .events(None, Position::START)
        .await
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("history.db cannot be used: file is not a database"),
        "{error}"
    );
    assert_eq!(
        std::fs::read(dir.path().join("history.db")).unwrap(),
        [b'x'; 4096]
    );
}
