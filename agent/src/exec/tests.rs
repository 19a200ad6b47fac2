//! Commands on a live host. They write only inside a temporary folder.

use std::time::Duration;

use muster_proto::Secret;
use muster_proto::v1::{ExecOrder, exec_result};
use tokio_stream::StreamExt;

use super::*;
use crate::host::testing::sandbox;

const OUTPUT_BYTES: u32 = 1000;
const LONG: Duration = Duration::from_secs(60);
/// Prints the ids of a child in the command's process group, and of one that has left it.
const WITH_CHILDREN: &str = "sleep 60 & a=$!; setsid sh -c \"echo $a \\$\\$; exec sleep 60\"; true";

struct Connection {
    commands: Commands,
    messages: ReceiverStream<Kind>,
}

impl Connection {
    fn to(host: Host) -> Self {
        let transcript = Transcript::default();
        transcript.hide([Secret::new("hunter22")].iter(), [].iter());
        let (commands, messages) = Commands::new(host, transcript);
        Self { commands, messages }
    }

    fn live() -> Self {
        Self::to(Host::new(None).unwrap())
    }

    fn order(&mut self, command: Option<ExecCommand>) {
        let orders = vec![ExecOrder { id: 1, command }];
        self.commands.follow(ExecOrders { orders });
    }

    async fn get_ready(&mut self) {
        self.order(None);
        assert_eq!(self.next().await.result, None);
    }

    async fn start(&mut self, argv: &[&str], timeout: Duration) {
        self.get_ready().await;
        self.order(Some(command(argv, timeout)));
    }

    async fn next(&mut self) -> ExecProgress {
        match tokio::time::timeout(LONG, self.messages.next()).await {
            Ok(Some(Kind::Exec(progress))) => progress,
            other => panic!("{other:?}"),
        }
    }

    /// The rest of the two streams, and the result.
    async fn finish(&mut self) -> (String, String, ExecResult) {
        let mut stdout = String::new();
        let mut stderr = String::new();
        loop {
            let progress = self.next().await;
            stdout += &progress.stdout;
            stderr += &progress.stderr;
            if let Some(result) = progress.result {
                return (stdout, stderr, result);
            }
        }
    }
}

fn command(argv: &[&str], timeout: Duration) -> ExecCommand {
    ExecCommand {
        argv: argv.iter().map(ToString::to_string).collect(),
        timeout_ms: timeout.as_millis().try_into().unwrap(),
        output_bytes: OUTPUT_BYTES,
    }
}

async fn run(argv: &[&str]) -> (String, String, ExecResult) {
    let mut connection = Connection::live();
    connection.start(argv, LONG).await;
    connection.finish().await
}

async fn until(condition: impl Fn() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < LONG / 2);
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

async fn both_die(ids: &str) {
    assert_eq!(ids.split_whitespace().count(), 2, "{ids}");
    for id in ids.split_whitespace() {
        let stat = || std::fs::read_to_string(format!("/proc/{id}/stat")).ok();
        until(|| stat().is_none_or(|stat| stat.contains(") Z "))).await;
    }
}

#[tokio::test]
async fn arguments_reach_the_program_as_they_are() {
    let (stdout, _, result) = run(&["printf", "[%s]", "a b", "", "$HOME; *", "`id`"]).await;
    assert_eq!(stdout, "[a b][][$HOME; *][`id`]");
    assert!(result.is_success());
}

#[tokio::test]
async fn the_result_tells_an_exit_code_from_a_signal_and_from_a_missing_program() {
    let (stdout, stderr, result) = run(&["sh", "-c", "echo out; echo err >&2; exit 3"]).await;
    assert_eq!([stdout, stderr], ["out\n", "err\n"]);
    assert_eq!(result.to_string(), "exit code 3");
    let (_, _, result) = run(&["sh", "-c", "kill $$"]).await;
    assert_eq!(result.to_string(), "ended by signal 15");
    let (_, _, result) = run(&["no-such-program"]).await;
    assert!(result.to_string().starts_with("not run: no-such-program"));
}

#[tokio::test]
async fn a_secret_is_masked_though_it_is_read_in_two_parts() {
    let (transcript, mut text) = (Transcript::default(), String::new());
    transcript.hide([Secret::new("hunter22")].iter(), [].iter());
    let mut lines = lines::Lines::new(&transcript, 100, |lines: &str| text.push_str(lines));
    lines.read(Some(b"a\nhunt".as_slice())).await;
    lines.read(Some(b"er22 \xff".as_slice())).await;
    assert_eq!(lines.finish(), 0);
    assert_eq!(text, "a\n<secret> \u{fffd}");
}

#[tokio::test]
async fn output_beyond_the_limit_is_counted_and_the_command_runs_to_its_end() {
    let script = "echo hunter22; head -c 3000000 /dev/zero; echo end >&2";
    let (stdout, stderr, result) = run(&["sh", "-c", script]).await;
    assert_eq!([stdout, stderr], ["<secret>\n", "end\n"]);
    assert!(result.is_success());
    assert_eq!(result.dropped_bytes, 3_000_000);
}

#[tokio::test]
async fn the_time_limit_kills_the_command_and_its_children() {
    let mut connection = Connection::live();
    let argv = ["sh", "-c", WITH_CHILDREN];
    connection.start(&argv, Duration::from_secs(2)).await;
    let (ids, _, result) = connection.finish().await;
    assert_eq!(result.kind(), exec_result::Kind::TimedOut);
    both_die(&ids).await;
}

#[tokio::test]
async fn a_withdrawn_order_kills_the_command_and_its_children() {
    let mut connection = Connection::live();
    connection.start(&["sh", "-c", WITH_CHILDREN], LONG).await;
    let ids = connection.next().await.stdout;
    connection.commands.follow(ExecOrders::default());
    both_die(&ids).await;
}

#[tokio::test]
async fn a_command_runs_once_however_often_it_is_listed_and_outlives_its_connection() {
    let dir = tempfile::tempdir().unwrap();
    let script = "cd $0; echo began >> log; echo; until [ -e go ]; do sleep 0.02; done; \
                  echo; echo ended >> log";
    let argv = ["sh", "-c", script, dir.path().to_str().unwrap()];
    let mut connection = Connection::live();
    connection.start(&argv, LONG).await;
    connection.order(Some(command(&argv, LONG)));
    connection.next().await;
    drop(connection);
    std::fs::write(dir.path().join("go"), "").unwrap();
    let log = || std::fs::read_to_string(dir.path().join("log")).unwrap();
    until(|| log().contains("ended")).await;
    assert_eq!(log(), "began\nended\n");
}

#[tokio::test(start_paused = true)]
async fn a_command_that_arrives_late_is_not_run() {
    let mut connection = Connection::live();
    connection.get_ready().await;
    tokio::time::advance(START_LIMIT * 2).await;
    connection.order(Some(command(&["true"], LONG)));
    let (_, _, result) = connection.finish().await;
    assert!(result.to_string().starts_with("not run: the command took"));
}

#[tokio::test]
async fn nothing_runs_under_root() {
    let (dir, host) = sandbox(&[]);
    let file = dir.path().join("touched");
    let mut connection = Connection::to(host);
    let argv = ["touch", file.to_str().unwrap()];
    connection.start(&argv, LONG).await;
    let (_, _, result) = connection.finish().await;
    assert!(result.detail.contains("--root") && !file.exists());
}
