//! The script by which keepalived follows HAProxy's health.

use super::{FAILS, Folder, RECORDS, SUCCEEDS};

const IDENTITY: &str = "var/lib/muster-agent/identity.json";

fn is_healthy(files: &[(&str, &str)]) -> bool {
    Folder::with(files).run("check-haproxy.sh", &["6445"]).code == Some(0)
}

#[test]
fn haproxy_is_asked_with_curl_or_else_with_wget() {
    for program in ["bin/curl", "bin/wget"] {
        let folder = Folder::with(&[(program, RECORDS)]);
        folder.run("check-haproxy.sh", &["6445"]).ok();
        assert!(folder.read("calls").ends_with(" http://127.0.0.1:6445/\n"));
        assert!(!is_healthy(&[(program, FAILS)]));
    }
}

#[test]
fn without_either_a_socket_must_listen_on_the_port() {
    let with_socket = |line| is_healthy(&[("proc/net/tcp", line)]);
    assert!(with_socket(
        "0: 0100007F:192D 00000000:0000 0A 00000000:00000000\n"
    ));
    assert!(!with_socket(
        "0: 0100007F:192B 00000000:0000 0A 00000000:00000000\n"
    ));
    assert!(!with_socket(
        "0: 0100007F:192D 0100007F:9C40 06 00000000:00000000\n"
    ));
}

#[test]
fn a_machine_that_was_removed_is_never_healthy() {
    let kept = include_str!("../../fixtures/1/agent/identity.json");
    let removed = kept.replace(r#""removed": null"#, r#""removed": "it was removed""#);
    assert!(is_healthy(&[("bin/curl", SUCCEEDS), (IDENTITY, kept)]));
    assert!(!is_healthy(&[("bin/curl", SUCCEEDS), (IDENTITY, &removed)]));
}
