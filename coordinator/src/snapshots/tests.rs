//! The file's format, from the writer to the reader.

use std::io::Write;

use muster_core::model::Snapshot;

use super::format::{CHUNK_BYTES, MAX_CONTENT_BYTES};
use super::testing::{PAGE_BYTES, announce, database, snapshot, try_sealing, with_hash, write};
use super::*;
use crate::sealing::SEAL_BYTES;
use crate::secrets::Secrets;

const ETCD: &str = Snapshot::ETCD_FILE;
const CHUNK: usize = CHUNK_BYTES as usize;
const SEALED_CHUNK: usize = CHUNK + SEAL_BYTES;

fn sealed(files: &[(&str, &[u8])], secrets: &Secrets) -> Vec<u8> {
    testing::sealed(snapshot("a", 1), files, secrets)
}

fn verified(bytes: &[u8], secrets: &Secrets) -> Result<SnapshotReader, SnapshotError> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    let reader = SnapshotReader::open(file.path(), secrets)?;
    reader.verify()?;
    Ok(reader)
}

fn refusal(bytes: &[u8], secrets: &Secrets) -> SnapshotError {
    verified(bytes, secrets).err().unwrap()
}

#[test]
fn each_file_comes_back_from_any_offset_and_none_is_in_the_clear() {
    let secrets = Secrets::generate().unwrap();
    let etcd = database(2 * CHUNK / PAGE_BYTES);
    let one_chunk = vec![7; CHUNK];
    let files: [(&str, &[u8]); 4] = [
        ("pki/ca.key", b"a private key"),
        (ETCD, &etcd),
        ("empty", b""),
        ("a-whole-chunk", &one_chunk),
    ];
    let bytes = sealed(&files, &secrets);
    for plain in [&b"a private key"[..], b"pki/ca.key", &etcd[100..120]] {
        assert!(!bytes.windows(plain.len()).any(|window| window == plain));
    }

    let reader = verified(&bytes, &secrets).unwrap();
    for (name, content) in files {
        for offset in [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, content.len(), 9 * CHUNK] {
            let mut read = Vec::new();
            while let piece @ [_, ..] =
                &reader.read(name, (offset + read.len()) as u64).unwrap()[..]
            {
                read.extend_from_slice(piece);
            }
            assert!(
                read == content.get(offset..).unwrap_or_default(),
                "{name} from {offset}"
            );
        }
    }
}

#[test]
fn a_change_anywhere_is_damage_and_a_cut_anywhere_is_a_cut() {
    let secrets = Secrets::generate().unwrap();
    let bytes = sealed(&[(ETCD, &database(2)), ("token", b"secret")], &secrets);
    let title_bytes = "muster snapshot, version 1\n".len();
    let places = (0..200).chain((200..bytes.len()).step_by(97));
    for place in places.chain([bytes.len() - 1]) {
        let cut = refusal(&bytes[..place], &secrets);
        assert!(matches!(cut, SnapshotError::Truncated(_)), "{place}: {cut}");

        let mut changed = bytes.clone();
        changed[place] ^= 0x10;
        let error = refusal(&changed, &secrets);
        assert!(
            matches!(error, SnapshotError::Damaged(_)) || place < title_bytes,
            "{place}: {error}"
        );
    }
    let longer = refusal(&[&bytes[..], b"\n"].concat(), &secrets);
    assert!(matches!(longer, SnapshotError::Damaged(_)), "{longer}");
}

#[test]
fn a_chunk_opens_only_at_its_own_place_in_its_own_snapshot() {
    let secrets = Secrets::generate().unwrap();
    let etcd = database(2 * CHUNK / PAGE_BYTES);
    let bytes = sealed(&[(ETCD, &etcd)], &secrets);
    let twin = sealed(&[(ETCD, &etcd)], &secrets);
    let start = bytes.len() - (2 * SEALED_CHUNK + 32 + SEAL_BYTES);
    let first = start..start + SEALED_CHUNK;

    let mut reordered = bytes.clone();
    reordered[start..start + 2 * SEALED_CHUNK].rotate_left(SEALED_CHUNK);
    let mut mixed = bytes;
    mixed[first.clone()].copy_from_slice(&twin[first]);
    for forged in [reordered, mixed] {
        let words = refusal(&forged, &secrets).to_string();
        assert!(
            words.contains(&format!("damaged after byte {start}")),
            "{words}"
        );
    }
}

#[test]
fn other_secrets_a_newer_format_and_another_kind_of_file_are_told_from_damage() {
    let secrets = Secrets::generate().unwrap();
    let mut bytes = sealed(&[(ETCD, &database(2))], &secrets);
    let other = Secrets::generate().unwrap();
    assert!(matches!(
        refusal(&bytes, &other),
        SnapshotError::OtherSecrets
    ));
    assert!(matches!(
        refusal(&database(2), &secrets),
        SnapshotError::Foreign
    ));
    bytes["muster snapshot, version ".len()] = b'2';
    assert!(matches!(refusal(&bytes, &secrets), SnapshotError::Newer(2)));
}

#[test]
fn what_is_not_a_whole_snapshot_of_etcd_is_refused_as_it_arrives() {
    let secrets = Secrets::generate().unwrap();
    let refused = |files: &[(&str, &[u8])]| match try_sealing(snapshot("a", 1), files, &secrets) {
        Err(WriteError::Content(problem)) => problem,
        _ => panic!("it was not refused for its content"),
    };
    let good = database(4);
    let changed = |place: usize| {
        let mut bytes = good.clone();
        bytes[place] ^= 1;
        bytes
    };
    let without_hash = &good[..4 * PAGE_BYTES];
    let bad_first_page = with_hash(changed(70)[..4 * PAGE_BYTES].to_vec());
    let three_pages = with_hash(good[..3 * PAGE_BYTES].to_vec());
    assert_eq!(refused(&[(ETCD, without_hash)]), ContentError::EtcdHash);
    assert_eq!(refused(&[(ETCD, &changed(5000))]), ContentError::EtcdHash);
    assert_eq!(refused(&[(ETCD, &three_pages)]), ContentError::PagesMissing);
    assert_eq!(refused(&[(ETCD, &bad_first_page)]), ContentError::NotBbolt);
    assert_eq!(
        refused(&[(ETCD, b"an error message")]),
        ContentError::NotBbolt
    );
    assert_eq!(refused(&[(ETCD, b"")]), ContentError::NotBbolt);
    assert_eq!(refused(&[("token", b"t")]), ContentError::NoDatabase);
    assert_eq!(
        refused(&[(ETCD, &good), (ETCD, &good)]),
        ContentError::Repeated
    );
    for name in ["../passwd", "/etc/passwd", "a//b", "a b", ""] {
        let problem = refused(&[(ETCD, &good), (name, b"x")]);
        assert_eq!(problem, ContentError::BadName(name.into()));
    }
}

#[test]
fn content_must_be_what_was_announced_and_within_the_limit() {
    let secrets = Secrets::generate().unwrap();
    let good = database(2);
    let announced = announce(&[(ETCD, &good), ("token", b"one")]);
    let writer = |files| SnapshotWriter::new(snapshot("a", 1), files, &secrets);
    for (token, words) in [
        ("two", "token is not of the size"),
        ("one!", "more content"),
    ] {
        let content = [&good, token.as_bytes()].concat();
        let error = write(writer(announced.clone()).unwrap(), &content).unwrap_err();
        assert!(error.to_string().contains(words), "{error}");
    }

    let mut largest = announced;
    largest[0].1.size = MAX_CONTENT_BYTES - 3;
    assert!(writer(largest.clone()).unwrap().length() <= MAX_FILE_BYTES);
    for size in [4, u64::MAX] {
        largest[1].1.size = size;
        assert_eq!(writer(largest.clone()).err(), Some(ContentError::TooLarge));
    }
}
