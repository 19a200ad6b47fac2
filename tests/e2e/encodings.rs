//! Files that were not saved as plain UTF-8.

use muster_tests::loopback::Site;
use muster_tests::programs::Background;

use crate::bare_spec;

/// Saves the text as Windows PowerShell's `>` does.
fn write_utf16(site: &Site, name: &str, text: &str) {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let bytes = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    std::fs::create_dir_all(site.path(name).parent().unwrap()).unwrap();
    std::fs::write(site.path(name), bytes).unwrap();
}

#[test]
fn every_file_that_muster_reads_may_be_utf16() {
    let mut site = Site::offline("");
    let rest = "secrets: {word: {file: word}}\n\
                hooks: [{name: a, at: pre-start, source: hook.sh, template: true}]\n\
                host: {files: {/etc/a: {template: true, content: 'ü {{ secrets.word }}'}, /etc/raw: {source: hook.sh, template: true}}}\n";
    write_utf16(&site, "cluster.yaml", &(bare_spec("{}") + rest));
    write_utf16(&site, "word", "sésame\n");
    write_utf16(&site, "hook.sh", "echo {{ pools.nodes[0].name }}\n");
    write_utf16(&site, "muster.secrets", &site.read("muster.secrets"));
    site.serve(&[]);
    site.muster(&["apply"]).ok();

    write_utf16(&site, "n1/etc/muster/token", &site.token("nodes"));
    let config = format!("coordinator: {}\nname: n1\n", site.address);
    write_utf16(&site, "n1/etc/muster/agent.yaml", &config);
    let run = ["run", "--root", "n1"];
    let _agent = Background::start(site.command("muster-agent").args(run), site.path("n1.log"));
    site.wait();
    assert_eq!(site.read("n1/etc/a"), "ü sésame");
    assert_eq!(
        site.read("n1/var/lib/muster-agent/hooks/a.script"),
        "echo n1\n"
    );
    // A file for a node is not muster's to decode.
    let bytes = |name| std::fs::read(site.path(name)).unwrap();
    assert_eq!(bytes("n1/etc/raw"), bytes("hook.sh"));

    write_utf16(&site, "own.yaml", "#cloud-config\nruncmd: [date]\n");
    site.muster(&["user-data", "nodes", "--with", "own.yaml"])
        .ok();
    site.muster(&["operator", "add", "ada", "--role", "viewer"])
        .ok();
    write_utf16(&site, "ada.operator", &site.read("ada.operator"));
    site.muster(&["--secrets", "ada.operator", "status"]).ok();
    write_utf16(&site, "backup", &site.muster(&["backup", "-"]).ok());
    site.delete_store();
    site.serve(&[]);
    site.muster(&["restore", "backup"]).ok();
}

#[test]
fn a_credential_in_utf16_is_no_source_either() {
    let site = Site::offline(&bare_spec("{}"));
    write_utf16(&site, "copy", &site.read("muster.secrets"));
    site.muster(&["check", "--set", "host.files={/a: {source: copy}}"])
        .fails(2, "the cluster's secrets file");
}

#[test]
fn another_clusters_secrets_file_is_found_in_spite_of_a_damaged_byte() {
    let site = Site::offline(&bare_spec("{}"));
    let secrets = Site::offline(&bare_spec("{}")).read("muster.secrets");
    let (before, after) = secrets.split_once("BEGIN").unwrap();
    let damaged = [before.as_bytes(), b"\x80", after.as_bytes()].concat();
    std::fs::write(site.path("copy"), damaged).unwrap();
    site.muster(&["check", "--set", "host.files={/a: {source: copy}}"])
        .fails(2, "or another cluster's");
}

#[test]
fn a_token_is_found_amid_binary_data_even_if_that_begins_like_utf16() {
    let site = Site::offline(&bare_spec("{}"));
    let token = site.token("nodes");
    for start in [b"\x7f\xc3", b"\xff\xfe"] {
        let bytes = [start, &b"\x00\xe2"[..], token.as_bytes(), b"\x80\x00"].concat();
        std::fs::write(site.path("program"), bytes).unwrap();
        site.muster(&["check", "--set", "host.files={/a: {source: program}}"])
            .fails(2, "a pool token");
    }
}

#[test]
fn a_spec_in_another_encoding_or_without_an_end_is_refused() {
    let site = Site::offline("");
    std::fs::write(site.path("cluster.yaml"), b"name: caf\xe9\n").unwrap();
    site.muster(&["check"]).fails(
        2,
        "cluster.yaml: it is not UTF-8; save it with that encoding",
    );
    site.muster(&["check", "/dev/zero"])
        .fails(2, "check that it is the right file");
}

#[test]
fn a_section_leaves_the_bytes_of_other_peoples_lines_as_they_are() {
    let theirs = b"# caf\xe9\r\n127.0.0.1 localhost\n";
    let site = Site::serving(&bare_spec("{host: {hosts: {dashboard: 10.0.0.1}}}"));
    site.write("n1/etc/hosts", "");
    std::fs::write(site.path("n1/etc/hosts"), theirs).unwrap();
    let _agent = site.agent("n1", "nodes", 1);
    site.wait();
    let merged = std::fs::read(site.path("n1/etc/hosts")).unwrap();
    assert!(merged.starts_with(b"# BEGIN muster") && merged.ends_with(theirs));
}
